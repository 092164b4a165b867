// Turns the tuples that Python passes into the kernels' structs.
#pragma once

#include <pybind11/pybind11.h>

#include "common/deform.h"
#include "common/epilogue.h"
#include "common/lines.h"
#include "common/resample.h"
#include "common/upsample.h"

// Lets `Type` be an argument of a binding or a field of a tuple, through its from_python.
#define PANO_ARGUMENT(Type) \
  template <>               \
  struct pybind11::detail::type_caster<Type> : pano::Caster<Type> {}

namespace pano {

template <class Type>
struct Caster {
  PYBIND11_TYPE_CASTER(Type, pybind11::detail::const_name("object"));
  bool load(pybind11::handle source, bool) {
    from_python(source, value);
    return true;
  }
};

}  // namespace pano

PANO_ARGUMENT(pano::View);
PANO_ARGUMENT(pano::Address<float>);
PANO_ARGUMENT(pano::Address<int>);
PANO_ARGUMENT(pano::Address<pano::Index>);
PANO_ARGUMENT(pano::DeformGeometry);
PANO_ARGUMENT(pano::Activation);
PANO_ARGUMENT(pano::Epilogue);
PANO_ARGUMENT(pano::Resize);
PANO_ARGUMENT(pano::LossTensors);
PANO_ARGUMENT(pano::Image);
PANO_ARGUMENT(pano::Remap);
PANO_ARGUMENT(pano::RemapGradients);
PANO_ARGUMENT(pano::LookupTable);
PANO_ARGUMENT(pano::Stitch);
PANO_ARGUMENT(pano::Address<short>);
PANO_ARGUMENT(pano::Lines);

namespace pano {

// Fills `fields` from a tuple of the same length.
template <class... Fields>
void unpack(pybind11::handle source, Fields&... fields) {
  const auto values = source.cast<pybind11::tuple>();
  if (values.size() != sizeof...(fields)) throw pybind11::type_error("a tuple of the wrong length");
  size_t next = 0;
  ((fields = values[next++].cast<Fields>()), ...);
}

// From native.view().
inline void from_python(pybind11::handle source, View& view) {
  view = {};
  if (source.is_none()) return;
  uintptr_t address;
  int dtype;
  pybind11::tuple strides;
  unpack(source, address, dtype, strides);
  view.data = reinterpret_cast<void*>(address);
  view.dtype = DType(dtype);
  for (size_t axis = 0; axis < strides.size() && axis < 4; ++axis) {
    view.stride[axis] = strides[axis].cast<Index>();
  }
}

inline void from_python(pybind11::handle source, DeformGeometry& g) {
  unpack(source, g.batch, g.channels, g.height, g.width, g.out_channels, g.out_height, g.out_width,
         g.kernel_h, g.kernel_w, g.stride_h, g.stride_w, g.padding_h, g.padding_w, g.dilation_h,
         g.dilation_w, g.groups, g.offset_groups, g.wrap);
}

template <class T>
void from_python(pybind11::handle source, Address<T>& address) {
  address.data = reinterpret_cast<T*>(source.cast<uintptr_t>());
}

inline void from_python(pybind11::handle source, Activation& activation) {
  Address<float> parameters;
  unpack(source, activation.kind, parameters);
  activation.parameters = parameters.data;
}

inline void from_python(pybind11::handle source, Epilogue& e) {
  unpack(source, e.output, e.residual, e.before, e.after);
}

inline void from_python(pybind11::handle source, Resize& r) {
  int height, width, out_height, out_width;
  bool align_corners;
  unpack(source, r.logits, r.batch, r.classes, height, width, out_height, out_width, align_corners);
  r.y = ResizeAxis(height, out_height, align_corners);
  r.x = ResizeAxis(width, out_width, align_corners);
}

inline void from_python(pybind11::handle source, LossTensors& loss) {
  Address<Index> labels;
  Address<float> weights, logsumexp;
  Index ignored;
  unpack(source, labels, weights, ignored, logsumexp);
  loss = {labels.data, weights.data, ignored, logsumexp.data};
}

inline void from_python(pybind11::handle source, Image& image) {
  unpack(source, image.view, image.height, image.width);
}

inline void from_python(pybind11::handle source, Remap& r) {
  Address<float> coords;
  unpack(source, r.image, coords, r.coords_step, r.batch, r.pixels, r.channels, r.wrap, r.nearest,
         r.fill, r.fill_bits);
  r.coords = coords.data;
}

inline void from_python(pybind11::handle source, RemapGradients& gradients) {
  Address<float> coords;
  unpack(source, gradients.image, coords);
  gradients.coords = coords.data;
}

inline void from_python(pybind11::handle source, LookupTable& lut) {
  Address<int> starts, cameras;
  Address<float> samples;
  unpack(source, starts, cameras, samples, lut.fields, lut.pixels, lut.wrap);
  lut.starts = starts.data, lut.cameras = cameras.data, lut.samples = samples.data;
}

inline void from_python(pybind11::handle source, Stitch& s) {
  pybind11::tuple frames;
  Address<float> gains, affine;
  s = {};
  unpack(source, frames, s.lut, s.batch, s.channels, gains, affine);
  if (frames.size() > kMaxCameras) throw pybind11::value_error("too many cameras");
  for (const pybind11::handle frame : frames) from_python(frame, s.frames[s.cameras++]);
  s.gains = gains.data, s.affine = affine.data;
}

inline void from_python(pybind11::handle source, Lines& lines) {
  Address<short> steps;
  Address<float> samples;
  unpack(source, lines.batch, lines.height, lines.width, steps, samples);
  lines.steps = steps.data, lines.samples = samples.data;
}

}  // namespace pano
