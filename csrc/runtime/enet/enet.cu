// ENet's layers as a list of launches; networks/enet.py defines the network.
#include "runtime/enet/kernels.cuh"
#include "runtime/enet/packing.h"
#include "runtime/network.h"

namespace pano {
namespace runtime {
namespace enet {
namespace {

const Index kMaxPixels = 1 << 26;  // The kernels' indices have 32 bits.

// As many as leave registers for a block's inner channels and the next block's.
constexpr int pixels_for(int channels) { return channels <= 32 ? 4 : channels <= 64 ? 2 : 1; }

class Enet : public Network {
 public:
  Enet(WeightsFile& file, const StitchFile& stitch)
      : height_(stitch.header.height), width_(stitch.input_width()), file_(&file) {
    // The largest of each kind has 64 or 32 channels, at a quarter of each side.
    for (int i = 0; i < 2; ++i) {
      wide_[i] = device_array<Quad>(stitch.pixels());
      narrow_[i] = device_array<Quad>(stitch.pixels() / 2);
      indices_[i] = device_array<unsigned char>(stitch.pixels() / 4);
    }
    add_layers();
    file.require_end();
    file_ = nullptr;
    weights_ = device_array<Quad>(packed_.values.size() / 4);
    upload(weights_.get(), packed_.values.data(), sizeof(float) * packed_.values.size());
    packed_ = PackedWeights();
    trim_margins(stitch.header.margin);
  }

  bool takes_frames() const override { return false; }

  void enqueue(void* const* inputs, const LabelImage& labels, cuda::Queue queue) override {
    for (const Launch& each : launches_) {
      Layer layer = each.layer;
      layer.weights = weights_.get() + each.first_weight;
      layer.image = static_cast<const float*>(inputs[0]);
      layer.labels = labels;
      const Index blocks = layer.tiles_across * cuda::ceil_div(layer.height, each.tile_rows);
      cuda::launch("enet", each.kernel, blocks, layer, queue, kBlockThreads);
    }
  }

 private:
  struct Launch {
    void (*kernel)(Layer);
    Layer layer;
    int stride, tile_rows;
    size_t first_weight;
  };

  // Template arguments are a block's inner channels, and those of the projection that follows it.
  void add_layers() {
    add_stem();
    add_bottleneck<4, 16>(64);
    for (int i = 0; i < 3; ++i) add_bottleneck<16, 16>(64);
    add_block<Convolution<4, 4>, PooledProjection<4>>(64, 3, 3, 1);
    pool(1);
    add_bottleneck<16, 32>(128);
    for (int i = 0; i < 15; ++i) {
      if (i % 4 == 2) {
        add_asymmetric_bottleneck();
      } else {
        add_bottleneck<32, 32>(128, i % 2 ? 2 << i / 2 % 4 : 1);
      }
    }
    // Before a block that doubles the size, the projection includes that block's skip convolution.
    add_bottleneck<32, 32 + 64>(128, 16);
    add_doubling<32, 16>(64, 1);
    add_bottleneck<16, 16>(64);
    add_bottleneck<16, 16 + 16>(64);
    add_doubling<16, 4>(16, 0);
    add_bottleneck<4, 0>(16);
    add_classifier();
  }

  void add_stem() {
    add_launch(stem_kernel<PooledProjection<1>>, kStemPixels, 1, 1, 1);
    add_output(16);
    packed_.add_stem(*file_);
    packed_.add_convolution(file_->take_filter(4, 16, 4));
    pool(0);
  }

  template <int Inner, int Next>
  void add_bottleneck(int channels, int dilation = 1) {
    const int M = pixels_for(Inner + Next);
    add_block<Convolution<Inner / 4, M>, Projection<Next / 4, M>>(channels, 3, 3, dilation);
  }

  void add_asymmetric_bottleneck() {
    add_launch(convolution_kernel<Convolution<8, 2>>, 2, 5, 1, 1);
    packed_.add_convolution(file_->take_filter(32, 32, 5));
    add_block<Convolution<8, 2>, Projection<8, 2>>(128, 1, 5, 1);
  }

