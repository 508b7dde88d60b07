// Cuts a batch into tiles of whole sequences, so that short ones share a tile.
#pragma once
#include <cstdint>

namespace int8cuda {

constexpr int kTileTokens = 128;
constexpr int kTileSequences = 32;  // one for each lane

struct TokenTile {
  int first_row, rows, sequences;  // past the last tile, there are no sequences
};

struct Sequences {
  const int* starts;  // only of a ragged batch
  int batch, length;
  int per_tile;  // at their full length

  __host__ __device__ int tiles() const { return (batch + per_tile - 1) / per_tile; }

  __device__ TokenTile full_tile(int index) const {
    const int count = max(min(batch - index * per_tile, per_tile), 0);
    return {index * per_tile * length, count * length, count};
  }
};

// A whole warp walks through the tiles. In a ragged batch, each takes as many sequences as fit.
template <bool kRagged>
struct TileWalk {
  const Sequences& all;
  TokenTile tile = {};
  int index = -1, entry = 0;
  int end;  // of this lane's sequence, counted from the tile's first row

  __device__ bool advance_to(int wanted) {
    const int lane = threadIdx.x % 32;
    if constexpr (kRagged) {
#pragma unroll 1
      while (index < wanted) {
        entry += tile.sequences, tile.first_row += tile.rows;
        const bool exists = entry + lane < all.batch;
        const int* own = all.starts + entry + lane;
        end = exists ? own[1] - tile.first_row : kTileTokens + 1;
        // Long sequences each have a tile to themselves, so one step passes a run of them.
        const bool is_alone = entry + lane + 1 < all.batch && own[2] - own[0] > kTileTokens;
        const int passed = min(__clz(__brev(~__ballot_sync(~0u, is_alone))), wanted - index - 1);
        const bool is_taken = passed ? lane < passed : end <= kTileTokens;
        tile.sequences = __popc(__ballot_sync(~0u, is_taken));
        tile.rows = __reduce_max_sync(~0u, is_taken ? end : 0);
        index = tile.sequences ? index + max(passed, 1) : wanted;
      }
    } else {
      tile = all.full_tile(wanted), end = (lane + 1) * all.length;
    }
    return tile.sequences > 0;
  }

  // A bit for each of 32 tokens, set where a sequence ends and the next one begins.
  __device__ uint32_t boundaries(int word) const {
    return __reduce_or_sync(~0u, end / 32 == word ? 1u << end % 32 : 0u);
  }
};

// The tokens of the sequence that `token` belongs to, from x up to y.
__device__ inline int2 sequence_around(const uint32_t (&boundaries)[kTileTokens / 32], int token) {
  int2 span = {0, kTileTokens};
#pragma unroll
  for (int word = 0; word < kTileTokens / 32; ++word) {
    const uint32_t up_to_token = __funnelshift_lc(~0u, 0, max(token + 1 - 32 * word, 0));
    const uint32_t before = boundaries[word] & up_to_token, after = boundaries[word] & ~up_to_token;
    if (before) span.x = 32 * word + 31 - __clz(before);
    if (after) span.y = min(span.y, 32 * word + __ffs(after) - 1);
  }
  return span;
}

}  // namespace int8cuda
