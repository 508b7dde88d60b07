// softmax(Q·Kᵀ + mask)·V on Hopper's wgmma, for bytes and a head size of 64.
//
// A block is one warpgroup. It takes a run of tiles of 64 queries, and holds a tile's scores for
// all keys, so its warps exchange nothing. It fetches the next head's K and V while it works on
// this one's.
#pragma once
#include <utility>

#include "../include/wgmma.cuh"
#include "attention_rows.cuh"

namespace int8cuda {

// Block b takes `each` tiles, and one more if b < `longer`. They are neighbours, or else whole
// heads that are a grid apart.
struct TileRuns {
  int each, longer;
  bool apart;
  cutlass::FastDivmod per_head;
  __device__ int first(int block) const { return block * each + min(block, longer); }
};

template <class C>
struct WgmmaAttention : AttentionRows<C> {
  using Rows = AttentionRows<C>;
  using Rows::head, Rows::lane, Rows::p, Rows::quantization;
  using typename Rows::Queries, typename Rows::T;
  using Bytes16 = Packed<T, 16>;
  static constexpr int kThreads = 128, kRows = 64, kKeys = C::kKeys;
  static constexpr int kPanels = kKeys / 64, kPanelBytes = 64 * 64;
  static constexpr int kPasses = ceil_div(kKeys, kThreads);
  // Each lane finds its own maximum for each chunk of the keys, so that a chunk's exponentials
  // overlap with the next one's arithmetic. Normalizing makes up for the difference.
  static constexpr int kChunkKeys = 128;
  // A ragged batch has code for each multiple of this many keys, with no branch inside.
  static constexpr int kKeyMultiple = C::kRagged ? ceil_div(kKeys, 128) * 32 : kKeys;
  static_assert(sizeof(T) == 1 && C::kHeadSize == 64, "a head is one row of a 64-byte panel");
  static_assert(kKeys % 64 == 0 && kKeys <= 384, "the scores are whole panels, in registers");

  struct Shared {
    uint8_t k[2][kPanels * kPanelBytes];  // a row is a key
    uint8_t v[kPanels * kPanelBytes];     // a row is a column of V, for a panel's 64 keys
    uint8_t fetched_v[4][kKeys][16];      // each thread's own four keys
    typename Rows::template KeyMetadata<kKeys> fetched_metadata, metadata;
    int key_terms[C::kZeroPoints ? kKeys : 2];
    float2 ranges[kThreads / 32];
  };

  Shared& shared;
  const int warp_row = threadIdx.x / 32 * 16;

  __device__ int used_keys(Head of) const {
    return C::kRagged ? min(ceil_div(of.length, kKeyMultiple) * kKeyMultiple, kKeys) : kKeys;
  }

  // A quad takes one key. Keys past the end repeat the last one: the mask gives them no weight.
  __device__ void fetch(Head of, int stage) {
    const int quad = threadIdx.x / 4, byte = lane % 4 * 16;
    const uint8_t* k = Rows::first_key(of, p.k, p.k_pitch) + byte;
    const uint8_t* v = Rows::first_key(of, p.v, p.v_pitch) + byte;
    const int used = used_keys(of);
    auto offset = [&](int key, unsigned pitch) {
      return uint64_t(unsigned(min(key, Rows::keys(of) - 1))) * pitch;
    };
#pragma unroll 4
    for (int key = quad; key < kKeys; key += kThreads / 4) {
      if (key < used)
        copy_to_shared<16>(shared.k[stage] + swizzled<64>(key, byte), k + offset(key, p.k_pitch),
                           true);
    }
#pragma unroll 1
    for (int at = threadIdx.x; at < used; at += kThreads) {
      const int first = at / 16 * 16 + quad % 4 * 2;  // in pack_weights' order
#pragma unroll
      for (int i = 0; i < 4; ++i)
        copy_to_shared<16>(shared.fetched_v[i][at],
                           v + offset(first + i / 2 * 8 + i % 2, p.v_pitch), true);
      Rows::fetch_metadata(shared.fetched_metadata, at, of, at);
    }
    commit_copies();
  }

