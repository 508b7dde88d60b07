// What is added to the scores of a tile of tokens, which attend to their own sequence alone.
#pragma once
#include <cutlass/fast_math.h>

#include "softmax.cuh"
#include "token_tiles.cuh"

namespace int8cuda {

struct MaskOperands {
  const float *mask, *outside, *bias;
  const int* places;  // only of a ragged batch
  bool by_entry;      // otherwise the whole batch has one mask
  int bias_heads, before, after;
  cutlass::FastDivmod by_length;
};

// It lies in shared memory. The arrays are in quad_order.
template <class C>
struct alignas(16) TileKeys {
  static constexpr bool kPositions = C::kBand || C::kScoreBias || C::kRotates;

  float masks[1 + C::kBand][kTileTokens];  // inside the band, and outside it
  uint32_t boundaries[kTileTokens / 32];
  TokenTile tile;
  uint8_t positions[kPositions ? kTileTokens : 4];  // in the padded sequence

  // What one lane fetches.
  struct Four {
    float masks[1 + C::kBand][4];
    uint32_t positions = 0;

    __device__ Four(const MaskOperands& p, const TokenTile& tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = quad_order(threadIdx.x % 32 * 4 + i), row = tile.first_row + key;
        const bool exists = key < tile.rows;
        const int place = C::kRagged && (C::kKeyMask || kPositions) && exists ? p.places[row] : row;
        const int position = p.by_length.rem(place);
        positions |= position << 8 * i;
#pragma unroll
        for (int side = 0; side <= C::kBand; ++side) {
          masks[side][i] = exists ? 0.0f : -INFINITY;
          if (C::kKeyMask && exists)
            masks[side][i] =
                mask_in_log2((side ? p.outside : p.mask)[p.by_entry ? place : position]);
        }
      }
    }
  };

  __device__ void set(const Four& four, const TileWalk<C::kRagged>& walk) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int side = 0; side <= C::kBand; ++side)
      Packed<float, 4>::from(four.masks[side]).store_unwatched(masks[side], 4 * lane);
    if constexpr (kPositions) reinterpret_cast<uint32_t*>(positions)[lane] = four.positions;
#pragma unroll
    for (int word = 0; word < kTileTokens / 32; ++word) {
      const uint32_t bits = walk.boundaries(word);
      if (lane == 0) boundaries[word] = bits;
    }
    if (lane == 0) tile = walk.tile;
  }

  __device__ int position(int token) const {
    return positions[token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2];
  }

  using Scores = float[kTileTokens / 8][4];

  __device__ void add_by_position(Scores& s, float scale, const MaskOperands& p, int head,
                                  int row) const {
    const int length = p.by_length.divisor, queries[2] = {position(row), position(row + 8)};
    const float* matrix = p.bias + (p.bias_heads > 1 ? head * length * length : 0);
    const float* biases[2] = {matrix + queries[0] * length, matrix + queries[1] * length};
#pragma unroll
    for (int j = 0; j < kTileTokens / 8; j += 2) {
      const int at = 8 * j + threadIdx.x % 4 * 4;
      const auto inside = Packed<float, 4>::load(masks[0], at);
      const auto outside = Packed<float, 4>::load(masks[C::kBand], at);
      const uint32_t keys = Packed<uint8_t, 4>::load(positions, at).words[0];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int nth = i / 4 * 2 + i % 2, half = i / 2 % 2;
        const unsigned key = __byte_perm(keys, 0, 0x4440 + nth);
        const bool is_near = key - (queries[half] - p.before) <= unsigned(p.before + p.after);
        float added = !C::kBand || is_near ? inside.get(nth) : outside.get(nth);
        if constexpr (C::kScoreBias) added += mask_in_log2(biases[half][key]);
        s[j + i / 4][i % 4] = fmaf(s[j + i / 4][i % 4], scale, added);
      }
    }
  }

  __device__ void hide_other_sequences(Scores& s, int row) const {
    // A bit for each of this thread's keys before `key`.
    auto before = [](int key) {
      const int own = min(max(key % 8 - int(threadIdx.x % 4 * 2), 0), 2);
      return __funnelshift_lc(~0u, 0, key / 8 * 2 + own);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int2 own = sequence_around(boundaries, row + 8 * half);
      const uint32_t seen = before(own.y) & ~before(own.x);
#pragma unroll
      for (int i = 0; i < kTileTokens / 4; ++i)
        if (!(seen >> i & 1)) s[i / 2][2 * half + i % 2] = -INFINITY;
    }
  }

  // From sums to scores, for the thread's rows `row` and `row + 8`.
  __device__ void finish_scores(Scores& s, float scale, const MaskOperands& p, int head,
                                int row) const {
    if constexpr (C::kBand || C::kScoreBias) {
      add_by_position(s, scale, p, head, row);
    } else {
      scale_and_mask(s, scale, masks[0]);
    }
    if (tile.sequences > 1) hide_other_sequences(s, row);
  }
};

}  // namespace int8cuda
