// Turns the tuples that Python passes into the kernels' structs.
#pragma once

#include <pybind11/pybind11.h>

#include "common/deform.h"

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

}  // namespace pano

// Lets `Type` be an argument of a binding, through its from_python.
#define PANO_ARGUMENT(Type)                          \
  template <>                                        \
  struct pybind11::detail::type_caster<Type> {       \
    PYBIND11_TYPE_CASTER(Type, const_name("tuple")); \
    bool load(handle source, bool) {                 \
      from_python(source, value);                    \
      return true;                                   \
    }                                                \
  }

PANO_ARGUMENT(pano::View);
PANO_ARGUMENT(pano::DeformGeometry);
