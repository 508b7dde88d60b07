// SAM's terms of attention, for the 16 queries of a warp: see problems/grid_terms.py.
//
// A query has one term for each row of the grid and one for each column, and a score gets one of
// each. The warp computes them once, and keeps them in its own part of shared memory.
#pragma once
#include "../../toolchain/cuda/launch.cuh"
#include "../include/mma.cuh"

namespace int8cuda {

template <int kHeight, int kWidth>
struct alignas(16) GridTerms {
  // Neighbouring queries are half of the banks apart.
  static constexpr int kPitch = ceil_div(kHeight + kWidth - 8, 16) * 16 + 8;
  float2 terms[8][kPitch];  // of a thread's upper and lower query: the columns', then the rows'

  // Returns what follows this axis in the table.
  template <int kSide, int kSteps>
  __device__ const uint2* find_along(int first, const int (&places)[2],
                                     const uint32_t (&q)[kSteps][4], const uint2* table) {
    constexpr int kTiles = ceil_div(2 * kSide - 1, 8);
    const int lane = threadIdx.x % 32;
    float* own = &terms[lane / 4][first].x;
#pragma unroll 4
    for (int tile = 0; tile < kTiles; ++tile) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint2 b = __ldg(table + (tile * kSteps + i) * 32 + lane);
        mma<__half, __half>(sums, q[i], b.x, b.y);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const unsigned key = 8 * tile + lane % 4 * 2 + e % 2 + places[e / 2] - (kSide - 1);
        if (key < kSide) own[2 * key + e / 2] = sums[e] * 1.44269504f;
      }
    }
    return table + kTiles * kSteps * 32;
  }

  // For the queries from `row` on, in units of log 2.
  template <int kSteps>
  __device__ void find(const uint32_t (&q)[kSteps][4], const void* table, int row) {
    int rows[2], columns[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned query = min(row + int(threadIdx.x) % 32 / 4 + 8 * half, kHeight * kWidth - 1);
      rows[half] = query / kWidth, columns[half] = query % kWidth;
    }
    __syncwarp();
    find_along<kWidth>(0, columns, q, find_along<kHeight>(kWidth, rows, q, (const uint2*)table));
    __syncwarp();
  }

  // s = s * scale + terms. `first` is the first key, a multiple of kMultiple.
  template <int kMultiple, int kTiles>
  __device__ void add_to(float (&s)[kTiles][4], float scale, unsigned first) const {
    const float2* own = terms[threadIdx.x % 32 / 4];
    const unsigned pair = threadIdx.x % 4 * 2;
    // Keys past the end take the last row's terms, and the mask gives them no weight.
    const auto of_row = [&](unsigned row) { return own[kWidth + min(row, kHeight - 1u)]; };
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      // Where each chunk starts a row, its tiles share their loads.
      constexpr bool kAligned = kMultiple % kWidth == 0 && kWidth % 8 == 0;
      const unsigned key = first + 8 * j + pair;
      const unsigned row = kAligned ? first / kWidth + 8 * j / kWidth : key / kWidth;
      const unsigned column = kAligned ? 8 * j % kWidth + pair : key - row * kWidth;
      float2 rows[2] = {of_row(row), of_row(row)};
      float4 columns;
      if constexpr (kWidth % 2 == 0) {
        columns = *reinterpret_cast<const float4*>(own + column);
      } else {
        const bool wraps = column + 1 == kWidth;
        const float2 left = own[column], right = own[wraps ? 0 : column + 1];
        columns = {left.x, left.y, right.x, right.y}, rows[1] = of_row(row + wraps);
      }
      s[j][0] = fmaf(s[j][0], scale, columns.x) + rows[0].x;
      s[j][1] = fmaf(s[j][1], scale, columns.z) + rows[1].x;
      s[j][2] = fmaf(s[j][2], scale, columns.y) + rows[0].y;
      s[j][3] = fmaf(s[j][3], scale, columns.w) + rows[1].y;
    }
  }
};

// A kernel's shared memory, and after it the terms of each of its warps, if it has a grid.
template <class C, class Shared>
struct WithGridTerms {
  using Terms = GridTerms<C::kGridHeight, C::kGridWidth>;
  static constexpr bool kExist = C::kGridWidth > 0;
  static constexpr int kStart = ceil_div<int>(sizeof(Shared), 16) * 16;

  static constexpr int bytes(int warps) {
    return kExist ? kStart + warps * sizeof(Terms) : sizeof(Shared);
  }

  __device__ static Terms& of_warp(Shared& shared) {
    return reinterpret_cast<Terms*>(reinterpret_cast<uint8_t*>(&shared) + kStart)[threadIdx.x / 32];
  }
};

}  // namespace int8cuda
