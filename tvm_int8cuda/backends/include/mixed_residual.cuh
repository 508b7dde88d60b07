// A residual times a block-diagonal matrix, on the fp16 tensor cores: see problems/epilogue.py.
//
// Each lane of a quad holds eight neighbouring columns of a block, of the residual and of the
// result alike. A product may take K in any order, so neither needs a shuffle.
#pragma once
#include "mma.cuh"
#include "packed.cuh"

namespace int8cuda {

constexpr int kMixBlock = 32;
constexpr int kMixRun = kMixBlock / 4;
constexpr int kMixVectors = kMixBlock * sizeof(__half) / sizeof(uint4);  // of a column's weights

// A thread's two rows of one block, as the left operands of two products.
class ResidualFragment {
  using Halves = Packed<__half, kMixRun>;

 public:
  uint32_t operands[2][4];

  template <class T>
  __device__ ResidualFragment(const Packed<T, kMixRun>& upper, const Packed<T, kMixRun>& lower) {
    const Halves rows[] = {widened(upper), widened(lower)};
#pragma unroll
    for (int i = 0; i < 8; ++i) operands[i / 4][i % 4] = rows[i % 2].words[i / 2];
  }

 private:
  __device__ static Halves widened(const Halves& halves) { return halves; }

  // A byte plus 128 becomes the low mantissa bits of 1024.
  __device__ static Halves widened(const Packed<int8_t, kMixRun>& bytes) {
    Halves out;
#pragma unroll
    for (int i = 0; i < Halves::kWords; ++i) {
      const uint32_t shifted =
          __byte_perm(bytes.words[i / 2] ^ 0x80808080u, 0x64646464u, i % 2 ? 0x4342 : 0x4140);
      const __half2 pair = reinterpret_cast<const __half2&>(shifted) - __float2half2_rn(1152);
      out.words[i] = reinterpret_cast<const uint32_t&>(pair);
    }
    return out;
  }
};

// A warp's kBlocks blocks of the matrix, for mma.sync. It reads them through L1.
template <int kBlocks>
class WarpMix {
  static constexpr int kBlockVectors = kMixBlock * kMixVectors;

 public:
  __device__ WarpMix(const uint4* mix, int first_column, int columns)
      : first_(mix + first_column * kMixVectors), last_((columns - first_column) / kMixBlock - 1) {}

  __device__ void prefetch() const {
    constexpr int kLine = 128 / sizeof(uint4);
    const int end = min(kBlocks, last_ + 1) * kBlockVectors;
#pragma unroll
    for (int first = 0; first < kBlocks * kBlockVectors; first += 32 * kLine) {
      const int at = min(first + int(threadIdx.x % 32) * kLine, end - 1);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(first_ + at));
    }
  }

  // To the 16 sums that a thread has of a fragment's block. All lanes must call it.
  __device__ void add(float* sums, const ResidualFragment& residual, int block) const {
    const int lane = threadIdx.x % 32;
    const uint4* own = first_ + min(block, last_) * kBlockVectors + lane % 8;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint4 weights = own[(lane / 8 * kMixRun + 2 * j) * kMixVectors];
      mma<__half, __half>(sums + 4 * j, residual.operands[0], weights.x, weights.y);
      mma<__half, __half>(sums + 4 * j, residual.operands[1], weights.z, weights.w);
    }
  }

 private:
  const uint4* first_;
  const int last_;  // of the blocks that can be read
};

}  // namespace int8cuda
