// Attention with an online softmax, bound by float32 FMAs. No attention matrix reaches memory.
//
// A block owns 128 queries and 64 values of one head. It projects its queries into shared memory,
// and then takes 64 keys at a time. Queries are the columns of every GEMM, so all scores of a query
// lie in one warp: the softmax needs only shuffles, and no barrier of its own.
#pragma once

#include "cuda/api.h"
#include "cuda/epilogue.cuh"
#include "cuda/operands.cuh"

namespace pano {
namespace cuda {

const int kQueryColumns = kWideColumns, kBlockQueries = kColumnGroups * kQueryColumns;
const int kTileKeys = kGemmPixels, kSliceValues = kGemmPixels;
const int kValueSteps = kTileKeys / kGemmDepth, kStepFloats = kGemmDepth * kGemmPixels;

typedef Accumulator<kQueryColumns> QueryAccumulator;

// The workspace has, for each entry, head and slice of its values, the left operands in the order
// of use: for each tile of keys, `key_steps` steps of [depth][key], then four of [key][value].
struct AttentionParams {
  Attention layer;
  Epilogue epilogue;
  float* packed;
  unsigned key_steps, key_tiles, slices, query_tiles;

  PANO_INLINE unsigned steps() const { return key_tiles * (key_steps + kValueSteps); }
};

struct HeadSlice {
  Index entry;
  int head, first_value;

  PANO_INLINE HeadSlice(const AttentionParams& params, unsigned index)
      : entry(index / params.slices / params.layer.heads),
        head(index / params.slices % params.layer.heads),
        first_value(index % params.slices * kSliceValues) {}
};

// A result becomes the next GEMM's right operand a lane at a time, 16 depths to a step. So the row
// at `position` of an accumulator holds this depth, or this key.
PANO_INLINE int depth_at(int position) { return position % 4 * kGemmDepth + position / 4; }

// A block for each step. Keys take the scale, in units that let the softmax use base 2.
__global__ void __launch_bounds__(kThreads) attention_pack_kernel(AttentionParams params) {
  const Attention& l = params.layer;
  const HeadSlice slice(params, blockIdx.x / params.steps());
  const unsigned step = blockIdx.x % params.steps(), tile_steps = params.key_steps + kValueSteps;
  const bool is_key = step % tile_steps < params.key_steps;
  const int row = (step % tile_steps - (is_key ? 0 : params.key_steps)) * kGemmDepth +
                  threadIdx.x / (kGemmPixels / 4);
  const int channels = is_key ? l.depth : l.values;
  const View source = is_key ? l.key : l.value;
  Quad values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int position = threadIdx.x * 4 % kGemmPixels + i;
    const int key = step / tile_steps * kTileKeys + (is_key ? depth_at(position) : row);
    const int channel = is_key ? row : slice.first_value + position;
    const float* value = floats_at(source, slice.entry, slice.head * channels + channel, 0, key);
    values.lane[i] = load_pack<1>(value, key < l.keys && channel < channels).lane[0] *
                     (is_key ? l.scale * 1.44269504f : 1);
  }
  reinterpret_cast<Quad*>(params.packed)[Index(blockIdx.x) * kThreads + threadIdx.x] = values;
}

// One step of a right operand. A warp reads only what it wrote, without bank conflicts.
struct WarpOperand {
  Quad quads[kQueryColumns / 4][kThreads];

  PANO_INLINE void put(const QueryAccumulator& source, int lane) {
#pragma unroll
    for (int q = 0; q < kQueryColumns / 4; ++q) {
      const Quad* c = source.columns + 4 * q;
      quads[q][threadIdx.x] = {
          {c[0].lane[lane], c[1].lane[lane], c[2].lane[lane], c[3].lane[lane]}};
    }
  }

  PANO_INLINE void multiply(const Quad (&left)[kThreads], QueryAccumulator& sums) const {
    const int own = threadIdx.x / 32 * 32 + threadIdx.x % 2;
#pragma unroll
    for (int k = 0; k < kGemmDepth; ++k) {
      const Quad low = quads[0][own + 2 * k], high = quads[1][own + 2 * k];
      float right[kQueryColumns];
#pragma unroll
      for (int j = 0; j < 4; ++j) right[j] = low.lane[j], right[4 + j] = high.lane[j];
      const Quad rows = left[k * kGemmPixels / 4 + first_own_pixel() / 4];
      sums.add_outer_product(rows, right);
    }
  }
};

// The packed steps on their way through two buffers, with one in flight.
struct KeyValueStream {
  const Quad* next;
  Quad loaded;
  int buffer;

  PANO_INLINE explicit KeyValueStream(const float* first)
      : next(reinterpret_cast<const Quad*>(first) + threadIdx.x), loaded(*next), buffer(0) {}

