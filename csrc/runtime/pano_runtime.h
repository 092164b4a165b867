/* From a rig's frames to labels, on one GPU: the stitch, the network and the argmax.
 *
 *     pano_runtime_submit(runtime, first_frames, cameras, stream);
 *     for (;;) {
 *       pano_runtime_submit(runtime, next_frames, cameras, stream);
 *       pano_runtime_wait(runtime, &result);    the frames before those
 *     }
 *
 * Only pano_runtime_open allocates. Functions that return int give 0 on success, and otherwise
 * leave a message for pano_error. A runtime serves one thread at a time, and makes its GPU that
 * thread's current one. docs/runtime.md has the rest. */
#ifndef PANO_RUNTIME_H
#define PANO_RUNTIME_H

#include "c_api/pano.h"

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

typedef struct pano_runtime pano_runtime;

typedef struct {
  const char* stitch;  /* a .stitch file */
  const char* network; /* of the same export: an .enet file, or a TensorRT engine */
  const char* plugins; /* a library of TensorRT plugins to load first, or null */
  int device;
  int confidence;  /* whether results have it */
  int host_frames; /* whether frames are in host memory, and so must be uploaded */
} pano_runtime_options;

/* After pano_format's. The first two are limited range (luma 16 to 235), as video decoders give. */
enum { PANO_NV12_BT601 = 16, PANO_NV12_BT709, PANO_NV12_BT601_FULL, PANO_NV12_BT709_FULL };

typedef struct {
  const void* pixels; /* interleaved 8-bit pixels, or NV12's luma plane */
  const void* chroma; /* NV12's plane of Cb, Cr pairs; null if it follows the luma's last row */
  int height, width;
  size_t row_bytes; /* of each plane */
  int format;       /* a pano_format or PANO_NV12_*; an instant's frames are all NV12, or none */
} pano_runtime_frame;

/* Each is [height, width], and stays valid until the second submit after its own. */
typedef struct {
  const unsigned char* labels; /* 255 for void, and where no camera sees */
  const float* confidence;     /* the label's softmax probability, and 0 where no camera sees */
  const unsigned char* device_labels; /* the same two, in device memory */
  const float* device_confidence;
} pano_runtime_result;

int pano_runtime_open(const pano_runtime_options* options, pano_runtime** runtime);

/* Waits for work in flight. Null is ignored. */
void pano_runtime_close(pano_runtime* runtime);

pano_sizes pano_runtime_sizes(const pano_runtime* runtime);

/* Enqueues one instant: a frame for each camera, in the rig's order. Two may be in flight. The
 * frames are read on `stream`, a cudaStream_t, so later work there may overwrite them. */
int pano_runtime_submit(pano_runtime* runtime, const pano_runtime_frame* frames, int count,
                        void* stream);

/* Blocks until the oldest instant in flight is labelled. */
int pano_runtime_wait(pano_runtime* runtime, pano_runtime_result* result);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
