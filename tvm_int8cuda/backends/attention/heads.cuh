// A norm, rotary positions and quantization for each head of Q, K and V: see
// problems/kinds/heads.py.
//
// kLanes neighbouring lanes hold a head, kVector columns each. A thread takes the same columns of
// several heads of one token, so it reads their angles once.
#pragma once
#include <cutlass/fast_math.h>

#include "../../toolchain/cuda/launch.cuh"
#include "../include/packed.cuh"

namespace int8cuda {

constexpr int kHeadsThreads = 256, kHeadsPerThread = 4;

struct HeadsOperands {
  const void* parts[3];
  int widths[3], ends[3];  // of Q, K and V: the row's width, and where its heads end
  const float *affine, *cos, *sin;
  const float4* scalars;
  const int *live, *places;
  void* out;
  int rows;
  cutlass::FastDivmod by_table_rows, by_teams;  // a team is kLanes threads
  Fault* fault = current_fault();
};

// `x` holds zeros in a lane that has no columns.
template <class C>
__device__ inline void normalize_head(float (&x)[C::kVector], bool has_columns, float epsilon,
                                      const float* affine) {
  using Floats = Packed<float, C::kVector>;
  if constexpr (C::kCentred) {
    float sum = 0;
#pragma unroll
    for (float value : x) sum += value;
    const float mean = warp_sum<C::kLanes>(sum) / C::kHeadSize;
#pragma unroll
    for (float& value : x) value = has_columns ? value - mean : 0.0f;
  }
  float squares = 0;
#pragma unroll
  for (float value : x) squares = fmaf(value, value, squares);
  const float factor = rsqrtf(warp_sum<C::kLanes>(squares) * (1.0f / C::kHeadSize) + epsilon);
  const Floats gamma = Floats::load(affine, 0);
  const Floats beta = Floats::load(affine, C::kHeadSize);
#pragma unroll
  for (int i = 0; i < C::kVector; ++i) x[i] = fmaf(x[i] * factor, gamma.get(i), beta.get(i));
}

template <class C>
__global__ __launch_bounds__(kHeadsThreads) void prepare_heads_kernel(
    const __grid_constant__ HeadsOperands p) {
  constexpr int kVector = C::kVector, kLanes = C::kLanes, kHalf = C::kRotarySize / 2;
  static_assert(C::kHeadSize % kVector == 0 && C::kHeadSize <= kVector * kLanes && kLanes <= 32,
                "a head is whole vectors in one warp");
  static_assert((C::kInterleaved ? C::kRotarySize : kHalf) % kVector == 0,
                "a vector's partners are in one vector");
  using In = Packed<typename C::T, kVector>;
  using Floats = Packed<float, kVector>;
  const int member = threadIdx.x % kLanes;
  const bool has_columns = kVector * kLanes == C::kHeadSize || member * kVector < C::kHeadSize;
  const int column = has_columns ? member * kVector : 0;
  int row, team;
  p.by_teams(row, team, blockIdx.x * (kHeadsThreads / kLanes) + threadIdx.x / kLanes);
  await_inputs();
  const int rows = C::kRagged ? *p.live : p.rows;
  if (__all_sync(~0u, row >= rows)) return;
  // Threads with nothing to store still take part in the shuffles.
  const bool stores = row < rows && has_columns;
  row = min(row, rows - 1);

  In raw[kHeadsPerThread];
  int parts[kHeadsPerThread];
#pragma unroll
  for (int n = 0; n < kHeadsPerThread; ++n) {
    const int head = min(team + n * p.by_teams.divisor, p.ends[2] - 1);
    const int part = parts[n] = (head >= p.ends[0]) + (head >= p.ends[1]);
    raw[n] = In::load(p.parts[part], int64_t(row) * p.widths[part] + head * C::kHeadSize + column);
  }
  Floats cos, sin;
  if constexpr (C::kRotarySize > 0) {
    const int64_t position = p.by_table_rows.rem(C::kRagged ? p.places[row] : row);
    cos = Floats::load(p.cos, position * C::kHeadSize + column);
    sin = Floats::load(p.sin, position * C::kHeadSize + column);
  }
  const bool turns = column < C::kRotarySize;
  const int partner = !turns ? member : member + (column < kHalf ? kHalf : -kHalf) / kVector;

#pragma unroll
  for (int n = 0; n < kHeadsPerThread; ++n) {
    const float4 scalars = p.scalars[parts[n]];
    const bool changes = parts[n] < C::kChanged;
    float given[kVector], x[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) x[i] = given[i] = has_columns ? raw[n].get(i, scalars.x) : 0;
    if (__any_sync(~0u, changes)) {
      if constexpr (C::kNormed) {
        const float* affine = p.affine + (changes ? parts[n] : 0) * 2 * C::kHeadSize + column;
        normalize_head<C>(x, has_columns, scalars.w, affine);
      }
      if constexpr (C::kRotarySize > 0) {
        float other[kVector];
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          other[i] = !C::kInterleaved ? __shfl_sync(~0u, x[i], partner, kLanes)
                     : turns          ? x[i ^ 1]
                                      : x[i];
#pragma unroll
        for (int i = 0; i < kVector; ++i) x[i] = fmaf(x[i], cos.get(i), other[i] * sin.get(i));
      }
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) x[i] = (changes ? x[i] : given[i]) * scalars.y;
    using Out = Packed<typename C::Out, kVector>;
    const Out out = sizeof(typename C::Out) == 1 ? Out::from(x, scalars.z) : Out::from(x);
    const int head = team + n * p.by_teams.divisor;
    if (stores && head < p.ends[2])
      out.store(p.out, (int64_t(row) * p.ends[2] + head) * C::kHeadSize + column, p.fault);
  }
}

template <class C>
Status prepare_heads(const Arguments& a, void*, Stream stream) {
  using T = typename C::T;
  const int ends[] = {int(a.heads0), int(a.heads0 + a.heads1), int(a.heads0 + a.heads1 + a.heads2)};
  const int teams = ceil_div(ends[2], kHeadsPerThread);
  // Each part's pointer is moved back, so that a head's number among all heads finds it.
  const HeadsOperands p = {{(T*)a.x0 + a.offset0, (T*)a.x1 + a.offset1 - ends[0] * C::kHeadSize,
                            (T*)a.x2 + a.offset2 - ends[1] * C::kHeadSize},
                           {int(a.width0), int(a.width1), int(a.width2)},
                           {ends[0], ends[1], ends[2]},
                           (float*)a.affine,
                           (float*)a.cos,
                           (float*)a.sin,
                           (float4*)a.scalars,
                           (int*)a.live,
                           (int*)a.places,
                           a.out,
                           int(a.rows),
                           cutlass::FastDivmod(a.table_rows),
                           cutlass::FastDivmod(teams)};
  return Launch<prepare_heads_kernel<C>, kHeadsThreads>::run(
      ceil_div<int64_t>(a.rows * teams * C::kLanes, kHeadsThreads), stream, p);
}

}  // namespace int8cuda
