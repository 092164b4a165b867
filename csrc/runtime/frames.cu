#include "runtime/frames.cuh"
#include "runtime/frames.h"

namespace pano {
namespace runtime {
namespace {

bool is_nv12(const pano_runtime_frame& frame) {
  return PANO_NV12_BT601 <= frame.format && frame.format <= PANO_NV12_BT709_FULL;
}

bool is_interleaved(const pano_runtime_frame& frame) { return unsigned(frame.format) <= PANO_BGRA; }

pano_frame first_plane(const pano_runtime_frame& frame) {
  return {frame.pixels, frame.height, frame.width, frame.row_bytes,
          is_interleaved(frame) ? pano_format(frame.format) : PANO_RGB};
}

const unsigned char* chroma_of(const pano_runtime_frame& frame) {
  if (frame.chroma) return static_cast<const unsigned char*>(frame.chroma);
  return static_cast<const unsigned char*>(frame.pixels) + frame.height * frame.row_bytes;
}

// From each standard's weights of red and blue in the luma.
YCbCrToRgb colours_of(int format) {
  const bool bt709 = format == PANO_NV12_BT709 || format == PANO_NV12_BT709_FULL;
  const bool full = format >= PANO_NV12_BT601_FULL;
  const float red = bt709 ? 0.2126f : 0.299f, blue = bt709 ? 0.0722f : 0.114f;
  const float green = 1 - red - blue, scale = full ? 2 : 2 * 255.0f / 224;
  const float red_cr = scale * (1 - red), blue_cb = scale * (1 - blue);
  return {full ? 0.0f : 16.0f,     full ? 1 : 255.0f / 219, red_cr,
          -blue_cb * blue / green, -red_cr * red / green,   blue_cb};
}

Frame described(const pano_pipeline& pipeline, const pano_runtime_frame& frame, int camera) {
  if (is_interleaved(frame)) return {pipeline.rgb_image(first_plane(frame), camera), nullptr, {}};
  const Image luma = pipeline.image(first_plane(frame), camera, is_nv12(frame) ? 1 : 0);
  return {luma, chroma_of(frame), colours_of(frame.format)};
}

void copy_rows(void* target, size_t target_pitch, const void* source, size_t source_pitch,
               size_t row_bytes, int rows, cudaMemcpyKind kind, cuda::Queue queue) {
  cuda::check(cudaMemcpy2DAsync(target, target_pitch, source, source_pitch, row_bytes, rows, kind,
                                static_cast<cudaStream_t>(queue.stream)),
              "copying a frame");
}

}  // namespace

void check_frames(const pano_pipeline& pipeline, const pano_runtime_frame* frames, int count) {
  pipeline.require_cameras(count);
  for (int i = 0; i < count; ++i) {
    const pano_runtime_frame& frame = frames[i];
    const size_t chroma = reinterpret_cast<size_t>(described(pipeline, frame, i).chroma);
    if (is_nv12(frame) != is_nv12(frames[0]))
      refuse("frame " + std::to_string(i) + ": the frames must all be NV12, or none");
    if (chroma && (frame.height | frame.width | frame.row_bytes | chroma) % 2) {
      refuse("frame " + std::to_string(i) +
             ": NV12's height, width, row_bytes and chroma address must be even");
    }
  }
}

pano_runtime_frame upload_frame(const pano_runtime_frame& frame, unsigned char* staging,
                                cuda::Queue queue) {
  const size_t depth = is_nv12(frame) ? 1 : frame.format >= PANO_RGBA ? 4 : 3;
  const size_t row_bytes = depth * frame.width;
  copy_rows(staging, row_bytes, frame.pixels, frame.row_bytes, row_bytes, frame.height,
            cudaMemcpyHostToDevice, queue);
  if (is_nv12(frame)) {
    copy_rows(staging + frame.height * row_bytes, row_bytes, chroma_of(frame), frame.row_bytes,
              row_bytes, frame.height / 2, cudaMemcpyHostToDevice, queue);
  }
  return {staging, nullptr, frame.height, frame.width, row_bytes, frame.format};
}

void stitch_frames(const pano_pipeline& pipeline, const pano_runtime_frame* frames, float* output,
                   cuda::Queue queue) {
  const int cameras = pipeline.file.header.cameras;
  if (!is_nv12(frames[0])) {
    pano_frame interleaved[kMaxCameras];
    for (int i = 0; i < cameras; ++i) interleaved[i] = first_plane(frames[i]);
    if (pano_stitch(&pipeline, interleaved, cameras, output, queue.stream)) refuse(pano_error());
    return;
  }
  Nv12Stitch stitch = {
      {}, pipeline.lookup_table(), pipeline.section<float>(pipeline.file.affine), output};
  for (int i = 0; i < cameras; ++i) stitch.frames[i] = described(pipeline, frames[i], i);
  cuda::launch("stitch_nv12",
               stitch.lut.fields > kBoxWidth ? stitch_nv12_kernel<6> : stitch_nv12_kernel<2>,
               cuda::ceil_div(stitch.lut.pixels, cuda::kThreads), stitch, queue);
}

void copy_frames_as_rgb(const pano_pipeline& pipeline, const pano_runtime_frame* frames,
                        void* const* outputs, int alignment, cuda::Queue queue) {
  for (int i = 0; i < pipeline.file.header.cameras; ++i) {
    const pano_runtime_frame& frame = frames[i];
    const size_t pitch = rgb_row_bytes(frame.width, alignment);
    if (frame.format == PANO_RGB) {
      copy_rows(outputs[i], pitch, frame.pixels, frame.row_bytes, 3 * size_t(frame.width),
                frame.height, cudaMemcpyDeviceToDevice, queue);
      continue;
    }
    const RgbCopy copy = {described(pipeline, frame, i),
                          unsigned(cuda::ceil_div(frame.width, cuda::kThreads)),
                          static_cast<unsigned char*>(outputs[i]), Index(pitch)};
    cuda::launch("to_rgb", is_nv12(frame) ? to_rgb_kernel<true> : to_rgb_kernel<false>,
                 Index(frame.height) * copy.strips, copy, queue);
  }
}

}  // namespace runtime
}  // namespace pano
