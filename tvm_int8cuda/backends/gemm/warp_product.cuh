// A warp's share of a tile of gemm_mma.cuh. It multiplies a slice, 32 bytes of K, at a time.
#pragma once
#include "../include/mma.cuh"

namespace int8cuda {

constexpr int kSliceBytes = 32;

// Int8 and fp16, on the tensor cores. A slice is held in registers, so that it can be read
// while the one before it is multiplied.
template <class A, class B, int kRows, int kColumns, int kDepth>
struct Slice {
  uint32_t a[kRows / 16][4], b[kColumns / 16][4];

  // The tiles start at this warp's first row and column.
  __device__ void read(const uint8_t* a_tile, const uint8_t* b_tile, int byte) {
    const int lane = threadIdx.x % 32;
    a_tile += swizzled<kDepth>(lane % 16, byte + lane / 16 * 16);
    b_tile += swizzled<kDepth>(lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16);
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) load_matrices(a[i], a_tile + 16 * i * kDepth);
#pragma unroll
    for (int j = 0; j < kColumns / 16; ++j) load_matrices(b[j], b_tile + 16 * j * kDepth);
  }

  template <class Sum>
  __device__ void multiply(Sum (&sums)[kRows / 16][kColumns / 2]) const {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j)
#pragma unroll
      for (int turn = 0; turn < kRows / 16; ++turn) {
        const int i = j % 2 ? kRows / 16 - 1 - turn : turn;  // serpentine order reuses an operand
        mma<A, B>(&sums[i][4 * j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
  }
};

// fp32, which no tensor core multiplies exactly. Each lane computes the sums that mma.sync would
// give it, straight from shared memory.
template <int kRows, int kColumns, int kDepth>
struct Slice<float, float, kRows, kColumns, kDepth> {
  const uint8_t *a_tile, *b_tile;
  int byte;

  __device__ void read(const uint8_t* a, const uint8_t* b, int at) {
    a_tile = a, b_tile = b, byte = at;
  }

  __device__ static float4 load_float4(const uint8_t* tile, int row, int at) {
    return *reinterpret_cast<const float4*>(tile + swizzled<kDepth>(row, at));
  }

  __device__ void multiply(float (&sums)[kRows / 16][kColumns / 2]) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int at = byte; at < byte + kSliceBytes; at += 16) {
      float4 a[kRows / 8];
#pragma unroll
      for (int r = 0; r < kRows / 8; ++r) a[r] = load_float4(a_tile + 8 * r * kDepth, lane / 4, at);
#pragma unroll
      for (int c = 0; c < kColumns / 4; ++c) {
        const float4 b = load_float4(b_tile + c / 2 * 8 * kDepth, lane % 4 * 2 + c % 2, at);
#pragma unroll
        for (int r = 0; r < kRows / 8; ++r) {
          float& sum = sums[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2];
          sum = fmaf(a[r].w, b.w, fmaf(a[r].z, b.z, fmaf(a[r].y, b.y, fmaf(a[r].x, b.x, sum))));
        }
      }
    }
  }
};

}  // namespace int8cuda
