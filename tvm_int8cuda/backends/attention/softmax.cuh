// The softmax of the 16 rows that a warp holds in its accumulators.
#pragma once
#include <cfloat>

#include "../include/packed.cuh"

namespace int8cuda {

__device__ inline float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Scores are kept in units of log 2. Huge masks are only shifted, so that -FLT_MAX stays finite and
// a fully masked row comes out uniform, as in ONNX.
__device__ inline float mask_in_log2(float mask) {
  return fmaf(fmaxf(mask, -1e30f), 0.44269504f, mask);
}

// Whether a row's exponentials with this sum have lost nothing to the range of fp32.
__device__ inline bool is_safe_total(float total) { return total > 0x1p-80f && total < 0x1p100f; }

__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// The key at each position of a mask in which a thread's four of each 16 keys are neighbours.
__device__ inline int quad_order(int at) {
  return at / 16 * 16 + at / 2 % 2 * 8 + at / 4 % 4 * 2 + at % 2;
}

// With the masks in quad_order.
template <int kTiles>
__device__ inline void scale_and_mask(float (&s)[kTiles][4], float scale, const float* all_masks) {
#pragma unroll
  for (int j = 0; j < kTiles; j += 2) {
    const auto masks = Packed<float, 4>::load(all_masks, 8 * j + threadIdx.x % 4 * 4);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& score = s[j + i / 4][i % 4];
      score = fmaf(score, scale, masks.get(i / 4 * 2 + i % 2));
    }
  }
}

// One chunk of the online softmax. Leaves exp(score - new maximum) in `s`, and in `rescale` the
// factor for what was summed under the old maximum.
template <bool kFirst, int kTiles>
__device__ inline void online_softmax(float (&s)[kTiles][4], float (&maximum)[2], float (&total)[2],
                                      float (&rescale)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float even = maximum[half], odd = even;
#pragma unroll
    for (auto& tile : s) even = fmaxf(even, tile[2 * half]), odd = fmaxf(odd, tile[2 * half + 1]);
    const float top = quad_max(fmaxf(even, odd));
    rescale[half] = kFirst ? 0.0f : exp2_approx(maximum[half] - top);
    even = kFirst ? 0.0f : total[half] * rescale[half], odd = 0;
#pragma unroll
    for (auto& tile : s) {
      even += tile[2 * half] = exp2_approx(tile[2 * half] - top);
      odd += tile[2 * half + 1] = exp2_approx(tile[2 * half + 1] - top);
    }
    maximum[half] = top, total[half] = even + odd;
  }
}

}  // namespace int8cuda
