/* The steps around a network, on the GPU: from camera frames to its input, and from its logits to
 * labels. For C and C++ programs, with no Python or torch.
 *
 * Functions that return int give 0 on success, and otherwise leave a message for pano_error.
 * All images and tensors are in device memory. A pipeline may serve several threads at once. */
#ifndef PANO_H
#define PANO_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pano_pipeline pano_pipeline;

typedef struct {
  int cameras;
  int height, width; /* of the labels */
  int input_width;   /* of the network's input and logits, which wrapping makes wider */
  int classes;       /* of its logits */
} pano_sizes;

typedef enum { PANO_RGB, PANO_BGR, PANO_RGBA, PANO_BGRA } pano_format;

/* Interleaved 8-bit pixels. */
typedef struct {
  const void* pixels;
  int height, width;
  size_t row_bytes;
  pano_format format;
} pano_frame;

/* Loads a .stitch file onto a GPU. This and the two steps make that GPU the thread's current one.
 */
int pano_open(const char* path, int device, pano_pipeline** pipeline);

/* Its work must have finished. Null is ignored. */
void pano_close(pano_pipeline* pipeline);

pano_sizes pano_get_sizes(const pano_pipeline* pipeline);

/* Enqueues, on a cudaStream_t, the stitch of `count` frames in the rig's order into `input`:
 * normalised float32 [3, height, input_width]. */
int pano_stitch(const pano_pipeline* pipeline, const pano_frame* frames, int count, float* input,
                void* stream);

/* Enqueues the argmax of float32 [classes, height, input_width] into `labels`: bytes
 * [height, width], with 255 for void and where no camera sees. */
int pano_labels(const pano_pipeline* pipeline, const float* logits, unsigned char* labels,
                void* stream);

/* This thread's last failure. */
const char* pano_error(void);

#ifdef __cplusplus
}
#endif

#endif
