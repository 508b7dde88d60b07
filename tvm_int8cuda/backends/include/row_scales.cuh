// Int8 with a scale for each row, or for each group of its columns: see problems/rows.py.
#pragma once
#include "packed.cuh"

namespace int8cuda {

constexpr int kGroup = 128;

struct ScaleRule {
  float floor, gain;

  __device__ ScaleRule() {}
  __device__ explicit ScaleRule(const float* rule) : floor(rule[0]), gain(rule[1]) {}

  // From the largest magnitude in each of kLanes neighbouring lanes.
  template <int kLanes>
  __device__ float scale(float largest) const {
#pragma unroll
    for (int delta = kLanes / 2; delta; delta /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, delta));
    return fmaxf(largest, floor) * gain;
  }
};

template <int N>
__device__ inline float largest_magnitude(const float (&v)[N], float so_far) {
#pragma unroll
  for (float value : v) so_far = fmaxf(so_far, fabsf(value));
  return so_far;
}

template <int N>
__device__ inline Packed<int8_t, N> quantized(float (&v)[N], float reciprocal) {
#pragma unroll
  for (float& value : v) value *= reciprocal;
  return Packed<int8_t, N>::from(v);
}

// Adds up the scaled products of the groups along K, for one thread of a warp that has kTiles
// fragments of 16 × kWidth, kRowStride rows apart. The lanes of a quad fetch a row's scales for
// four groups between them, four groups ahead.
template <int kTiles, int kRowStride, int kWidth>
struct GroupSums {
  const float* scales[2 * kTiles];
  float held[2 * kTiles], next[2 * kTiles], totals[kTiles][kWidth / 2] = {};
  int done = 0, last;

  __device__ GroupSums(const float* all, int rows, int groups, int warp_row, int first_group)
      : last(groups - 1 - first_group) {
#pragma unroll
    for (int r = 0; r < 2 * kTiles; ++r) {
      const int row = warp_row + threadIdx.x % 32 / 4 + r / 2 * kRowStride + r % 2 * 8;
      scales[r] = all + int64_t(min(row, rows - 1)) * groups + first_group;
      next[r] = scales[r][min(int(threadIdx.x % 4), last)];
    }
  }

  __device__ void add(const uint32_t (&sums)[kTiles][kWidth / 2]) {
    if (done % 4 == 0) {
#pragma unroll
      for (int r = 0; r < 2 * kTiles; ++r) {
        held[r] = next[r];
        next[r] = scales[r][min(done + 4 + int(threadIdx.x % 4), last)];
      }
    }
    float now[2 * kTiles];
#pragma unroll
    for (int r = 0; r < 2 * kTiles; ++r) now[r] = __shfl_sync(~0u, held[r], done % 4, 4);
    ++done;
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i)
        totals[t][i] = fmaf(float(int(sums[t][i])), now[2 * t + i / 2 % 2], totals[t][i]);
  }

  // As the bits of floats.
  __device__ void copy_totals(uint32_t (&sums)[kTiles][kWidth / 2]) const {
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums[t][i] = __float_as_uint(totals[t][i]);
  }
};

}  // namespace int8cuda
