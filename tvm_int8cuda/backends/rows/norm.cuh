// LayerNorm or RMSNorm of a sum of tensors and table lookups, stored as floats, bytes or both. A
// warp takes a row.
#pragma once
#include <algorithm>
#include <utility>

#include "../include/output.cuh"
#include "../include/row_scales.cuh"

namespace int8cuda {

constexpr int kMaxTerms = 4;

struct NormOperands {
  struct Term {
    const void *data, *ids;
    int period, table_rows;
  } terms[kMaxTerms];
  const float *gamma, *beta, *scalars, *factors, *rule;
  const int *live, *places;
  float* scales;
  void *out, *quantized, *sum;
  float2* range;
  Fault* fault;
  int rows;
};

// Index is void for a plain tensor.
template <class DataT, class Index, bool kPeriodic, bool kIsPlaced>
struct Term {
  using Data = DataT;
  static constexpr bool kPlaced = kIsPlaced;

  __device__ static int64_t source_row(const NormOperands::Term& term, int row, Fault* fault) {
    if constexpr (kPeriodic) row %= term.period;
    if constexpr (std::is_void_v<Index>) {
      return row;
    } else {
      const int64_t id = static_cast<const Index*>(term.ids)[row];
      if (id >= -term.table_rows && id < term.table_rows) return id < 0 ? id + term.table_rows : id;
      fault->report_index(term.table_rows, id);
      return 0;
    }
  }
};

template <class C>
struct NormRow {
  static constexpr int kVector = C::kVector, kChunks = ceil_div(C::kWidth, 32 * kVector);
  using Floats = Packed<float, kVector>;
  static_assert(C::kWidth % kVector == 0, "a row is whole vectors");
  static_assert(C::kWidth <= 4096, "a row must fit a warp's registers");

  __device__ static int column(int chunk) { return (32 * chunk + threadIdx.x % 32) * kVector; }
  __device__ static bool inside(int chunk) {
    return C::kWidth % (32 * kVector) == 0 || column(chunk) < C::kWidth;
  }

  float values[kChunks][kVector] = {};

  template <class T>
  __device__ void add(const void* data, int64_t row, float scale, float zero) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (!inside(c)) break;
      auto part = Packed<T, kVector>::load(data, row * C::kWidth + column(c));
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[c][i] = fmaf(part.get(i, zero), scale, values[c][i]);
    }
  }

  // The Hadamard transform of each kRotation columns of a chunk, by all lanes that are inside it.
  __device__ void rotate(int chunk) {
    auto& v = values[chunk];
    const int lanes = C::kWidth / kVector - 32 * chunk;
    const unsigned mask = lanes < 32 ? (1u << lanes) - 1 : ~0u;
#pragma unroll
    for (int apart = 1; apart < C::kRotation; apart *= 2) {
      const float sign = threadIdx.x & (apart / kVector) ? -1.0f : 1.0f;
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (apart >= kVector) {
          v[i] = fmaf(v[i], sign, __shfl_xor_sync(mask, v[i], apart / kVector));
        } else if (!(i & apart)) {
          const float a = v[i], b = v[i | apart];
          v[i] = a + b, v[i | apart] = a - b;
        }
      }
    }
  }

  // Centres the row, unless for RMSNorm, and returns the reciprocal of its root mean square.
  __device__ float centre(float epsilon) {
    float sums[kChunks] = {}, sum = 0, squares = 0;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (float value : values[c]) sums[c] += value;
      sum += sums[c];
    }
    const float mean = C::kCentres ? warp_sum(sum) * (1.0f / C::kWidth) : 0;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      sums[c] = 0;
#pragma unroll
      for (float& value : values[c]) value -= mean, sums[c] = fmaf(value, value, sums[c]);
      if (inside(c)) squares += sums[c];
    }
    return rsqrtf(fmaf(warp_sum(squares), 1.0f / C::kWidth, epsilon));
  }
};

