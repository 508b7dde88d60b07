// The Hopper GEMM with the norm of its rows in the epilogue: see problems/kinds/tailed_gemms.py.
//
// The blocks that hold parts of the same rows run side by side, and exchange their partial
// statistics through L2. A cluster could do that too, but clusters of these sizes leave SMs idle.
// Waiting for neighbours is safe because the GPU starts a grid's blocks in order.
#pragma once
#include "gemm_wgmma.cuh"

namespace int8cuda {

// Each word of an entry holds a value and the launch's tag, so a reader needs no fence and no flag.
struct StatisticsExchange {
  static constexpr int kMaxParts = 32;       // BOARD_LINES
  static constexpr int kMaxPolls = 1 << 26;  // then it traps, which is better than a hang
  struct alignas(16) Entry {
    uint64_t first, second;
  };

  Entry* entries;
  int rows;
  uint64_t tag;  // in the high word

  __device__ Entry* at(int part, int row) const { return entries + int64_t(part) * rows + row; }

  __device__ void publish(int part, int row, float2 value) const {
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(at(part, row)),
                 "l"(tag | __float_as_uint(value.x)), "l"(tag | __float_as_uint(value.y)));
  }

  // Lane q of a quad gets parts q, q + 4, ... of kCount, for each row before `live`. Others are 0.
  template <int kCount, int kRows, class RowOf>
  __device__ void read(float2 (&values)[kRows][ceil_div(kCount, 4)], RowOf row, int live) const {
    for (int polls = 0;; ++polls) {
      uint32_t wrong = 0;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int i = 0; i < ceil_div(kCount, 4); ++i) {
          const int part = 4 * i + threadIdx.x % 4;
          Entry seen = {tag, tag};
          asm volatile(
              "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
              "@p ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2]; }"
              : "+l"(seen.first), "+l"(seen.second)
              : "l"(at(part, row(r))), "r"(int(part < kCount && row(r) < live)));
          wrong |= ((seen.first ^ tag) | (seen.second ^ tag)) >> 32;
          values[r][i] = {__uint_as_float(seen.first), __uint_as_float(seen.second)};
        }
      }
      if (__all_sync(~0u, !wrong)) return;
      if (polls == kMaxPolls) __trap();
    }
  }
};

template <class C, class T>
struct NormTail {
  static constexpr int kParts = T::kParts, kConcurrentTiles = kParts;
  static constexpr int kVector = C::kVector, kPartsPerLane = ceil_div(kParts, 4);
  static_assert(kParts <= StatisticsExchange::kMaxParts, "each part has its entries");
  static_assert(C::Epilogue::kColumnsPerOutput == 1 && !C::kConvolution, "it follows a plain GEMM");
  static constexpr bool kKeepsValues = true;
  using Floats = Packed<float, kVector>;

  struct Operands {
    const float *gamma, *beta, *scalars;
    void* quantized;
    StatisticsExchange::Entry* exchange;
    const int* tag;
  };

  struct alignas(16) Shared {
    float gamma[C::kTileN], beta[C::kTileN];
  };

  const Product& p;
  const Operands& o;
  const Shared& shared;
  const StatisticsExchange exchange;
  const int part;
  const float epsilon, zero;

  // All tiles of a block lie in the same columns.
  __device__ NormTail(const Product& p, const Operands& o, Shared& shared, int column)
      : p(p),
        o(o),
        shared(shared),
        exchange{o.exchange, p.m, uint64_t(*o.tag) << 32},
        part(column / C::kTileN),
        epsilon(o.scalars[0]),
        zero(o.scalars[2]) {
    const float gain = o.scalars[1];
    for (int i = threadIdx.x % 128; i < C::kTileN; i += 128)
      shared.gamma[i] = o.gamma[column + i] * gain, shared.beta[i] = o.beta[column + i] * gain;
  }

