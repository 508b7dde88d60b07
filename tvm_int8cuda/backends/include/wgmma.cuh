// Hopper's warpgroup products: CUTLASS's atoms, and descriptors of their operands.
#pragma once
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/util.hpp>

namespace int8cuda {

// A tile in shared memory whose rows are kDepth bytes, 64 or 128, with the swizzle of that size.
// Adding n moves the descriptor on by 16n bytes.
template <int kDepth>
__device__ inline uint64_t smem_descriptor(const uint8_t* tile) {
  constexpr uint64_t kSwizzled = (kDepth == 64 ? 2ull : 1ull) << 62;
  constexpr uint64_t kEightRowsApart = uint64_t(8 * kDepth / 16) << 32;
  return kSwizzled | kEightRowsApart | 1 << 16 | (cute::cast_smem_ptr_to_uint(tile) & 0x3FFFF) >> 4;
}

// As await_inputs(), but the next kernel starts only then. Otherwise a small model's kernels start
// several ahead, and their waiting blocks crowd those of the next one onto a few SMs.
__device__ inline void await_inputs_first() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

// Keeps the compiler from moving register accesses across the asynchronous products.
template <class T, int M, int N>
__device__ inline void fence_operands(T (&registers)[M][N]) {
#pragma unroll
  for (int i = 0; i < M; ++i)
#pragma unroll
    for (int j = 0; j < N; ++j) cute::warpgroup_fence_operand(registers[i][j]);
}

}  // namespace int8cuda
