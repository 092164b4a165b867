// From a caller's frames to a network's inputs.
#pragma once

#include "c_api/pipeline.h"
#include "runtime/pano_runtime.h"

namespace pano {
namespace runtime {

const int kMaxPixelBytes = 4;

// The functions below trust frames that have passed this.
void check_frames(const pano_pipeline& pipeline, const pano_runtime_frame* frames, int count);

// Copies a frame in host memory to `staging`, and describes the copy.
pano_runtime_frame upload_frame(const pano_runtime_frame& frame, unsigned char* staging,
                                cuda::Queue queue);

void stitch_frames(const pano_pipeline& pipeline, const pano_runtime_frame* frames, float* output,
                   cuda::Queue queue);

// Into [height, width, 3] for each camera, with rows of rgb_row_bytes.
void copy_frames_as_rgb(const pano_pipeline& pipeline, const pano_runtime_frame* frames,
                        void* const* outputs, int alignment, cuda::Queue queue);

}  // namespace runtime
}  // namespace pano