  // Subtracts a thread's own mean from its values. Publishes the quad's mean and sum of squares.
  template <int kVectors>
  __device__ float centre(float (&values)[kVectors][kVector], int row, bool is_live) const {
    constexpr int kCount = kVectors * kVector;
    float sums[2] = {}, squares[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i % 2] += values[i / kVector][i % kVector];
    const float own = T::kCentres ? (sums[0] + sums[1]) * (1.0f / kCount) : 0.0f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float& value = values[i / kVector][i % kVector];
      if constexpr (T::kCentres) value -= own;
      squares[i % 2] = fmaf(value, value, squares[i % 2]);
    }
    const float mean = T::kCentres ? quad_sum(own) * 0.25f : 0.0f;
    const float total =
        quad_sum(fmaf((own - mean) * (own - mean), kCount, squares[0] + squares[1]));
    if (is_live && threadIdx.x % 4 == 0) exchange.publish(part, row, {mean, total});
    return own;
  }

  // The row's mean, and the reciprocal of its deviation.
  __device__ float2 merge(const float2 (&parts)[kPartsPerLane]) const {
    float mean = 0, squares = 0;
#pragma unroll
    for (const float2& each : parts) mean += each.x;
    mean = T::kCentres ? quad_sum(mean) * (1.0f / kParts) : 0.0f;
#pragma unroll
    for (int i = 0; i < kPartsPerLane; ++i) {
      const float off = 4 * i + threadIdx.x % 4 < kParts ? parts[i].x - mean : 0.0f;
      squares += fmaf(off * off, C::kTileN, parts[i].y);
    }
    return {mean, rsqrtf(fmaf(quad_sum(squares), 1.0f / (kParts * C::kTileN), epsilon))};
  }

  template <class Writer, class E, class Sums>
  __device__ void write(Writer& writer, E& epilogue, const Sums& sums,
                        const Columns<C::kTileN>& columns) const {
    constexpr int kRows = Writer::kRows, kVectors = Writer::kVectors;
    typename Writer::Values values;
    writer.compute(values, epilogue, sums, columns, 0);
    float own[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      own[r] = centre(values[r], writer.row(r), writer.row(r) < writer.rows);
    float2 parts[kRows][kPartsPerLane];
    exchange.read<kParts>(parts, writer.row, writer.rows);
    float slope[kRows], offset[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float2 whole = merge(parts[r]);
      slope[r] = whole.y, offset[r] = (own[r] - whole.x) * whole.y;
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int column = Writer::column(v);
      const auto gamma = Floats::load(shared.gamma, column),
                 beta = Floats::load(shared.beta, column);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        auto& run = values[r][v];
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          run[i] = fmaf(fmaf(run[i], slope[r], offset[r]), gamma.get(i), beta.get(i));
        using Quantized = Packed<typename E::Out, kVector>;
        const auto bytes = T::kOutZero ? Quantized::from(run, zero) : Quantized::from(run);
        if (writer.row(r) < writer.rows) bytes.store(o.quantized, writer.index(r, v));
      }
    }
  }
};

template <int kThreads>
__global__ __launch_bounds__(kThreads) void clear_exchange_kernel(
    StatisticsExchange::Entry* entries, int64_t count) {
  await_inputs();
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads)
    entries[i] = {};
}

template <class C, class T, int kSharedBytes>
Status gemm_norm(const Arguments& a, void*, Stream stream) {
  const auto exchange = static_cast<StatisticsExchange::Entry*>(a.board);
  if (a.opens_board) {
    constexpr int kThreads = 256;
    const int64_t count = StatisticsExchange::kMaxParts * a.m;
    INT8CUDA_TRY((Launch<clear_exchange_kernel<kThreads>, kThreads>::run(
        std::min<int64_t>(ceil_div<int64_t>(count, kThreads), 512), stream, exchange, count)));
  }
  return launch_wgmma<C, NormTail<C, T>, kSharedBytes>(
      a,
      {(float*)a.gamma, (float*)a.beta, (float*)a.norm_scalars, a.quantized, exchange, (int*)a.tag},
      stream);
}

}  // namespace int8cuda
