/* The steps around a network, on the GPU: from camera frames to its input, and from its logits to
 * labels. Also Trans4PASS's deformable layers. For C and C++ programs, with no Python or torch.
 *
 * Functions that return int give 0 on success, and otherwise leave a message for pano_error.
 * All images and tensors are in device memory. A pipeline may serve several threads at once. */
#ifndef PANO_H
#define PANO_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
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

/* The calls below allocate nothing and wait for nothing, so a CUDA graph can capture them. They run
 * on the thread's current GPU, or on the pipeline's. Workspaces and packed weights are device
 * memory, aligned to 16 bytes; a workspace of no bytes may be null. */

/* Half precision is only storage: all arithmetic is float32. */
typedef enum { PANO_FLOAT32, PANO_FLOAT16, PANO_BFLOAT16 } pano_dtype;

typedef enum { PANO_NCHW, PANO_NHWC } pano_layout;

/* A dense feature map. The calls that only give a size need no `data`; null then counts as aligned.
 */
typedef struct {
  void* data;
  pano_dtype dtype;
  pano_layout layout;
  int batch, channels, height, width;
} pano_tensor;

typedef enum {
  PANO_IDENTITY,
  PANO_RELU,
  PANO_PRELU, /* parameters: a slope for each channel */
  PANO_CLAMP, /* parameters: the lower bound and the upper */
  PANO_GELU,
  PANO_GELU_TANH,
  PANO_SILU,
  PANO_HARDSWISH,
  PANO_SIGMOID,
  PANO_HARDSIGMOID,
  PANO_TANH,
  PANO_ELU, /* parameters: alpha */
  PANO_MISH
} pano_activation_kind;

typedef struct {
  pano_activation_kind kind;
  const float* parameters; /* in device memory */
} pano_activation;

typedef enum { PANO_DPE, PANO_DMLP } pano_deform_kind;

/* A deformable layer that predicts its own offsets and mask, and pads by kernel_size / 2. It gives
 * final_activation(activation(layer(input)) + residual). */
typedef struct {
  pano_deform_kind kind;
  int channels, out_channels;
  int kernel_size, stride; /* both 1 in DMLP */
  int wrap;                /* whether the left and right edges join */
  /* Offsets are clamped to this many pixels. The Python modules use a quarter, rounded down, of the
   * input's shorter side in DPE, and of its longer side in DMLP. */
  float offset_limit;
  pano_activation activation, final_activation;
} pano_deform_layer;

/* Contiguous, in device memory, for C channels, O out_channels and a kernel_size of k. The
 * predictor has P = 3 k k outputs in DPE, and 3 C in DMLP: pairs of a y and an x offset, then the
 * masks' logits. */
typedef struct {
  const float* weight;         /* [O, C, k, k] */
  const float* bias;           /* [O], or null */
  const float* depthwise;      /* [C, 1, 3, 3] ahead of DMLP's predictor; null in DPE */
  const float* predictor;      /* [P, C, k, k] */
  const float* predictor_bias; /* [P], or null */
} pano_deform_weights;

int pano_deform_packed_bytes(const pano_deform_layer* layer, size_t* bytes);

/* Enqueues the packing of the weights, which then serve inputs of any size, dtype and layout. The
 * packed order may change between releases, so store the weights themselves. */
int pano_deform_pack(const pano_deform_layer* layer, const pano_deform_weights* weights,
                     void* packed, size_t packed_bytes, void* stream);

/* None for an NHWC input that is aligned to four values and has a multiple of four channels. Any
 * other is first copied to that form. */
int pano_deform_workspace_bytes(const pano_deform_layer* layer, const pano_tensor* input,
                                size_t* bytes);

/* Enqueues the layer. The tensors share a dtype, and each has its own layout. `residual` may be
 * null, the input or the output. The output must not overlap the input. */
int pano_deform_forward(const pano_deform_layer* layer, const void* packed, size_t packed_bytes,
                        const pano_tensor* input, const pano_tensor* residual,
                        const pano_tensor* output, void* workspace, size_t workspace_bytes,
                        void* stream);

/* A decoder's tail. Each map of logits is resized to the size of the first, and their sum to
 * height x width, both bilinearly as in torch; a pixel takes the first class that is highest there.
 */
typedef struct {
  const pano_tensor* logits; /* of one batch size and dtype, with up to 256 classes */
  int count;                 /* 1 to 8 */
  int height, width;
  int align_corners_sum, align_corners; /* of the first resize, and of the second */
} pano_tail;

/* The workspace holds the sum, at the size of the first map. */
int pano_tail_workspace_bytes(const pano_tail* tail, size_t* bytes);

/* Enqueues the tail, into bytes [batch, height, width]. Without a pipeline they are class indices.
 * With one, the tail's width is its input_width, and each image comes out as from pano_labels. */
int pano_tail_labels(const pano_tail* tail, const pano_pipeline* pipeline, unsigned char* labels,
                     void* workspace, size_t workspace_bytes, void* stream);

/* This thread's last failure. */
const char* pano_error(void);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
