// Int8 with a scale for each row or group, for a tensor whose producer cannot find those itself.
// kLanes lanes take a group.
#pragma once
#include "../../toolchain/cuda/launch.cuh"
#include "../include/row_scales.cuh"

namespace int8cuda {

struct RowOperands {
  const void* x;
  const float *factors, *rule;
  const int* live;
  void* out;
  float* scales;
  int rows, groups;
};

template <class C>
__global__ __launch_bounds__(32 * C::kWarps) void quantize_rows_kernel(const RowOperands p) {
  constexpr int kChunks = ceil_div(C::kGroup, C::kLanes * C::kVector);
  constexpr int kHeld = kChunks * C::kVector <= 128 ? kChunks : 1;  // a longer group is read twice
  static_assert(C::kGroup % C::kVector == 0 && 32 % C::kLanes == 0, "lanes take whole vectors");
  const ScaleRule rule(p.rule);
  await_inputs();
  const int64_t item = (int64_t(blockIdx.x) * 32 * C::kWarps + threadIdx.x) / C::kLanes;
  const bool inside = item < int64_t(p.live ? *p.live : p.rows) * p.groups;
  auto column = [](int chunk) {
    return int(chunk * C::kLanes + threadIdx.x % C::kLanes) * C::kVector;
  };
  float held[kHeld][C::kVector], largest = 0;
  auto load = [&](int chunk) {
    const auto part =
        Packed<typename C::In, C::kVector>::load(p.x, item * C::kGroup + column(chunk));
    Packed<float, C::kVector> factors;
    if constexpr (C::kSmoothed)
      factors = factors.load(p.factors, item % p.groups * C::kGroup + column(chunk));
#pragma unroll
    for (int i = 0; i < C::kVector; ++i)
      held[chunk % kHeld][i] = C::kSmoothed ? part.get(i) * factors.get(i) : part.get(i);
  };
#pragma unroll kHeld
  for (int c = 0; c < kChunks; ++c) {
    if (!inside || column(c) >= C::kGroup) break;
    load(c);
    largest = largest_magnitude(held[c % kHeld], largest);
  }
  const float scale = rule.scale<C::kLanes>(largest), reciprocal = __frcp_rn(scale);
  if (!inside) return;
  if (threadIdx.x % C::kLanes == 0) p.scales[item] = scale;
#pragma unroll kHeld
  for (int c = 0; c < kChunks; ++c) {
    if (column(c) >= C::kGroup) break;
    if constexpr (kHeld < kChunks) load(c);
    quantized(held[c % kHeld], reciprocal).store(p.out, item * C::kGroup + column(c));
  }
}

template <class C>
Status quantize_rows(const Arguments& a, void*, Stream stream) {
  const RowOperands p{a.x,   (float*)a.factors, (float*)a.rule, (int*)a.live,
                      a.out, (float*)a.scales,  int(a.rows),    int(a.groups)};
  return Launch<quantize_rows_kernel<C>, 32 * C::kWarps>::run(
      ceil_div<int64_t>(a.rows * a.groups * C::kLanes, 32 * C::kWarps), stream, p);
}

}  // namespace int8cuda
