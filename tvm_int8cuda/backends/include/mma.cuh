// Warp-level tensor-core products and tile copies: CUTLASS's atoms, with stand-ins for Turing.
#pragma once
#include <cuda_fp16.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <type_traits>

namespace int8cuda {

// Where a byte lies in a tile whose rows are kDepth bytes. The eight rows of an ldmatrix then fall
// in different banks; it is also the swizzle that wgmma reads.
template <int kDepth>
__device__ inline int swizzled(int row, int byte) {
  static_assert(kDepth == 64 || kDepth == 128, "a row is one swizzle");
  return kDepth == 64 ? row * 64 + (byte ^ (row / 2 % 4 * 16))
                      : row * 128 + (byte ^ (row % 8 * 16));
}

// Four 8 × 16-byte matrices; lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTransposed = false>
__device__ inline void load_matrices(uint32_t (&to)[4], const uint8_t* row) {
  using Atom = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Atom::copy(*reinterpret_cast<const cute::uint128_t*>(row), to[0], to[1], to[2], to[3]);
}

template <class A, class B>
__device__ inline void mma_8x8x16(uint32_t& c0, uint32_t& c1, uint32_t a, uint32_t b) {
#define INT8CUDA_MMA(types)                                                                \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(c0), "+r"(c1)                                                                 \
      : "r"(a), "r"(b))
  if constexpr (std::is_signed_v<A> && std::is_signed_v<B>) INT8CUDA_MMA("s8.s8");
  if constexpr (std::is_signed_v<A> && !std::is_signed_v<B>) INT8CUDA_MMA("s8.u8");
  if constexpr (!std::is_signed_v<A> && std::is_signed_v<B>) INT8CUDA_MMA("u8.s8");
  if constexpr (!std::is_signed_v<A> && !std::is_signed_v<B>) INT8CUDA_MMA("u8.u8");
#undef INT8CUDA_MMA
}

// c[16 × 8] += a[16 × 32 bytes] · b[8 × 32 bytes], for bytes.
template <class A, class B>
__device__ inline void mma(uint32_t* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  using Atom =
      std::conditional_t<std::is_signed_v<A>,
                         std::conditional_t<std::is_signed_v<B>, cute::SM80_16x8x32_S32S8S8S32_TN,
                                            cute::SM80_16x8x32_S32S8U8S32_TN>,
                         std::conditional_t<std::is_signed_v<B>, cute::SM80_16x8x32_S32U8S8S32_TN,
                                            cute::SM80_16x8x32_S32U8U8S32_TN>>;
  Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]);
#else
  mma_8x8x16<A, B>(c[0], c[1], a[0], b0), mma_8x8x16<A, B>(c[2], c[3], a[1], b0);
  mma_8x8x16<A, B>(c[0], c[1], a[2], b1), mma_8x8x16<A, B>(c[2], c[3], a[3], b1);
#endif
}

// The same for fp16.
template <class A, class B>
__device__ inline void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  cute::SM80_16x8x16_F32F16F16F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1,
                                          c[0], c[1], c[2], c[3]);
#else
  using Atom = cute::SM75_16x8x8_F32F16F16F32_TN;
  Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], b0, c[0], c[1], c[2], c[3]);
  Atom::fma(c[0], c[1], c[2], c[3], a[2], a[3], b1, c[0], c[1], c[2], c[3]);
#endif
}

template <int kBytes>
using Bytes =
    std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t>>;

template <int kBytes>
__device__ inline void fill_shared(uint8_t* to, uint32_t word) {
  uint4 words = {word, word, word, word};
  *reinterpret_cast<Bytes<kBytes>*>(to) = reinterpret_cast<Bytes<kBytes>&>(words);
}

// Copies 4, 8 or 16 bytes to shared memory, or zeros if not `valid`. Asynchronous from Ampere on.
template <int kBytes>
__device__ inline void copy_to_shared(uint8_t* to, const uint8_t* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  uint32_t address = cute::cast_smem_ptr_to_uint(to), size = valid ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from),
                 "n"(kBytes), "r"(size)
                 : "memory");
  }
#else
  *reinterpret_cast<Bytes<kBytes>*>(to) =
      valid ? *reinterpret_cast<const Bytes<kBytes>*>(from) : Bytes<kBytes>{};
#endif
}

__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the thread's last kPending groups of copies, and for no other thread.
template <int kPending>
__device__ inline void await_own_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Makes all but the last kPending committed groups visible to the whole block.
template <int kPending>
__device__ inline void await_copies() {
  await_own_copies<kPending>();
  __syncthreads();
}

}  // namespace int8cuda
