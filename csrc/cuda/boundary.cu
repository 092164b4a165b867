#include "cuda/boundary.cuh"
#include "cuda/launch.h"

namespace pano {
namespace cuda {
namespace {

void launch_lines(const char* name, void (*kernel)(LineWork), const Lines& lines, float* map,
                  Queue queue) {
  const Index pixels = Index(lines.height) * lines.width;
  const LineWork work = {lines, unsigned(blocks_of(pixels, kThreads)), map};
  launch(name, kernel, lines.batch * pixels * work.strips, work, queue);
}

}  // namespace

void boundary_forward(const Lines& lines, Address<float> map, Queue queue) {
  launch_lines("boundary", boundary_kernel, lines, map.data, queue);
}

void boundary_backward(const Lines& lines, Address<float> sums, Queue queue) {
  launch_lines("boundary_scatter", boundary_scatter_kernel, lines, sums.data, queue);
}

}  // namespace cuda
}  // namespace pano
