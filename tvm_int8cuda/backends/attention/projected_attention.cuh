// Q, K, V and attention in one kernel, on Hopper, for sequences of up to 128 tokens.
//
// A block keeps to 64 columns of heads, and takes one tile of tokens after another. A team of
// warpgroups multiplies the tile by those columns' weights. Q stays in registers, and K and V go to
// shared memory. Two teams take turns, so that one's softmax hides behind the other's projection.
// Where there are few tiles, the two blocks of a cluster take half of one each, and trade K and V.
//
// Attention's own products are always in fp16. Where the model has bytes there, they are whole
// numbers in fp16, whose sums in fp32 are exact.
#pragma once
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/fast_math.h>

#include <algorithm>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "../gemm/tensor_maps.cuh"
#include "../include/mma.cuh"
#include "../include/output.cuh"
#include "ring.cuh"
#include "softmax.cuh"
#include "token_tiles.cuh"
#include "wgmma_fp16.cuh"

namespace int8cuda {

struct ProjectedOperands {
  const float *scale, *bias, *a_params, *a_scales, *mask, *scalars;
  const int *offset, *b_sums, *places;
  void* out;
  float2* range;
  Sequences sequences;
  int first_columns[3];  // of Q, K and V
  int width, k_tiles;
  bool mask_by_entry;
  cutlass::FastDivmod by_length, by_groups;
  int tile_stride;
  Fault* fault = current_fault();
};

template <class C>
struct ProjectedAttention {
  using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
  using Barrier = cutlass::arch::ClusterBarrier;
  using Major = cute::SM90::GMMA::Major;
  static constexpr int kColumns = C::kColumns, kHeads = kColumns / C::kHeadSize, kDepth = 128;
  static constexpr int kRows = kTileTokens / C::kCluster;         // of a block
  static constexpr int kFragments = kRows / 64 / C::kWarpgroups;  // of a warpgroup
  static constexpr int kTeamThreads = 128 * C::kWarpgroups, kConsumers = kTeamThreads * C::kTeams;
  static constexpr int kThreads = kConsumers + 128;
  static constexpr int kTokenBytes = kRows * kDepth, kWeightBytes = 3 * kColumns * kDepth;
  static constexpr int kRowBytes = 2 * C::kHeadSize;  // of K and V
  static constexpr int kHeadChunks = C::kHeadSize / 16, kPartChunks = kColumns / 16;
  static constexpr bool kHoldsWeights = C::kHeldTiles > 0;
  // A scale of 0 keeps what lies in the rows after a tile from overflowing.
  static constexpr bool kScalesRows = C::kRowScales || C::kMayOverflow;
  static constexpr int kTeamBarrier = 1, kConsumerBarrier = 1 + C::kTeams;
  static constexpr uint64_t kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  // Between 1024 and 2048, fp16 holds just the whole numbers.
  static constexpr float kWhole = 1536.0f;
  static_assert(C::kHeadSize == 32 || C::kHeadSize == 64, "a head's row is one swizzle");
  static_assert(C::kCluster == 1 || kConsumers == 128, "half a tile is one fragment");
  static_assert(C::kStages >= 2, "a stage is released one k-tile late");

  struct alignas(16) Keys {
    float mask[kTileTokens];  // in quad_order
    uint32_t boundaries[kTileTokens / 32];
    TokenTile tile;
  };

  struct Shared {
    uint8_t a[C::kStages][kTokenBytes];
    uint8_t b[kHoldsWeights ? C::kHeldTiles : C::kStages][kWeightBytes];
    uint8_t kv[C::kTeams][2][kHeads][kTileTokens * kRowBytes];
    float scale[3 * kColumns], bias[3 * kColumns];  // in the order of Keys::mask
    int offset[C::kOffset ? 3 * kColumns : 4];
    float scalars[4];  // the first in units of log 2
    Keys keys[C::kTeams];
    uint64_t full[C::kStages], empty[C::kStages], held, traded;
    uint64_t described[C::kTeams], attended[C::kTeams], turn[C::kTeams];
    float2 ranges[kConsumers / 32];
  };