template <class C, class... Terms>
__global__ __launch_bounds__(32 *
                             C::kWarps) void norm_kernel(const __grid_constant__ NormOperands p) {
  using Row = NormRow<C>;
  using Floats = typename Row::Floats;
  constexpr int kTerms = sizeof...(Terms);
  constexpr bool kHoldWeights = Row::kChunks * C::kVector <= 32;
  __shared__ float2 scratch[C::kWarps];

  float scalars[3 + 2 * kTerms];
#pragma unroll
  for (int i = 0; i < 3 + 2 * kTerms; ++i) scalars[i] = p.scalars[i];
  const float epsilon = scalars[0], gain = scalars[1], zero = scalars[2];
  Floats gamma[Row::kChunks], beta[Row::kChunks];
  auto load_weights = [&](int c) {
    gamma[c] = Floats::load(p.gamma, Row::column(c)),
    beta[c] = Floats::load(p.beta, Row::column(c));
  };
#pragma unroll
  for (int c = 0; c < Row::kChunks; ++c)
    if (kHoldWeights && Row::inside(c)) load_weights(c);
  ScaleRule rule;
  if constexpr (C::kRowScales) rule = ScaleRule(p.rule);
  await_inputs();

  Output<typename C::Out, C::kRange> output(p.fault);
  Output<typename C::Sum, false> sum(p.fault);
  const int live = C::kRagged ? *p.live : p.rows, rows = C::kUnpacks ? p.rows : live;
  // Backwards: the rows that were written last are the ones still in L2.
  for (int r = rows - 1 - int(blockIdx.x * C::kWarps + threadIdx.x / 32); r >= 0;
       r -= gridDim.x * C::kWarps) {
    const int place = (C::kUnpacks || ... || Terms::kPlaced) ? p.places[r] : r;
    const int64_t first = int64_t(C::kUnpacks ? place : r) * C::kWidth;
    if constexpr (C::kUnpacks) {
      if (r >= live) {
#pragma unroll
        for (int c = 0; c < Row::kChunks; ++c)
          if (Row::inside(c))
            Packed<typename C::Out, C::kVector>{}.store_unwatched(p.out, first + Row::column(c));
        continue;
      }
    }
    int64_t sources[kTerms];
    int t = 0;
    ((sources[t] = Terms::source_row(p.terms[t], Terms::kPlaced ? place : r, p.fault), ++t), ...);
    Row row;
    t = 0;
    ((row.template add<typename Terms::Data>(p.terms[t].data, sources[t], scalars[3 + 2 * t],
                                             scalars[4 + 2 * t]),
      ++t),
     ...);
    if constexpr (!std::is_void_v<typename C::Sum>) {
#pragma unroll
      for (int c = 0; c < Row::kChunks; ++c)
        if (Row::inside(c))
          sum.store(Packed<typename C::Sum, C::kVector>::from(row.values[c]), p.sum,
                    first + Row::column(c));
    }
    const float reciprocal = row.centre(epsilon);
    [[maybe_unused]] float largest = 0;
#pragma unroll
    for (int c = 0; c < Row::kChunks; ++c) {
      if (!Row::inside(c)) break;
      if (!kHoldWeights) load_weights(c);
      auto& v = row.values[c];
      const int64_t index = first + Row::column(c);
#pragma unroll
      for (int i = 0; i < C::kVector; ++i)
        v[i] = fmaf(v[i] * reciprocal, gamma[c].get(i), beta[c].get(i));
      if constexpr (C::kRotation > 0) row.rotate(c);
      if constexpr (C::kRange) output.add(v);
      if constexpr (!std::is_void_v<typename C::Out>)
        output.store(Packed<typename C::Out, C::kVector>::from(v), p.out, index);
      if constexpr (C::kSmoothed) {
        const auto factors = Floats::load(p.factors, Row::column(c));
#pragma unroll
        for (int i = 0; i < C::kVector; ++i) v[i] *= factors.get(i);
      }
      if constexpr (C::kRowScales) {
        largest = largest_magnitude(v, largest);
      } else if constexpr (!std::is_void_v<typename C::Quantized>) {
        using Quantized = Packed<typename C::Quantized, C::kVector>;
#pragma unroll
        for (float& value : v) value *= gain;
        (C::kOutZero ? Quantized::from(v, zero) : Quantized::from(v)).store(p.quantized, index);
      }
    }
    if constexpr (C::kRowScales) {
      const float scale = rule.scale<32>(largest), inverse = __frcp_rn(scale);
      if (threadIdx.x % 32 == 0) p.scales[r] = scale;
#pragma unroll
      for (int c = 0; c < Row::kChunks; ++c)
        if (Row::inside(c))
          quantized(row.values[c], inverse).store(p.quantized, first + Row::column(c));
    }
  }
  if constexpr (C::kRange)
    output.template publish<32 * C::kWarps>(p.range, blockIdx.x, gridDim.x, scratch);
}

template <class C, class... Terms>
Status norm(const Arguments& a, void*, Stream stream) {
  using L = Launch<norm_kernel<C, Terms...>, 32 * C::kWarps>;
  static_assert(sizeof...(Terms) <= kMaxTerms);
  static_assert(!C::kUnpacks || (C::kRagged && std::is_void_v<typename C::Quantized> &&
                                 std::is_void_v<typename C::Sum> && !C::kRange),
                "only `out` is unpacked");
  NormOperands p{};
  p.terms[0] = {a.data0, a.ids0, int(a.period0), int(a.table_rows0)};
  p.terms[1] = {a.data1, a.ids1, int(a.period1), int(a.table_rows1)};
  p.terms[2] = {a.data2, a.ids2, int(a.period2), int(a.table_rows2)};
  p.terms[3] = {a.data3, a.ids3, int(a.period3), int(a.table_rows3)};
  p.gamma = (float*)a.gamma, p.beta = (float*)a.beta, p.scalars = (float*)a.scalars;
  p.out = a.out, p.quantized = a.quantized, p.range = (float2*)a.range, p.rows = a.rows;
  p.factors = (float*)a.factors, p.rule = (float*)a.rule, p.scales = (float*)a.scales;
  p.live = (int*)a.live, p.places = (int*)a.places, p.sum = a.sum;
  p.fault = current_fault();
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  // The fewest blocks that finish in as many rounds as the most would.
  const int64_t needed = ceil_div(p.rows, C::kWarps);
  const int64_t rounds = ceil_div(needed, std::min<int64_t>(resident, block_limit(C::kRange)));
  return L::run(ceil_div(needed, rounds), stream, p);
}

}  // namespace int8cuda