  // Adds the next step's product. It has one barrier, which also publishes `right`.
  PANO_INLINE void multiply(Quad (&buffers)[2][kThreads], const WarpOperand& right,
                            QueryAccumulator& sums) {
    buffers[buffer ^= 1][threadIdx.x] = loaded;
    __syncthreads();
    loaded = *(next += kThreads);
    right.multiply(buffers[buffer], sums);
  }
};

// Over the 16 threads that share their queries.
template <class Combine>
PANO_INLINE float reduce_keys(float value, Combine combine) {
#pragma unroll
  for (int step = 2; step < 32; step *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

struct OnlineSoftmax {
  float highest[kQueryColumns];
  float totals[kQueryColumns];  // over this thread's keys only

  PANO_INLINE OnlineSoftmax() {
#pragma unroll
    for (int j = 0; j < kQueryColumns; ++j) highest[j] = -3e38f, totals[j] = 0;
  }

  // Turns the scores of `keys` keys into weights, and rescales what earlier tiles gave.
  PANO_INLINE void weigh(QueryAccumulator& scores, int keys, QueryAccumulator& output) {
    if (keys < kTileKeys) {
#pragma unroll
      for (int i = 0; i < 4 * kQueryColumns; ++i) {
        if (depth_at(first_own_pixel() + i % 4) >= keys)
          scores.columns[i / 4].lane[i % 4] = __uint_as_float(0xff800000);  // minus infinity
      }
    }
#pragma unroll
    for (int j = 0; j < kQueryColumns; ++j) {
      float* s = scores.columns[j].lane;
      const float own = fmaxf(fmaxf(fmaxf(s[0], s[1]), fmaxf(s[2], s[3])), highest[j]);
      const float top = reduce_keys(own, [](float a, float b) { return fmaxf(a, b); });
      const float shrink = exp2f(highest[j] - top);
      highest[j] = top;
      totals[j] *= shrink;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        totals[j] += s[i] = exp2f(s[i] - top);
        output.columns[j].lane[i] *= shrink;
      }
    }
  }

  PANO_INLINE void normalize(QueryAccumulator& output) const {
#pragma unroll
    for (int j = 0; j < kQueryColumns; ++j) {
      const float total = reduce_keys(totals[j], [](float a, float b) { return a + b; });
      const float inverse = __fdividef(1, total);
      map_lanes(output.columns[j], [=](float x) { return x * inverse; });
    }
  }
};

// The head's queries from pixel `first` on, in the rows that depth_at gives.
PANO_INLINE QueryAccumulator queries_of(const Attention& l, const HeadSlice& slice, int first,
                                        GemmStage<kQueryColumns> (&stages)[2]) {
  const int start = slice.head * l.depth, end = start + l.depth;
  Quad bias;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    bias.lane[i] = optional(l.query_bias, start + depth_at(first_own_pixel() + i), end, 0);
  QueryAccumulator queries(bias);
  if (l.query) {
    const int pixel = first + Columns<kQueryColumns>::column();
    const Columns<kQueryColumns> input(floats_at(l.input, slice.entry, 0, 0, pixel),
                                       l.input.stride[1], l.channels, pixel < l.queries);
    queries.add_steps(MatrixRows(l.query, start + depth_at(staged_pixel()), end, l.channels), input,
                      gemm_steps(l.channels), stages);
    return queries;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int channel = start + depth_at(first_own_pixel() + i);
    const float* row = floats_at(l.input, slice.entry, channel, 0, first);
#pragma unroll
    for (int j = 0; j < kQueryColumns; ++j) {
      const bool exists = channel < end && first + queries.column(j) < l.queries;
      queries.columns[j].lane[i] =
          load_pack<1>(row + queries.column(j) * int(l.input.stride[3]), exists).lane[0];
    }
  }
  return queries;
}

__global__ void __launch_bounds__(kThreads, 2) attention_kernel(AttentionParams params) {
  // Exactly the 48 KB that let two blocks share a Pascal multiprocessor.
  struct Tiles {
    WarpOperand queries[Attention::kMaxDepth / kGemmDepth], weights;
    Quad left[2][kThreads];
  };
  __shared__ union {
    GemmStage<kQueryColumns> stages[2];
    Tiles tiles;
    GemmResults<kSliceValues / kColumnGroups> results[kBlockQueries / kGemmPixels];
  } smem;
  const Attention& l = params.layer;
  // Blocks that read the same pixels are neighbours.
  const unsigned slices = l.heads * params.slices, tile = blockIdx.x / slices;
  const unsigned index = tile / params.query_tiles * slices + blockIdx.x % slices;
  const HeadSlice slice(params, index);
  const int first_query = tile % params.query_tiles * kBlockQueries;

  const QueryAccumulator queries = queries_of(l, slice, first_query, smem.stages);
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) smem.tiles.queries[lane].put(queries, lane);

  KeyValueStream stream(params.packed + Index(index) * params.steps() * kStepFloats);
  QueryAccumulator output(Quad{});
  OnlineSoftmax softmax;
#pragma unroll 1
  for (int keys = l.keys; keys > 0; keys -= kTileKeys) {
    QueryAccumulator scores(Quad{});
#pragma unroll 1
    for (unsigned step = 0; step < params.key_steps; ++step)
      stream.multiply(smem.tiles.left, smem.tiles.queries[step], scores);
    softmax.weigh(scores, keys, output);
#pragma unroll 1
    for (int key = 0; key < min(keys, kTileKeys); key += kGemmDepth) {
      __syncwarp();
      smem.tiles.weights.put(scores, 0);
      // Registers cannot be indexed, so the next 16 keys' weights move to the front.
#pragma unroll
      for (int i = 0; i < 3 * kQueryColumns; ++i)
        scores.columns[i / 3].lane[i % 3] = scores.columns[i / 3].lane[i % 3 + 1];
      stream.multiply(smem.tiles.left, smem.tiles.weights, output);
    }
  }
  softmax.normalize(output);

  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4 * kQueryColumns; ++i) {
    const int j = i / 4, query = output.column(j) % kGemmPixels;
    smem.results[j / 4].values[first_own_pixel() + i % 4][query] = output.columns[j].lane[i % 4];
  }
  __syncthreads();
#pragma unroll 1
  for (int half = 0; half < kBlockQueries / kGemmPixels; ++half) {
    const FlatTile part = {slice.entry, slice.head * l.values + slice.first_value, 0,
                           first_query + half * kGemmPixels};
    part.finish<float>(params.epilogue, smem.results[half], (slice.head + 1) * l.values, 1,
                       l.queries);
  }
}

}  // namespace cuda
}  // namespace pano