  using Position = RingPosition<C::kStages>;
  using Sums = uint32_t[kFragments][3 * kColumns / 2];
  using Queries = uint32_t[kFragments * kColumns / 16][4];
  using Scores = float[kTileTokens / 8][4];
  using Weights = uint32_t[kTileTokens / 16][4];
  using Outputs = float[C::kHeadSize / 8][4];
  using Stores = Output<typename C::Out, C::kRange>;

  const ProjectedOperands& p;
  Shared& shared;
  // Through a shuffle, so that the compiler knows that it is the same across a warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  __device__ static int rank() { return blockIdx.x % C::kCluster; }
  __device__ int first_column() const {
    return p.by_groups.rem(blockIdx.x / C::kCluster) * kColumns;
  }
  __device__ int tile_index(int nth) const {
    return p.by_groups.div(blockIdx.x / C::kCluster) + nth * p.tile_stride;
  }
  __device__ int team() const { return C::kTeams > 1 ? warp / (4 * C::kWarpgroups) : 0; }
  __device__ int fragment_row(int f) const { return (warp / 4 % C::kWarpgroups + f) * 64; }
  __device__ int warp_row(int f) const { return rank() * kRows + fragment_row(f) + warp % 4 * 16; }

  // The map shuffles each head's columns, so that a thread ends up with neighbouring outputs.
  __device__ void load_weights(const CUtensorMap* map, int k_tile, int slot, uint64_t* full) const {
#pragma unroll
    for (int part = 0; part < 3; ++part)
      cute::SM90_TMA_LOAD_5D::copy(map, full, kHint, shared.b[slot] + part * kColumns * kDepth,
                                   k_tile * kDepth, 0, 0, 0,
                                   (p.first_columns[part] + first_column()) / C::kHeadSize);
  }

