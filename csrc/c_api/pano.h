/* The steps around a network, on the GPU: from camera frames to its input, and from its logits to
 * labels. Also deformable and transformer layers. For C and C++ programs, with no Python or torch.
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

/* The same, from the file's bytes in host memory. */
int pano_open_memory(const void* file, size_t bytes, int device, pano_pipeline** pipeline);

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

/* The next four layers take float32 tensors, each in its own layout, and contiguous weights in
 * device memory that need no packing. Any bias may be null. Each gives
 * final_activation(activation(layer(input)) + residual), where `residual` may be null, an input or
 * the output. The output must not overlap an input. */

/* Deformable convolution, as torchvision defines it. Pairs are y, then x. */
typedef struct {
  int channels, out_channels;
  int kernel_size[2], stride[2], padding[2], dilation[2];
  int groups, offset_groups;
  int wrap;            /* whether the left and right edges join */
  const float* weight; /* channels-last: [out_channels, kh, kw, channels / groups] */
  const float* bias;
  pano_activation activation, final_activation;
} pano_deform_conv;

/* At most a copy of the input, and none for one that is NHWC and aligned to 16 bytes. */
int pano_deform_conv_workspace_bytes(const pano_deform_conv* layer, const pano_tensor* input,
                                     size_t* bytes);

/* `offset` has a y and an x, and `mask` a factor, for each offset group and tap. `mask` may be
 * null.
 */
int pano_deform_conv_forward(const pano_deform_conv* layer, const pano_tensor* input,
                             const pano_tensor* offset, const pano_tensor* mask,
                             const pano_tensor* residual, const pano_tensor* output,
                             void* workspace, size_t workspace_bytes, void* stream);

/* Each head takes softmax(scale * query . key) over all pixels of `key`, and blends `value`. */
typedef struct {
  int heads;
  int depth, out_channels; /* of all heads' keys, with at most 64 a head; and of their values */
  /* The channels at which keys and values start, so that one tensor can hold both. */
  int key_first, value_first;
  float scale;
  int channels;       /* of the input */
  const float* query; /* [depth, channels]; null if the input is the query */
  const float* query_bias;
  pano_activation activation, final_activation;
} pano_attention;

/* The workspace holds the keys and values in tiles. */
int pano_attention_workspace_bytes(const pano_attention* layer, const pano_tensor* key,
                                   size_t* bytes);

int pano_attention_forward(const pano_attention* layer, const pano_tensor* input,
                           const pano_tensor* key, const pano_tensor* value,
                           const pano_tensor* residual, const pano_tensor* output, void* workspace,
                           size_t workspace_bytes, void* stream);

/* A LayerNorm without weights, then a 1x1, a 3x3 depthwise and a 1x1 convolution. */
typedef struct {
  int channels, hidden_channels, out_channels;
  float epsilon;                           /* of the LayerNorm; negative for none */
  const float *expand, *expand_bias;       /* [hidden_channels, channels] */
  const float *depthwise, *depthwise_bias; /* [hidden_channels, 3, 3], padded by 1 */
  const float *project, *project_bias;     /* [out_channels, hidden_channels] */
  pano_activation expand_activation, depthwise_activation, activation, final_activation;
} pano_feed_forward;

int pano_feed_forward_forward(const pano_feed_forward* layer, const pano_tensor* input,
                              const pano_tensor* residual, const pano_tensor* output, void* stream);

/* LayerNorm over each pixel's channels. */
typedef struct {
  int channels;
  float epsilon;
  const float *weight, *bias; /* The weight may be null too. */
  pano_activation activation, final_activation;
} pano_layer_norm;

int pano_layer_norm_forward(const pano_layer_norm* layer, const pano_tensor* input,
                            const pano_tensor* residual, const pano_tensor* output, void* stream);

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

/* From classes to labels. Either table, in device memory, may be null. */
typedef struct {
  int margin;                    /* columns that the labels leave out on each side */
  const unsigned char* of_class; /* each class's label */
  const unsigned char* seen;     /* [height, width - 2 margin]; the label is 255 where it is 0 */
} pano_label_map;

/* The same tail, into int32 [batch, height, width - 2 margin]. `map` may be null. */
int pano_tail_labels_int32(const pano_tail* tail, const pano_label_map* map, int* labels,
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