  // wgmma reads bytes along the summed axis only, so V is transposed: 16 columns of four keys
  // become word `nth` of 16 rows. These are the rows that leave each lane with 16 neighbouring
  // outputs.
  __device__ void put_values(int nth, const Bytes16 (&keys)[4]) {
    uint8_t* panel = shared.v + nth / 16 * kPanelBytes;
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const int from = pair / 2, pick = pair % 2 ? 0x7362 : 0x5140;
      const uint32_t low = __byte_perm(keys[0].words[from], keys[1].words[from], pick);
      const uint32_t high = __byte_perm(keys[2].words[from], keys[3].words[from], pick);
      auto* to =
          reinterpret_cast<uint32_t*>(panel + swizzled<64>(8 * pair + lane % 4 * 2, nth % 16 * 4));
      to[0] = __byte_perm(low, high, 0x5410), to[16] = __byte_perm(low, high, 0x7632);
    }
  }

  __device__ void find_key_terms(int stage) {
    using Word = std::conditional_t<std::is_signed_v<T>, int, unsigned>;
#pragma unroll 4
    for (int at = threadIdx.x; at < 4 * kKeys; at += kThreads) {
      Word term = 0;
#pragma unroll
      for (Word word : Bytes16::load(shared.k[stage], 16 * at).words)
        term = __dp4a(word, Word(quantization.q_zeros), term);
      term += __shfl_xor_sync(~0u, term, 1), term += __shfl_xor_sync(~0u, term, 2);
      if (lane % 4 == 0) shared.key_terms[at / 4] = term;
    }
  }

  // Waits for what was fetched, and replaces the previous head's V and metadata with it.
  __device__ void unpack(int stage) {
    await_copies<0>();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int at = pass * kThreads + threadIdx.x;
      if ((C::kRagged || kKeys % kThreads) && at >= used_keys(head)) break;
      Bytes16 keys[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) keys[i] = Bytes16::load(shared.fetched_v[i][at], 0);
      put_values(at / 4, keys);
      Rows::convert_metadata(shared.metadata, shared.fetched_metadata, at, at < Rows::keys(head));
    }
    if constexpr (C::kZeroPoints) find_key_terms(stage);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }

  template <class Atom, size_t... I>
  __device__ static void multiply(uint32_t (&sums)[32], const uint32_t (&a)[4], uint64_t b,
                                  bool accumulate, std::index_sequence<I...>) {
    Atom::fma(a[0], a[1], a[2], a[3], b, sums[I]..., cute::SM90::GMMA::ScaleOut(accumulate));
  }

  // Each of `a` is a k-tile of 32 bytes. Q·Kᵀ has two of those, and sums for each panel. P·V has
  // one set of sums, and its k-tiles run through all panels.
  template <class Atom, int kSums, int kKTiles>
  __device__ static void product(uint32_t (&sums)[kSums][32], uint32_t (&a)[kKTiles][4],
                                 const uint8_t* panels) {
    const uint64_t b = smem_descriptor<64>(panels);
    fence_operands(a);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kSums; ++i)