  __device__ void produce(const CUtensorMap* map_a, const CUtensorMap* map_b) const {
    const bool leads = cute::elect_one_sync();
    auto begin_stage = [&](int k_tile, int stage) {
      FullBarrier::arrive_and_expect_tx(&shared.full[stage],
                                        kTokenBytes + (kHoldsWeights ? 0 : kWeightBytes));
      if constexpr (!kHoldsWeights) load_weights(map_b, k_tile, stage, &shared.full[stage]);
    };
    auto load_tokens = [&](int k_tile, int stage, int row) {
      cute::SM90_TMA_LOAD_2D::copy(map_a, &shared.full[stage], kHint, shared.a[stage],
                                   k_tile * kDepth, row + rank() * kRows);
    };
    // Weights do not depend on the kernel before, so they are fetched while it still runs.
    int early = min(C::kStages, p.k_tiles);
    if (leads) {
      if constexpr (kHoldsWeights)
        FullBarrier::arrive_and_expect_tx(&shared.held, p.k_tiles * kWeightBytes);
#pragma unroll 1
      for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile) {
        if constexpr (kHoldsWeights) load_weights(map_b, k_tile, k_tile, &shared.held);
        if (k_tile < early) begin_stage(k_tile, k_tile);
      }
    }
    __syncwarp();
    await_inputs();
    TileWalk<C::kRagged> walk{p.sequences};
    Position state(0);
#pragma unroll 1
    for (int nth = 0; walk.advance_to(tile_index(nth)); ++nth, early = 0) {
      if (leads) {
#pragma unroll 1
        for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, state.advance()) {
          if (k_tile >= early) {
            Barrier::wait(&shared.empty[state.stage], state.phase ^ 1);
            begin_stage(k_tile, state.stage);
          }
          load_tokens(k_tile, state.stage, walk.tile.first_row);
        }
      }
      __syncwarp();
    }
    // A block that has no tile must not exit with its early copies under way.
#pragma unroll 1
    for (int stage = 0; C::kRagged && leads && stage < early; ++stage)
      load_tokens(stage, stage, 0), FullBarrier::wait(&shared.full[stage], 0);
  }

  __device__ float mask_of(int row) const {
    if constexpr (!C::kKeyMask) return 0.0f;
    const int place = C::kRagged ? p.places[row] : row;
    return mask_in_log2(p.mask[p.mask_by_entry ? place : p.by_length.rem(place)]);
  }

  // A warp of its own gathers each tile's masks, so that no team waits for memory.
  __device__ void describe_tiles() const {
    await_inputs();
    TileWalk<C::kRagged> walk{p.sequences};
#pragma unroll 1
    for (int nth = 0, past_end = 0; past_end < C::kTeams; ++nth) {
      past_end += !walk.advance_to(tile_index(nth));
      if (!C::kRagged && past_end) break;  // the teams can tell that themselves
      float masks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = quad_order(4 * lane + i);
        masks[i] = key < walk.tile.rows ? mask_of(walk.tile.first_row + key) : -INFINITY;
      }
      Keys& keys = shared.keys[nth % C::kTeams];
      Barrier::wait(&shared.attended[nth % C::kTeams], nth / C::kTeams % 2 ^ 1);
      Packed<float, 4>::from(masks).store_unwatched(keys.mask, 4 * lane);
#pragma unroll
      for (int word = 0; word < kTileTokens / 32; ++word) {
        const uint32_t bits = walk.boundaries(word);
        if (lane == 0) keys.boundaries[word] = bits;
      }
      if (lane == 0) keys.tile = walk.tile;
      Barrier::arrive(&shared.described[nth % C::kTeams]);
      if constexpr (C::kCluster > 1) break;  // a cluster takes one tile
    }
  }

  __device__ void gather_columns() const {
    const bool is_dynamic = C::kOffset && p.a_params;
    if (is_dynamic) await_inputs();
#pragma unroll
    for (int i = threadIdx.x; i < 3 * kColumns; i += kConsumers) {
      const int chunk = i / 16 % kPartChunks;
      const int column = p.first_columns[i / kColumns] + first_column() +
                         chunk / kHeadChunks * C::kHeadSize + i / 4 % 4 * (C::kHeadSize / 4) +
                         chunk % kHeadChunks * 4 + i % 4;
      shared.scale[i] = p.scale[column] * (is_dynamic ? p.a_params[0] : 1.0f);
      shared.bias[i] = p.bias[column];
      if constexpr (C::kOffset)
        shared.offset[i] = (p.offset ? p.offset[column] : 0) -
                           (is_dynamic ? int(p.a_params[1]) * p.b_sums[column] : 0);
    }
    sync_group(kConsumerBarrier, kConsumers);
  }

  template <size_t... I>
  __device__ static void multiply(uint64_t a, uint64_t b, uint32_t* sums, bool accumulate,
                                  std::index_sequence<I...>) {
    C::Atom::fma(a, b, sums[I]..., cute::SM90::GMMA::ScaleOut(accumulate));
  }

  __device__ void multiply_stage(Sums& sums, Position state, int k_tile) const {
    FullBarrier::wait(&shared.full[state.stage], state.phase);
    const uint64_t a = smem_descriptor<kDepth>(shared.a[state.stage] + fragment_row(0) * kDepth);
    const uint64_t b = smem_descriptor<kDepth>(shared.b[kHoldsWeights ? k_tile : state.stage]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kDepth / 32; ++k)
#pragma unroll
      for (int f = 0; f < kFragments; ++f)
        multiply(a + (f * 64 * kDepth + k * 32) / 16, b + k * 32 / 16, sums[f], k_tile > 0 || k > 0,
                 std::make_index_sequence<3 * kColumns / 2>());
    cute::warpgroup_commit_batch();
  }

  __device__ void project(Sums& sums, int nth) const {
    // Uninitialized sums would stay live through the attention, and take its registers.
    memset(sums, 0, sizeof sums), fence_operands(sums);
    if constexpr (C::kTeams > 1)
      Barrier::wait(&shared.turn[team()], nth / C::kTeams % 2 ^ (team() == 0));
    Position state(nth * p.k_tiles);
    int previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, state.advance()) {
      multiply_stage(sums, state, k_tile);
      if (C::kTeams > 1 && k_tile + 1 == p.k_tiles)
        arrive_for_warp(shared.turn[(team() + 1) % C::kTeams]);
      cute::warpgroup_wait<1>();
      if (k_tile > 0) arrive_for_warp(shared.empty[previous]);
      previous = state.stage;
    }
    cute::warpgroup_wait<0>();
    fence_operands(sums);
    arrive_for_warp(shared.empty[previous]);
  }

  // Two values, each with kWhole added, as whole numbers from `low` to `high`.
  template <bool kMayBeLow>
  __device__ static uint32_t whole_numbers(float a, float b, float low, float high) {
    __half2 pair = __hmin2(__floats2half2_rn(a, b), __float2half2_rn(kWhole + high));
    if constexpr (kMayBeLow) pair = __hmax2(pair, __float2half2_rn(kWhole + low));
    pair = __hsub2(pair, __float2half2_rn(kWhole));
    return reinterpret_cast<uint32_t&>(pair);
  }

  // The epilogue, by chunks of 16 columns. Each leaves what is a left operand of wgmma.
  __device__ void finish_projection(Queries& q, const Sums& sums,
                                    const float (&row_scales)[kFragments][2]) const {
    [[maybe_unused]] uint32_t largest = 0;
#pragma unroll
    for (int chunk = 3 * kColumns / 16 - 1; chunk >= 0; --chunk) {
      const int at = 16 * chunk + lane % 4 * 4, part = chunk / kPartChunks;
      const auto scale = Packed<float, 4>::load(shared.scale, at);
      const auto bias = Packed<float, 4>::load(shared.bias, at);
      const auto offset = C::kOffset ? Packed<int, 4>::load(shared.offset, at) : Packed<int, 4>{};
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float v[2];
#pragma unroll
          for (int e = 0; e < 2; ++e) {
            const int column = i / 2 * 2 + e;
            v[e] = int(sums[f][8 * chunk + 2 * i + e] + offset.words[column]);
            if constexpr (kScalesRows) v[e] *= row_scales[f][i % 2];
            v[e] = fmaf(v[e], scale.get(column),
                        C::kBytes ? bias.get(column) + kWhole : bias.get(column));
          }
          words[i] =
              C::kBytes ? whole_numbers<true>(v[0], v[1], -128, 127) : pack_half2(v[0], v[1]);
          if (part == 0) q[kPartChunks * f + chunk][i] = words[i];
        }
        if constexpr (C::kMayOverflow) largest = max_abs_half2(words, largest);
        if (part == 0) continue;
        uint8_t* to =
            shared.kv[team()][part - 1][chunk % kPartChunks / kHeadChunks] +
            swizzled<kRowBytes>(warp_row(f) + lane % 16, chunk % kHeadChunks * 32 + lane / 16 * 16);
        cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                      *reinterpret_cast<cute::uint128_t*>(to));
      }
    }
    if constexpr (C::kMayOverflow) report_overflow(largest, p.fault);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void trade_keys_and_values() const {
    if (threadIdx.x < 2 * kHeads) {
      const uint32_t mine = cute::cast_smem_ptr_to_uint(
          shared.kv[0][threadIdx.x / kHeads][threadIdx.x % kHeads] + rank() * kRows * kRowBytes);
      asm volatile(
          "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
              "r"(cute::set_block_rank(mine, rank() ^ 1)),
          "r"(mine), "n"(kRows * kRowBytes),
          "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(&shared.traded), rank() ^ 1))
          : "memory");
    }
    __syncwarp();
    FullBarrier::wait(&shared.traded, 0);
    cute::cluster_arrive_relaxed();
  }

  // A unit is one head of one fragment.
  __device__ void start_scores(Scores& s, Queries& q, int unit) const {
    const uint64_t k = smem_descriptor<kRowBytes>(shared.kv[team()][0][unit % kHeads]);
#pragma unroll
    for (int i = 0; i < kHeadChunks; ++i)
      wgmma_fp16<kTileTokens, Major::K>(s, q[unit * kHeadChunks + i], k + 2 * i, i > 0,
                                        std::make_index_sequence<kTileTokens / 2>());
    cute::warpgroup_commit_batch();
  }

  __device__ void start_outputs(Outputs& out, Weights& weights, int unit) const {
    const uint64_t v = smem_descriptor<kRowBytes>(shared.kv[team()][1][unit % kHeads]);
#pragma unroll
    for (int i = 0; i < kTileTokens / 16; ++i)
      wgmma_fp16<C::kHeadSize, Major::MN>(out, weights[i], v + i * kRowBytes, i > 0,
                                          std::make_index_sequence<C::kHeadSize / 2>());
    cute::warpgroup_commit_batch();
  }

  __device__ void hide_other_sequences(Scores& s, int row) const {
    // A bit for each of this thread's keys before `key`.
    auto before = [&](int key) {
      return __funnelshift_lc(~0u, 0, key / 8 * 2 + min(max(key % 8 - lane % 4 * 2, 0), 2));
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int2 own = sequence_around(shared.keys[team()].boundaries, row + lane / 4 + 8 * half);
      const uint32_t seen = before(own.y) & ~before(own.x);
#pragma unroll
      for (int i = 0; i < kTileTokens / 4; ++i)
        if (!(seen >> i & 1)) s[i / 2][2 * half + i % 2] = -INFINITY;
    }
  }

  // Leaves in `factor` what turns the exponentials in `s` into probabilities, times their gain.
  __device__ void softmax(float (&factor)[2], Scores& s, const TokenTile& tile, int row) const {
    scale_and_mask(s, shared.scalars[0], shared.keys[team()].mask);
    if (tile.sequences > 1) hide_other_sequences(s, row);
    float maximum[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};
    online_softmax<true>(s, maximum, total, factor);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(total[half]);
      const bool is_zero = (C::kEmptyRowsZero || C::kBytes) && sum == 0;
      factor[half] = is_zero ? 0.0f : __fdividef(shared.scalars[1], sum);
    }
  }

  // Leaves in `factor` what turns the product of the weights and V into outputs.
  __device__ void pack(Weights& weights, float (&factor)[2], const Scores& s) const {
#pragma unroll
    for (int i = 0; i < kTileTokens / 4; ++i) {
      const float a = s[i / 2][i % 2 * 2], b = s[i / 2][i % 2 * 2 + 1], f = factor[i % 2];
      weights[i / 4][i % 4] =
          C::kBytes ? whole_numbers<false>(fmaf(a, f, kWhole), fmaf(b, f, kWhole), 0, C::kTopWeight)
                    : pack_half2(a, b);
    }
#pragma unroll
    for (float& each : factor) each = (C::kBytes ? 1.0f : each) * shared.scalars[2];
  }

  __device__ void store(Stores& stores, const Outputs& out, const float (&factor)[2],
                        const TokenTile& tile, int unit) const {
    constexpr int kRun = C::kHeadSize / 4;
    using Run = Packed<typename C::Out, kRun>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row(unit / kHeads) + lane / 4 + 8 * half;
      const int column = first_column() + unit % kHeads * C::kHeadSize + lane % 4 * kRun;
      float v[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) v[i] = out[i / 2][2 * half + i % 2] * factor[half];
      const Run run = C::kOutZero ? Run::from(v, shared.scalars[3]) : Run::from(v);
      if (row >= tile.rows) continue;
      if constexpr (C::kRange) stores.add(v);
      stores.store(run, p.out, int64_t(tile.first_row + row) * p.width + column);
    }
  }

  __device__ static void await_products(int pending) {
    if (pending == 0) cute::warpgroup_wait<0>();
    if (pending == 1) cute::warpgroup_wait<1>();
    if (pending == 2) cute::warpgroup_wait<2>();
  }

  __device__ void attend(Stores& stores, Queries& q, const TokenTile& tile) const {
    constexpr int kUnits = kFragments * kHeads;
    Scores s[2];
    Weights weights;
    Outputs out;
    float factors[2][2];
    fence_operands(q);
    cute::warpgroup_arrive(), start_scores(s[0], q, 0);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const bool has_next = unit + 1 < kUnits;
      Scores& now = s[C::kLooksAhead ? unit % 2 : 0];
      if constexpr (C::kLooksAhead) {
        if (has_next) cute::warpgroup_arrive(), start_scores(s[unit % 2 ^ 1], q, unit + 1);
        await_products(has_next + (unit > 0));
      } else {
        await_products(0);
      }
      fence_sums(now);
      softmax(factors[unit % 2], now, tile, warp_row(unit / kHeads));
      if (C::kLooksAhead && unit > 0) {
        fence_sums(now);
        await_products(has_next), fence_sums(out);
        store(stores, out, factors[unit % 2 ^ 1], tile, unit - 1);
      }
      pack(weights, factors[unit % 2], now);
      fence_operands(weights);
      cute::warpgroup_arrive();
      start_outputs(out, weights, unit);
      if (!C::kLooksAhead && has_next) start_scores(now, q, unit + 1);
      if (!C::kLooksAhead || !has_next) {
        await_products(has_next), fence_sums(out);
        store(stores, out, factors[unit % 2], tile, unit);
      }
    }
  }

  __device__ void consume() const {
    if (threadIdx.x < 4)
      shared.scalars[threadIdx.x] = p.scalars[threadIdx.x] * (threadIdx.x ? 1.0f : 1.44269504f);
    gather_columns();
    await_inputs();
    if constexpr (kHoldsWeights) FullBarrier::wait(&shared.held, 0);
    Stores stores(p.fault);
#pragma unroll 1
    for (int nth = team();; nth += C::kTeams) {
      auto await_keys = [&] { Barrier::wait(&shared.described[team()], nth / C::kTeams % 2); };
      if constexpr (C::kRagged) await_keys();
      const TokenTile tile =
          C::kRagged ? shared.keys[team()].tile : p.sequences.full_tile(tile_index(nth));
      if (__all_sync(~0u, tile.sequences == 0)) break;
      float row_scales[kFragments][2];
#pragma unroll
      for (int i = 0; kScalesRows && i < 2 * kFragments; ++i) {
        const int row = warp_row(i / 2) + lane / 4 + i % 2 * 8;
        row_scales[i / 2][i % 2] = row >= tile.rows ? 0.0f
                                   : C::kRowScales  ? p.a_scales[tile.first_row + row]
                                                    : 1.0f;
      }
      Sums sums;
      Queries q;
      project(sums, nth);
      sync_group(kTeamBarrier + team(), kTeamThreads);  // all are done with the last K and V
      finish_projection(q, sums, row_scales);
      if constexpr (!C::kRagged) await_keys();
      sync_group(kTeamBarrier + team(), kTeamThreads);
      if constexpr (C::kCluster > 1) trade_keys_and_values();
      attend(stores, q, shared.keys[team()].tile);
      if constexpr (C::kCluster > 1) {
        cute::cluster_wait();  // the other block has its copy
        break;
      }
      __syncwarp();
      arrive_for_warp(shared.attended[team()]);
    }
    if constexpr (C::kRange)
      stores.template publish<kConsumers>(p.range, blockIdx.x, gridDim.x, shared.ranges,
                                          kConsumerBarrier);
  }

  __device__ void initialize() const {
    if (threadIdx.x == 0) {
#pragma unroll
      for (int stage = 0; stage < C::kStages; ++stage) {
        FullBarrier::init(&shared.full[stage], 1);
        Barrier::init(&shared.empty[stage], kTeamThreads / 32);
      }
      FullBarrier::init(&shared.held, 1);
      if constexpr (C::kCluster > 1) {
        FullBarrier::init(&shared.traded, 1);
        FullBarrier::arrive_and_expect_tx(&shared.traded, sizeof shared.kv / 2);
      }
#pragma unroll
      for (int team = 0; team < C::kTeams; ++team) {
        Barrier::init(&shared.described[team], 32);
        Barrier::init(&shared.attended[team], kTeamThreads / 32);
        Barrier::init(&shared.turn[team], kTeamThreads / 32);
      }
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    if constexpr (C::kCluster > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
  }
};

template <class C>
__global__ __launch_bounds__(ProjectedAttention<C>::kThreads, 1) void projected_attention_kernel(
    const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
    const __grid_constant__ ProjectedOperands p) {
  using K = ProjectedAttention<C>;
  extern __shared__ __align__(1024) uint8_t memory[];
  const K kernel{p, *reinterpret_cast<typename K::Shared*>(memory)};
  if (threadIdx.x == K::kConsumers)
    cute::prefetch_tma_descriptor(&map_a), cute::prefetch_tma_descriptor(&map_b);
  kernel.initialize();
  if (kernel.warp >= K::kConsumers / 32) {
    if constexpr (C::kCluster == 1)
      cutlass::arch::warpgroup_reg_dealloc<C::kLooksAhead ? 24 : 32>();
    if (kernel.warp % 4 == 0) kernel.produce(&map_a, &map_b);
    if (kernel.warp % 4 == 1) kernel.describe_tiles();
  } else {
    if constexpr (C::kCluster == 1)
      cutlass::arch::warpgroup_reg_alloc<K::kConsumers == 384 ? 160 : C::kLooksAhead ? 240 : 232>();
    kernel.consume();
  }
}

template <class C, int kSharedBytes>
Status projected_attention(const Arguments& a, void*, Stream stream) {
  using K = ProjectedAttention<C>;
  using L = Launch<projected_attention_kernel<C>, K::kThreads, sizeof(typename K::Shared),
                   kSharedBytes, C::kCluster>;
  if (a.length > kTileTokens) return "more tokens than this attention kernel was built for";
  if (!a.batch || !a.length) return nullptr;
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  ProjectedOperands p;
  p.scale = (float*)a.scale, p.bias = (float*)a.bias, p.a_params = (float*)a.a_params;
  p.a_scales = (float*)a.a_scales, p.mask = (float*)a.mask, p.scalars = (float*)a.scalars;
  p.offset = (int*)a.offset, p.b_sums = (int*)a.b_sums, p.places = (int*)a.places;
  p.out = a.out, p.range = (float2*)a.range;
  p.sequences = {(int*)a.starts, int(a.batch), int(a.length),
                 std::min<int>(kTileTokens / a.length, kTileSequences)};
  p.first_columns[0] = a.q_offset, p.first_columns[1] = a.k_offset, p.first_columns[2] = a.v_offset;
  p.width = a.heads * C::kHeadSize, p.k_tiles = ceil_div<int>(a.k, K::kDepth);
  p.mask_by_entry = a.mask_batch_stride != 0;
  const int groups = p.width / K::kColumns;
  p.by_length = cutlass::FastDivmod(a.length), p.by_groups = cutlass::FastDivmod(groups);
  p.tile_stride =
      C::kCluster > 1 ? p.sequences.tiles() : std::clamp(resident / groups, 1, p.sequences.tiles());

  CUtensorMap map_a, map_b;
  INT8CUDA_TRY(map_rows<K::kDepth>(&map_a, a.a, a.batch * a.length, a.k, K::kRows));
  INT8CUDA_TRY(
      map_shuffled_rows<K::kDepth>(&map_b, a.b, 3 * p.width, a.k, K::kColumns, C::kHeadSize / 4));
  const int64_t blocks = int64_t(groups) * p.tile_stride * C::kCluster;
  if (blocks > block_limit(C::kRange)) return "more blocks than the range has slots";
  return L::run(blocks, stream, map_a, map_b, p);
}

}  // namespace int8cuda