  template <int Inner, int Next>
  void add_doubling(int channels, int pooling) {
    const int M = pixels_for(Inner + Next);
    Layer& before = launches_.back().layer;
    before.output = nullptr;
    const Quad* skip = before.projected + Inner / 4 * before.height * before.width;
    stride_ /= 2;
    add_block<TransposedConvolution<Inner / 4, M>, Projection<Next / 4, M>>(channels, 2, 2, 1);
    Layer& layer = launches_.back().layer;
    layer.kernel_width = 1;  // It has no halo.
    layer.skip = skip, layer.indices = indices_[pooling].get();
  }

  template <class Inner, class Next>
  void add_block(int channels, int kernel_height, int kernel_width, int dilation) {
    add_launch(bottleneck_kernel<Inner, Next>, Inner::kPixels, kernel_height, kernel_width,
               dilation);
    add_output(channels);
    const int inner = 4 * Inner::kGroups;
    packed_.add_convolution(file_->take_filter(inner, inner, kernel_height * kernel_width));
    const Filter expansion = file_->take_filter(channels, inner, 1);
    const float* slope = file_->take(channels);
    packed_.add_expansion(expansion, slope,
                          file_->take_filter(4 * Next::kGroups, channels, Next::kTaps));
  }

  void add_classifier() {
    add_launch(classifier_kernel<kClassifierPixels>, kClassifierPixels, 3, 3, 1);
    Layer& layer = launches_.back().layer;
    layer.input = wide_[0].get(), layer.classes = file_->classes();
    packed_.add_classifier(*file_);
  }

  // Of each pair of buffers, the first holds the latest result.
  void add_launch(void (*kernel)(Layer), int pixels, int kernel_height, int kernel_width,
                  int dilation) {
    Layer layer = {};
    layer.height = height_ / stride_, layer.width = width_ / stride_;
    layer.kernel_height = kernel_height, layer.kernel_width = kernel_width;
    layer.dilation = dilation;
    layer.input = narrow_[0].get(), layer.projected = narrow_[1].get();
    narrow_[0].swap(narrow_[1]);
    launches_.push_back({kernel, layer, stride_, kWarps * pixels, packed_.values.size() / 4});
  }

  void add_output(int channels) {
    Layer& layer = launches_.back().layer;
    layer.skip = wide_[0].get(), layer.output = wide_[1].get();
    wide_[0].swap(wide_[1]);
    layer.skip_groups = groups_;
    layer.groups = groups_ = channels / 4;
  }

  void pool(int pooling) {
    launches_.back().layer.indices = indices_[pooling].get();
    stride_ *= 2;
  }

  // A launch computes only as much of the seam's margins as the later ones can reach.
  void trim_margins(int unused_columns) {
    for (auto each = launches_.rbegin(); each != launches_.rend(); ++each) {
      Layer& layer = each->layer;
      layer.trim = unused_columns / each->stride / 2 * 2;
      layer.tiles_across = int(cuda::ceil_div(layer.width - 2 * layer.trim, kTileColumns));
      const int reach = layer.kernel_width / 2 * layer.dilation;
      unused_columns = std::max(layer.trim - reach, 0) * each->stride;
    }
  }

  const int height_, width_;
  std::vector<Launch> launches_;
  DeviceArray<Quad> weights_, wide_[2], narrow_[2];
  DeviceArray<unsigned char> indices_[2];
  // While the layers are added:
  WeightsFile* file_;
  PackedWeights packed_;
  int stride_ = 2, groups_ = 0;
};

}  // namespace
}  // namespace enet

std::unique_ptr<Network> open_enet(const std::vector<char>& bytes, const StitchFile& stitch) {
  if (!enet::WeightsFile::is_one(bytes)) return nullptr;
  enet::WeightsFile file(bytes);
  if (file.classes() != stitch.header.classes) {
    refuse("it has " + std::to_string(file.classes()) + " classes, and the .stitch file " +
           std::to_string(stitch.header.classes) + "; they come from different exports");
  }
  if (stitch.header.height % 8 || stitch.input_width() % 8 || stitch.pixels() > enet::kMaxPixels) {
    refuse("ENet needs sides that 8 divides, and at most 2^26 pixels; the .stitch file has " +
           size_text(stitch.header.height, stitch.input_width()));
  }
  return std::unique_ptr<Network>(new enet::Enet(file, stitch));
}

}  // namespace runtime
}  // namespace pano