#pragma unroll
      for (int k_tile = 0; k_tile < kKTiles; ++k_tile)
        multiply<Atom>(sums[i], a[k_tile],
                       b + ((i + k_tile / 2) * kPanelBytes + k_tile % 2 * 32) / 16, k_tile > 0,
                       std::make_index_sequence<32>());
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_operands(a), fence_operands(sums);
  }

  // Hands each tile of scores to `use`.
  template <int kTiles, class Use>
  __device__ void score(float (&s)[kTiles][4], Queries& q, int stage, Use use) {
    uint32_t row_terms[4], sums[ceil_div(kTiles, 8)][32];
    Rows::find_row_terms(row_terms, q);
    product<typename C::ScoreAtom>(sums, q, shared.k[stage]);
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      const int key = 8 * j + lane % 4 * 2;
      const auto key_terms =
          C::kZeroPoints ? Packed<int, 2>::load(shared.key_terms, key) : Packed<int, 2>{};
      uint32_t centred[4];
#pragma unroll
      for (int e = 0; e < 4; ++e)
        centred[e] = sums[j / 8][j % 8 * 4 + e] + row_terms[e & 2] - key_terms.words[e % 2];
      Rows::finish_scores(s[j], centred, shared.metadata, key, key);
      use(s[j]);
    }
  }

  // Scores are mostly small enough for fp32 to hold their exponentials, with no maximum subtracted.
  // Returns whether that was so for the whole tile.
  template <int kTiles, int kChunks>
  __device__ bool unshifted_softmax(float (&s)[kTiles][4], float (&factors)[kChunks][2], Queries& q,
                                    int stage) {
    float totals[4] = {};
    score(s, q, stage, [&](float (&tile)[4]) {
#pragma unroll
      for (int e = 0; e < 4; ++e) totals[e] += tile[e] = exp2_approx(tile[e]);
    });
    bool fits = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = quad_sum(totals[2 * half] + totals[2 * half + 1]);
      fits &= is_safe_total(total);
#pragma unroll
      for (auto& chunk : factors) chunk[half] = __fdividef(Rows::probability_gain, total);
    }
    return __syncthreads_and(fits);
  }

  template <int kTiles, int kChunks>
  __device__ void multiply_values(uint32_t (&out)[1][32], uint32_t (&zero_terms)[4],
                                  const float (&s)[kTiles][4], const float (&factors)[kChunks][2]) {
    uint32_t weights[kTiles / 4][4];
#pragma unroll
    for (int i = 0; i < kTiles / 4; ++i)
      Rows::pack_weights(weights[i], s, 4 * i, factors[32 * i / kChunkKeys]);
    product<typename C::ValueAtom>(out, weights, shared.v);
    if constexpr (C::kZeroPoints) {
#pragma unroll
      for (auto& k_tile : weights)
        mma<typename C::P, T>(zero_terms, k_tile, quantization.v_zeros, quantization.v_zeros);
    }
  }

  // Leaves numbers in `s` that their chunk's factor turns into probabilities.
  template <int kTiles, int kChunks>
  __device__ void softmax(float (&s)[kTiles][4], float (&factors)[kChunks][2]) const {
    float totals[kChunks][2];
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int first = i / 2 * kChunkKeys / 8, e = i % 2 * 2;
      const int end = first + kChunkKeys / 8 < kTiles ? first + kChunkKeys / 8 : kTiles;
      float even = -FLT_MAX, odd = -FLT_MAX;
#pragma unroll
      for (int j = first; j < end; ++j) even = fmaxf(even, s[j][e]), odd = fmaxf(odd, s[j][e + 1]);
      const float top = factors[i / 2][i % 2] = fmaxf(even, odd);
      even = odd = 0;
#pragma unroll
      for (int j = first; j < end; ++j) {
        even += s[j][e] = exp2_approx(s[j][e] - top);
        odd += s[j][e + 1] = exp2_approx(s[j][e + 1] - top);
      }
      totals[i / 2][i % 2] = even + odd;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = -FLT_MAX, total = 0;
#pragma unroll
      for (auto& chunk : factors) top = fmaxf(top, chunk[half]);
      top = quad_max(top);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        factors[i][half] = exp2_approx(factors[i][half] - top);
        total = fmaf(factors[i][half], totals[i][half], total);
      }
      const float normalizer = Rows::normalizer(1.0f, quad_sum(total));
