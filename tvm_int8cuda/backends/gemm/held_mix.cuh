// A tile's blocks of a mixed residual's matrix, in shared memory, for wgmma. With mma.sync, each of
// four times as many products would wait for one of another warpgroup's.
#pragma once
#include <cutlass/arch/barrier.h>

#include "../include/wgmma_fp16.cuh"
#include "fragment_writer.cuh"

namespace int8cuda {

template <int kColumns>
struct HeldMix {
  static constexpr int kRowBytes = kMixBlock * sizeof(__half);
  static constexpr int kInFlight = 2;  // more blocks would take too many registers

  uint8_t rows[kColumns * kRowBytes];

  // The first kThreads threads each arrive at `loaded` once their share is there. A row's words are
  // transposed, which puts K in ResidualFragment's order.
  template <int kThreads>
  __device__ void fetch(const Product& p, int first_column, uint64_t* loaded) {
#pragma unroll 1
    for (int i = threadIdx.x; i < kColumns * kMixVectors; i += kThreads) {
      const int row = i / kMixVectors, vector = i % kMixVectors;
      const int column = first_column + shuffled_column<kMixRun>(row);
      const uint4* from = p.mix + min(column, p.n - 1) * kMixVectors + vector;
#pragma unroll
      for (int word = 0; word < 4; ++word)
        copy_to_shared<4>(rows + swizzled<kRowBytes>(row, 16 * word + 4 * vector),
                          reinterpret_cast<const uint8_t*>(from) + 4 * word, true);
    }
    commit_copies();
    cutlass::arch::cpasync_barrier_arrive_noinc(loaded);
  }

  // As WarpMix::add, by a whole warpgroup. The sums are ready once it has waited for its products.
  __device__ void add(float* sums, ResidualFragment residual, int block) const {
    auto& tiles = *reinterpret_cast<float (*)[4][4]>(sums);
    const uint64_t b = smem_descriptor<kRowBytes>(rows + block * kMixBlock * kRowBytes);
    fence_operands(residual.operands), fence_sums(tiles);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < 2; ++k)
      wgmma_fp16<kMixBlock, cute::SM90::GMMA::Major::K>(tiles, residual.operands[k], b + 2 * k,
                                                        true, std::make_index_sequence<16>());
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<kInFlight>();
  }
};

}  // namespace int8cuda
