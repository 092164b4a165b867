// Checks the runtime's labels on a saved frame, and then times it. docs/runtime.md has the options.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "c_api/errors.h"
#include "runtime/programs/netpbm.h"
#include "runtime/resources.h"

using namespace pano;

namespace {

typedef std::chrono::steady_clock Clock;

const int kVoid = 255, kMostWarmUps = 20;
const char* const kUsage =
    "usage: pano_bench MODEL.stitch MODEL.enet|MODEL.engine MODEL.pnm [--plugins LIBRARY] "
    "[--frames N] [--min-match PERCENT] [--confidence] [--device N]";

struct Options {
  pano_runtime_options runtime = {};
  const char* saved_frame = nullptr;
  int frames = 300;
  double min_match = 99;
};

double number(const std::string& option, const char* text, int least, int most) {
  char* end = nullptr;
  const double value = std::strtod(text, &end);
  if (end == text || *end || !(least <= value && value <= most)) {
    refuse(option + " must be from " + std::to_string(least) + " to " + std::to_string(most) +
           ", got " + text);
  }
  return value;
}

Options parse(int count, char** arguments) {
  Options options;
  std::vector<const char*> files;
  for (int i = 1; i < count; ++i) {
    const std::string word = arguments[i];
    const auto value = [&]() -> const char* {
      if (++i == count) refuse(word + " needs a value");
      return arguments[i];
    };
    if (word == "--plugins") {
      options.runtime.plugins = value();
    } else if (word == "--frames") {
      options.frames = int(number(word, value(), 1, 10000000));
    } else if (word == "--min-match") {
      options.min_match = number(word, value(), 0, 100);
    } else if (word == "--device") {
      options.runtime.device = int(number(word, value(), 0, 255));
    } else if (word == "--confidence") {
      options.runtime.confidence = 1;
    } else if (word[0] == '-') {
      refuse("there is no option " + word + "; " + kUsage);
    } else {
      files.push_back(arguments[i]);
    }
  }
  require(files.size() == 3, kUsage);
  options.runtime.stitch = files[0], options.runtime.network = files[1];
  options.saved_frame = files[2];
  return options;
}

void check(int status) {
  if (status) refuse(pano_error());
}

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

class Bench {
 public:
  explicit Bench(const Options& options) : runtime_(nullptr, pano_runtime_close) {
    pano_runtime* opened = nullptr;
    check(pano_runtime_open(&options.runtime, &opened));
    runtime_.reset(opened);
    stream_ = runtime::new_stream();
    load(options.saved_frame);
  }

  // Labels that are void in both tell nothing.
  double percent_matching() {
    submit();
    const unsigned char* label = wait();
    size_t compared = 0, equal = 0;
    for (unsigned char expected : expected_) {
      const bool counts = expected != kVoid || *label != kVoid;
      compared += counts, equal += counts && expected == *label;
      ++label;
    }
    return compared ? 100.0 * equal / compared : 100;
  }

  // In ascending order.
  std::vector<double> latencies(int frames) {
    std::vector<double> times(frames);
    for (double& time : times) {
      const Clock::time_point start = Clock::now();
      submit(), wait();
      time = milliseconds_since(start);
    }
    std::sort(times.begin(), times.end());
    return times;
  }

  double frames_per_second(int frames) {
    const Clock::time_point start = Clock::now();
    submit();
    for (int i = 1; i < frames; ++i) submit(), wait();
    wait();
    return 1000.0 * frames / milliseconds_since(start);
  }

 private:
  void load(const std::string& path) {
    const pano_sizes sizes = pano_runtime_sizes(runtime_.get());
    const std::vector<NetpbmImage> images = read_netpbm(path);
    for (const NetpbmImage& image : images) {
      if (image.channels != 3) break;
      memory_.push_back(runtime::device_array<unsigned char>(image.pixels.size()));
      runtime::upload(memory_.back().get(), image.pixels.data(), image.pixels.size());
      frames_.push_back(image.as_frame(memory_.back().get()));
    }
    const NetpbmImage& labels = images.back();
    if (int(frames_.size()) != sizes.cameras || images.size() != frames_.size() + 1 ||
        labels.height != sizes.height || labels.width != sizes.width) {
      refuse(path + " must hold " + std::to_string(sizes.cameras) + " PPM images, and then " +
             size_text(sizes.height, sizes.width) + " labels as a PGM image");
    }
    expected_ = labels.pixels;
  }

  void submit() {
    check(pano_runtime_submit(runtime_.get(), frames_.data(), int(frames_.size()), stream_.get()));
  }

  const unsigned char* wait() {
    pano_runtime_result result;
    check(pano_runtime_wait(runtime_.get(), &result));
    return result.labels;
  }

  std::vector<runtime::DeviceArray<unsigned char>> memory_;
  std::vector<pano_runtime_frame> frames_;
  std::vector<unsigned char> expected_;
  runtime::Stream stream_;
  std::unique_ptr<pano_runtime, void (*)(pano_runtime*)> runtime_;
};

void run(const Options& options) {
  Bench bench(options);
  const double matching = bench.percent_matching();
  std::printf("Labels: %.3f%% match the saved frame's\n", matching);
  if (matching < options.min_match)
    refuse(std::string("too few labels match those of ") + options.saved_frame);
  bench.latencies(std::min(options.frames / 10, kMostWarmUps));
  std::printf("Throughput: %.1f FPS over %d frames, with two in flight\n",
              bench.frames_per_second(options.frames), options.frames);
  const std::vector<double> times = bench.latencies(options.frames);
  std::printf("Latency in ms, with one in flight:");
  for (int percentile : {50, 90, 99})
    std::printf(" p%d %.2f,", percentile, times[(times.size() * percentile - 1) / 100]);
  std::printf(" max %.2f\n", times.back());
}

}  // namespace

int main(int count, char** arguments) {
  if (!guarded("pano_bench", [&] { run(parse(count, arguments)); })) return 0;
  std::fprintf(stderr, "%s\n", last_error().c_str());
  return 1;
}
