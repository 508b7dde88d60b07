// A residual times a block-diagonal matrix, on the fp16 tensor cores: see problems/epilogue.py.
//
// Each lane of a quad holds eight neighbouring columns of a block, of the residual and of the
// result alike. A product may take K in any order, so neither needs a shuffle.
#pragma once
#include "mma.cuh"
#include "packed.cuh"

namespace int8cuda {

constexpr int kMixBlock = 32;

class MixBlock {
 public:
  static constexpr int kRun = kMixBlock / 4;
  static constexpr int kVectorsPerColumn = kMixBlock * sizeof(__half) / sizeof(uint4);

  // `mix` starts at the block's first column.
  __device__ explicit MixBlock(const uint4* mix) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      weights_[j] = mix[(lane / 8 * kRun + 2 * j) * kVectorsPerColumn + lane % 8];
  }

  // For the two rows that a thread has in a fragment. All lanes must call it.
  template <class T>
  __device__ void add(float (&upper)[kRun], float (&lower)[kRun], const Packed<T, kRun>& of_upper,
                      const Packed<T, kRun>& of_lower) const {
    const auto u = widened(of_upper), l = widened(of_lower);
    const uint32_t first[] = {u.words[0], l.words[0], u.words[1], l.words[1]};
    const uint32_t second[] = {u.words[2], l.words[2], u.words[3], l.words[3]};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float c[] = {upper[2 * j], upper[2 * j + 1], lower[2 * j], lower[2 * j + 1]};
      mma<__half, __half>(c, first, weights_[j].x, weights_[j].y);
      mma<__half, __half>(c, second, weights_[j].z, weights_[j].w);
      upper[2 * j] = c[0], upper[2 * j + 1] = c[1], lower[2 * j] = c[2], lower[2 * j + 1] = c[3];
    }
  }

 private:
  using Halves = Packed<__half, kRun>;

  __device__ static Halves widened(const Halves& halves) { return halves; }

  // A byte plus 128 becomes the low mantissa bits of 1024.
  __device__ static Halves widened(const Packed<int8_t, kRun>& bytes) {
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

  uint4 weights_[4];
};

}  // namespace int8cuda
