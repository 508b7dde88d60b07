// Stages of shared memory that a producer fills and consumers release, each with its mbarriers.
#pragma once
#include <cutlass/arch/barrier.h>

namespace int8cuda {

template <int kStages>
struct RingPosition {
  int stage, phase;
  __device__ explicit RingPosition(int count)
      : stage(count % kStages), phase(count / kStages % 2) {}
  __device__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

__device__ inline void arrive_for_warp(uint64_t& barrier) {
  if (threadIdx.x % 32 == 0) cutlass::arch::ClusterBarrier::arrive(&barrier);
}

}  // namespace int8cuda
