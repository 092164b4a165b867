#include "c_api/pano.h"

#include "c_api/pipeline.h"

using namespace pano;

int pano_open(const char* path, int device, pano_pipeline** pipeline) {
  return guarded(path ? path : "pano_open", [&] {
    require(path && pipeline, "an argument is null");
    *pipeline = nullptr;
    *pipeline = new pano_pipeline(StitchFile(path), device);
  });
}

int pano_open_memory(const void* file, size_t bytes, int device, pano_pipeline** pipeline) {
  return guarded("pano_open_memory", [&] {
    require(file && pipeline, "an argument is null");
    *pipeline = nullptr;
    *pipeline = new pano_pipeline(StitchFile(file, bytes), device);
  });
}

void pano_close(pano_pipeline* pipeline) { delete pipeline; }

pano_sizes pano_get_sizes(const pano_pipeline* pipeline) {
  if (!pipeline) return pano_sizes();
  const StitchFile::Header& h = pipeline->file.header;
  return {h.cameras, h.height, h.width, pipeline->file.input_width(), h.classes};
}

int pano_stitch(const pano_pipeline* p, const pano_frame* frames, int count, float* input,
                void* stream) {
  return guarded("pano_stitch", [&] {
    require(p && frames && input, "an argument is null");
    const StitchFile& file = p->file;
    p->require_cameras(count);
    Stitch stitch = {};
    for (int i = 0; i < count; ++i) stitch.frames[i] = p->rgb_image(frames[i], i);
    stitch.lut = p->lookup_table();
    stitch.batch = 1, stitch.cameras = count, stitch.channels = 3;
    stitch.affine = p->section<float>(file.affine);
    cuda::stitch_forward(stitch, {input, kFloat32, {0, file.pixels(), 1, 0}}, {p->device, stream});
  });
}

int pano_labels(const pano_pipeline* p, const float* logits, unsigned char* labels, void* stream) {
  return guarded("pano_labels", [&] {
    require(p && logits && labels, "an argument is null");
    const StitchFile& file = p->file;
    const StitchFile::Header& h = file.header;
    const int width = file.input_width();
    const View view = {const_cast<float*>(logits), kFloat32, {0, file.pixels(), width, 1}};
    const Resize same_size = {view, 1, h.classes, ResizeAxis(h.height, h.height, true),
                              ResizeAxis(width, width, true)};
    cuda::upsample_labels(same_size, p->byte_labels(labels), {p->device, stream});
  });
}

const char* pano_error(void) { return last_error().c_str(); }
