// Products on wgmma, in fp16, with the left operand in registers.
#pragma once
#include <utility>

#include "wgmma.cuh"

namespace int8cuda {

// sums[64 × kColumns] (+)= a[64 × 16] · b, with the summed axis along b's rows or across them.
template <int kColumns, cute::SM90::GMMA::Major kMajor, size_t... I>
__device__ inline void wgmma_fp16(float (*sums)[4], const uint32_t (&a)[4], uint64_t b,
                                  bool accumulate, std::index_sequence<I...>) {
  using namespace cute::SM90::GMMA;
  static_assert(kColumns % 32 == 0 && kColumns <= 128, "there is an atom of that width");
  using Atom = std::conditional_t<
      kColumns <= 64,
      std::conditional_t<kColumns == 32, MMA_64x32x16_F32F16F16_RS<Major::K, kMajor>,
                         MMA_64x64x16_F32F16F16_RS<Major::K, kMajor>>,
      std::conditional_t<kColumns == 96, MMA_64x96x16_F32F16F16_RS<Major::K, kMajor>,
                         MMA_64x128x16_F32F16F16_RS<Major::K, kMajor>>>;
  Atom::fma(a[0], a[1], a[2], a[3], b, sums[I / 4][I % 4]..., ScaleOut(accumulate));
}

template <int kTiles>
__device__ inline void fence_sums(float (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) cute::warpgroup_fence_operand(sums[i / 4][i % 4]);
}

}  // namespace int8cuda
