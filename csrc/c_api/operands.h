// The checks that all layers share: sizes, inputs, activations, the residual and the output.
#pragma once

#include <initializer_list>

#include "c_api/tensors.h"

namespace pano {

// Leaves the data alone.
inline void check_input(const char* name, const pano_tensor* input, int channels) {
  check_description(name, input);
  if (input->channels != channels) {
    refuse(name + (" needs " + std::to_string(channels)) + " channels, got " +
           std::to_string(input->channels));
  }
}

// The same, for a layer that has no other kernels.
inline void check_float32_input(const char* name, const pano_tensor* input, int channels) {
  check_input(name, input, channels);
  if (input->dtype != PANO_FLOAT32) refuse(name + std::string(" must be float32"));
}

inline const float* checked_weights(const char* name, const float* weights) {
  check_address(name, weights, sizeof(float));
  return weights;
}

inline const float* optional_weights(const char* name, const float* weights) {
  return weights ? checked_weights(name, weights) : nullptr;
}

inline Activation activation_of(const char* name, const pano_activation& activation) {
  static_assert(PANO_PRELU == int(kPrelu) && PANO_MISH == int(kMish), "one numbering");
  const int kind = activation.kind;
  if (unsigned(kind) > PANO_MISH) refuse(name + std::string(" is of an unknown kind"));
  if ((kind == kPrelu || kind == kClamp || kind == kElu) && !activation.parameters)
    refuse(name + std::string(" needs parameters"));
  return {kind, activation.parameters};
}

inline pano_tensor with_channels(pano_tensor tensor, int channels) {
  tensor.channels = channels;
  return tensor;
}

// Of a tensor that must have the shape and dtype of `expected`.
inline View matching_view(const char* name, const pano_tensor* given, const pano_tensor& expected) {
  const View view = checked_view(name, given);
  if (given->batch != expected.batch || given->channels != expected.channels ||
      given->height != expected.height || given->width != expected.width) {
    refuse(name + (" must be " + shape_text(expected)) + ", got " + shape_text(*given));
  }
  if (given->dtype != expected.dtype) refuse(name + std::string(" must have the input's dtype"));
  return view;
}

// `Layer` has an activation and a final_activation. Any of `inputs` may be null.
template <class Layer>
Epilogue epilogue_of(const Layer& layer, const pano_tensor& expected,
                     std::initializer_list<const pano_tensor*> inputs, const pano_tensor* residual,
                     const pano_tensor* output) {
  const Epilogue epilogue = {matching_view("output", output, expected),
                             residual ? matching_view("residual", residual, expected) : View(),
                             activation_of("activation", layer.activation),
                             activation_of("final_activation", layer.final_activation)};
  for (const pano_tensor* input : inputs)
    require(!input || output->data != input->data, "the output cannot be the input");
  require(!residual || residual->data != output->data || residual->layout == output->layout,
          "a residual that is the output must have its layout");
  return epilogue;
}

}  // namespace pano