#pragma unroll
      for (auto& chunk : factors) chunk[half] *= normalizer;
    }
  }

  __device__ void store(const uint32_t (&out)[32], const uint32_t (&zero_terms)[4], int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = row + lane / 4 + 8 * half;
      uint32_t run[16];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        run[i] = out[i / 2 * 4 + 2 * half + i % 2] - zero_terms[2 * half];
      const auto finished = Rows::finished_outputs(run);
      if (query < Rows::queries(head))
        Rows::output.store(finished, p.out, Rows::out_index(query) + lane % 4 * 16);
    }
  }

  // The tiles of one head from `tile` up to `end`. Leaves the first queries of `next` in `q`.
  template <int kUsed = kKeyMultiple>
  __device__ void run_tiles(Queries& q, int tile, int end, int stage, Head next) {
    if constexpr (kUsed < kKeys) {
      constexpr int kMore = kUsed + kKeyMultiple < kKeys ? kUsed + kKeyMultiple : kKeys;
      if (head.length > kUsed) return run_tiles<kMore>(q, tile, end, stage, next);
    }
#pragma unroll 1
    for (; tile < end; ++tile) {
      const int row = tile * kRows + warp_row;
      float s[kUsed / 8][4], factors[ceil_div(kUsed, kChunkKeys)][2];
      Rows::begin_rows(row);
      uint32_t zero_terms[4] = {}, out[1][32];
      auto finish = [&] {
        const bool moves_on = tile + 1 == end;
        Rows::load_queries(q, moves_on ? next : head, moves_on ? warp_row : row + kRows);
        multiply_values(out, zero_terms, s, factors);
      };
      // Each branch has its own P·V: merging them before it would spill the scores.
      if (__builtin_expect(unshifted_softmax(s, factors, q, stage), true)) {
        finish();
      } else {
        Rows::load_queries(q, head, row);
        score(s, q, stage, [](auto&) {});
        softmax(s, factors);
        finish();
      }
      store(out[0], zero_terms, row);
    }
  }

  __device__ void run(const TileRuns& runs) {
    int left = runs.first(blockIdx.x + 1) - runs.first(blockIdx.x), index, tile;
    runs.per_head(index, tile, runs.first(blockIdx.x));
    int stride = 1;
    // The last rows come first: the kernel before has left those in L2.
    if (runs.apart) {
      index = p.batch * p.heads - 1 - blockIdx.x, stride = -int(gridDim.x);
      left = (index / int(gridDim.x) + 1) * runs.per_head.divisor, tile = 0;
    }
    Queries q;
    await_inputs();
    Head next = Rows::head_at(index);
    fetch(next, 0);
    Rows::load_queries(q, next, tile * kRows + warp_row);
#pragma unroll 1
    for (int stage = 0; left > 0; stage ^= 1, index += stride, tile = 0) {
      int end = min(tile + left, runs.per_head.divisor);
      left -= end - tile;
      head = next, next = Rows::head_at(left > 0 ? index + stride : index);
      unpack(stage);
      if (left > 0) fetch(next, stage ^ 1);
      if constexpr (C::kRagged) {
        end = min(end, ceil_div(head.length, kRows));
        if (tile >= end) Rows::load_queries(q, next, warp_row);
      }
      run_tiles(q, tile, end, stage, next);
    }
  }
};

template <class C>
__global__ __launch_bounds__(
    WgmmaAttention<C>::kThreads,
    C::kOccupancy) void attention_wgmma_kernel(const __grid_constant__ AttentionOperands p,
                                               TileRuns runs) {
  using K = WgmmaAttention<C>;
  extern __shared__ __align__(1024) uint8_t memory[];
  K kernel{{p}, *reinterpret_cast<typename K::Shared*>(memory)};
  kernel.run(runs);
  if constexpr (C::kRange)
    kernel.output.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x,
                                                kernel.shared.ranges);
}

template <class C, int kSharedBytes>
Status attention_wgmma(const Arguments& arguments, void*, Stream stream) {
  using K = WgmmaAttention<C>;
  using L =
      Launch<attention_wgmma_kernel<C>, K::kThreads, sizeof(typename K::Shared), kSharedBytes>;
  const AttentionOperands p(arguments, 1);
  if (p.keys > C::kKeys) return kTooManyKeys;
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  const int per_head = ceil_div(p.queries, K::kRows), tiles = p.batch * p.heads * per_head;
  int blocks = std::min<int64_t>({tiles, resident, block_limit(C::kRange)});
  // Runs of whole heads fetch nothing twice.
  const int longest = ceil_div(tiles, std::max(blocks, 1));
  const bool whole = longest && longest % per_head == 0;
  if (whole) blocks = ceil_div(tiles, longest);
  const TileRuns runs = {tiles / std::max(blocks, 1), tiles % std::max(blocks, 1),
                         whole && !C::kRagged, cutlass::FastDivmod(per_head)};
  return L::run(blocks, stream, p, runs);
}

}  // namespace int8cuda
