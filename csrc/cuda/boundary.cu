#include "cuda/boundary.cuh"
#include "cuda/launch.h"

namespace pano {
namespace cuda {
namespace {

void launch_lines(const char* name, void (*kernel)(LineParams), const Lines& lines, float* boundary,
                  Queue queue) {
  const Index pixels = Index(lines.height) * lines.width;
  const LineParams params = {lines, unsigned(ceil_div(pixels, kThreads)), boundary};
  launch(name, kernel, lines.batch * pixels * params.strips, params, queue);
}

}  // namespace

void boundary_forward(const Lines& lines, Address<float> boundary, Queue queue) {
  launch_lines("boundary", boundary_kernel, lines, boundary.data, queue);
}

void boundary_backward(const Lines& lines, Address<float> partials, Queue queue) {
  launch_lines("boundary_scatter", boundary_scatter_kernel, lines, partials.data, queue);
}

}  // namespace cuda
}  // namespace pano
