// The minimum and maximum of a tensor, gathered by the kernel that produces it.
//
// Each block writes its own slot, so there are no atomics and nothing to reset between calls.
// A quantization range always holds zero, which makes (0, 0) the value of an unused slot.
#pragma once
#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

constexpr int kRangeSlots = 512;  // RANGE_SLOTS in problems/base.py

struct Range {
  float low = 0, high = 0;

  __device__ void add(float x) { low = fminf(low, x), high = fmaxf(high, x); }

  template <int N>
  __device__ void add(const float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) add(values[i]);
  }

  __device__ void merge_warp() {
    // With the signs fixed, the bit patterns order like the magnitudes.
    unsigned below = __float_as_uint(fabsf(low)), above = __float_as_uint(fabsf(high));
#if __CUDA_ARCH__ >= 800
    below = __reduce_max_sync(~0u, below), above = __reduce_max_sync(~0u, above);
#else
    for (int delta = 16; delta; delta /= 2) {
      below = max(below, __shfl_xor_sync(~0u, below, delta));
      above = max(above, __shfl_xor_sync(~0u, above, delta));
    }
#endif
    low = -__uint_as_float(below), high = __uint_as_float(above);
  }

  // Among the block's first kThreads threads. `scratch` is shared memory, one entry a warp.
  template <int kThreads>
  __device__ void merge_block(float2* scratch, int barrier) {
    merge_warp();
    int lane = threadIdx.x % 32;
    if (lane == 0) scratch[threadIdx.x / 32] = {low, high};
    sync_group(barrier, kThreads);
    if (lane < kThreads / 32) low = scratch[lane].x, high = scratch[lane].y;
    merge_warp();
  }

  template <int kThreads>
  __device__ void publish(float2* slots, int block, int blocks, float2* scratch, int barrier = 0) {
    merge_block<kThreads>(scratch, barrier);
    for (int slot = block + threadIdx.x * blocks; slot < kRangeSlots; slot += kThreads * blocks)
      slots[slot] = slot == block ? float2{low, high} : float2{0, 0};
  }
};

// The most blocks that a kernel may launch.
constexpr int64_t block_limit(bool with_range) { return with_range ? kRangeSlots : 1 << 30; }

}  // namespace int8cuda
