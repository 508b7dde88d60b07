// Each query and each key times a vector for their distance: see problems/kinds/relative.py.
//
// A block takes 64 × 64 scores. A warp multiplies 16 queries by the vectors of the 80 diagonals
// that they meet there, and then 16 keys. The products are scattered into shared memory.
#pragma once
#include <cutlass/fast_math.h>

#include "../../toolchain/cuda/launch.cuh"
#include "../include/mma.cuh"

namespace int8cuda {

struct RelativeOperands {
  const uint8_t *tokens[2], *tables[2];  // of the queries, and of the keys
  int pitches[2];
  const float* scalars;
  const int *starts, *places;
  float* scores;
  int length, reach;
  cutlass::FastDivmod by_tiles, by_heads;
};

template <class C>
struct RelativeTile {
  using T = typename C::T;
  using Sum = std::conditional_t<sizeof(T) == 1, uint32_t, float>;
  static constexpr int kThreads = 128, kSide = 64, kPitch = kSide + 4, kTiles = 10;
  static constexpr int kHeadBytes = C::kHeadSize * sizeof(T);
  static_assert(kHeadBytes % 16 == 0, "a lane loads 16 bytes at a time");

  struct Shared {
    float scores[kSide][kPitch];
    int rows[2][kSide];  // where each query and key lies, or -1
  };

  const RelativeOperands& p;
  Shared& shared;
  int entry, head, first[2];
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16;

  __device__ void find_rows() {
    const int side = threadIdx.x / kSide, at = threadIdx.x % kSide;
    const int position = (side ? first[1] : first[0]) + at;
    shared.rows[side][at] = !C::kRagged && position < p.length ? entry * p.length + position : -1;
    __syncthreads();
    if constexpr (C::kRagged) {
      for (int row = p.starts[entry] + threadIdx.x; row < p.starts[entry + 1]; row += kThreads) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const unsigned into = p.places[row] - entry * p.length - first[i];
          if (into < kSide) shared.rows[i][into] = row;
        }
      }
      __syncthreads();
    }
  }

  // Both operands are read in the same order, which is all that a sum of products needs.
  __device__ uint4 load(const uint8_t* row, int k_tile, bool exists) const {
    const int byte = 64 * k_tile + lane % 4 * 16;
    return exists && byte < kHeadBytes ? *reinterpret_cast<const uint4*>(row + byte) : uint4{};
  }

  // The queries' term (0) is stored, and the keys' (1) is added to it.
  template <int kTerm>
  __device__ void add_term() {
    const int least = kTerm ? warp_row - (kSide - 1) : -warp_row - 15;  // key less query
    const int first_diagonal = first[1] - first[0] + least + p.reach - 1;
    const uint8_t* table = p.tables[kTerm] + int64_t(head) * (2 * p.reach - 1) * kHeadBytes;
    Sum sums[kTiles][4] = {};
#pragma unroll
    for (int k_tile = 0; k_tile < ceil_div(kHeadBytes, 64); ++k_tile) {
      uint4 a[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t row = shared.rows[kTerm][warp_row + lane / 4 + 8 * half];
        a[half] =
            load(p.tokens[kTerm] + row * p.pitches[kTerm] + head * kHeadBytes, k_tile, row >= 0);
      }
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        const int diagonal = min(max(first_diagonal + 8 * t + lane / 4, 0), 2 * p.reach - 2);
        const uint4 b = load(table + diagonal * kHeadBytes, k_tile, true);
        mma<T, T>(sums[t], {a[0].x, a[1].x, a[0].y, a[1].y}, b.x, b.y);
        mma<T, T>(sums[t], {a[0].z, a[1].z, a[0].w, a[1].w}, b.z, b.w);
      }
    }
    const float scale = p.scalars[kTerm];
    if constexpr (kTerm) __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int own = warp_row + lane / 4 + i / 2 % 2 * 8;
      const int ahead = least + i / 4 * 8 + lane % 4 * 2 + i % 2;
      const unsigned other = kTerm ? own - ahead : own + ahead;
      const Sum sum = sums[i / 4][i % 4];
      const float term = (sizeof(T) == 1 ? float(int(sum)) : float(sum)) * scale;
      if (other >= kSide) continue;
      if constexpr (kTerm) {
        shared.scores[other][own] += term;
      } else {
        shared.scores[own][other] = term;
      }
    }
  }

  __device__ void store() {
    __syncthreads();
    float* to = p.scores + (int64_t(entry) * p.by_heads.divisor + head) * p.length * p.length;
    const int column = threadIdx.x % 16 * 4, key = first[1] + column;
#pragma unroll
    for (int row = threadIdx.x / 16; row < kSide; row += kThreads / 16) {
      if (first[0] + row >= p.length || key >= p.length) break;
      float* run = to + int64_t(first[0] + row) * p.length + key;
      const float* from = &shared.scores[row][column];
      if (p.length % 4 == 0) {
        *reinterpret_cast<float4*>(run) = *reinterpret_cast<const float4*>(from);
      } else {
        for (int i = 0; i < min(4, p.length - key); ++i) run[i] = from[i];
      }
    }
  }
};

template <class C>
__global__ __launch_bounds__(RelativeTile<C>::kThreads, 4) void relative_scores_kernel(
    const __grid_constant__ RelativeOperands p) {
  using K = RelativeTile<C>;
  __shared__ __align__(16) typename K::Shared shared;
  K tile{p, shared};
  int strip, matrix;
  p.by_tiles(strip, tile.first[1], blockIdx.x);
  p.by_tiles(matrix, tile.first[0], strip);
  p.by_heads(tile.entry, tile.head, matrix);
  tile.first[0] *= K::kSide, tile.first[1] *= K::kSide;
  await_inputs();
  tile.find_rows();
  tile.template add_term<0>();
  tile.template add_term<1>();
  tile.store();
}

template <class C>
Status relative_scores(const Arguments& a, void*, Stream stream) {
  using K = RelativeTile<C>;
  using T = typename C::T;
  const int tiles = ceil_div(int(a.length), K::kSide);
  const RelativeOperands p = {{(uint8_t*)((T*)a.q + a.q_offset), (uint8_t*)((T*)a.k + a.k_offset)},
                              {(uint8_t*)a.for_q, (uint8_t*)a.for_k},
                              {int(a.q_width * sizeof(T)), int(a.k_width * sizeof(T))},
                              (float*)a.scalars,
                              (int*)a.starts,
                              (int*)a.places,
                              (float*)a.scores,
                              int(a.length),
                              int(a.reach),
                              cutlass::FastDivmod(tiles),
                              cutlass::FastDivmod(a.heads)};
  return Launch<relative_scores_kernel<C>, K::kThreads>::run(a.batch * a.heads * tiles * tiles,
                                                             stream, p);
}

}  // namespace int8cuda
