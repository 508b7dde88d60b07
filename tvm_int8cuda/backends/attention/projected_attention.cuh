// Q, K, V and attention in one kernel, on Hopper, for sequences of up to 128 tokens.
//
// A block keeps to one head, and takes one tile of tokens after another. A team of warpgroups
// multiplies the tile by that head's weights. Q stays in registers, and K and V go to shared
// memory. The teams take turns, so that one's softmax hides behind another's projection. Where
// there are few tiles, the two blocks of a cluster take half of one each, and trade K and V.
//
// Attention's own products are always in fp16. Where the model has bytes there, they are multiples
// of the smallest fp16: converting to that rounds them, and their sums in fp32 are exact.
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
#include "tile_keys.cuh"
#include "../include/wgmma_fp16.cuh"

namespace int8cuda {

struct ProjectedOperands {
  const float *scale, *bias, *a_params, *a_scales, *scalars, *cos, *sin, *head_scalars;
  const int *offset, *b_sums;
  void* out;
  float2* range;
  MaskOperands masks;
  Sequences sequences;
  int first_columns[3];  // of Q, K and V
  int width, k_tiles, tile_stride;
  cutlass::FastDivmod by_heads;
  Fault* fault = current_fault();
};

template <class C>
struct ProjectedAttention {
  using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
  using Barrier = cutlass::arch::ClusterBarrier;
  using Major = cute::SM90::GMMA::Major;
  static constexpr int kColumns = C::kHeadSize, kDepth = 128;
  static constexpr int kRows = kTileTokens / C::kCluster;         // of a block
  static constexpr int kFragments = kRows / 64 / C::kWarpgroups;  // of a warpgroup
  static constexpr int kTeamThreads = 128 * C::kWarpgroups, kConsumers = kTeamThreads * C::kTeams;
  static constexpr int kThreads = kConsumers + 128;
  static constexpr int kTokenBytes = kRows * kDepth, kWeightBytes = 3 * kColumns * kDepth;
  static constexpr int kRowBytes = 2 * C::kHeadSize;  // of K and V
  static constexpr int kChunks = kColumns / 16;       // of Q, K or V
  // The weights' map shuffles each 32 columns, so that a thread ends up with 8 neighbours.
  static constexpr int kRun = 8;
  static constexpr bool kHoldsWeights = C::kHeldTiles > 0;
  // A scale of 0 keeps what lies in the rows after a tile from overflowing.
  static constexpr bool kScalesRows = C::kRowScales || C::kMayOverflow;
  static constexpr int kTeamBarrier = 1, kConsumerBarrier = 1 + C::kTeams;
  static constexpr uint64_t kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  static constexpr float kUnit = C::kBytes ? 0x1p-24f : 1.0f;
  static_assert(C::kHeadSize == 32 || C::kHeadSize == 64, "a head's row is one swizzle");
  static_assert(C::kCluster == 1 || kConsumers == 128, "half a tile is one fragment");
  static_assert(!C::kRotates || C::kInterleaved || kColumns == 64, "a thread holds both partners");
  static_assert(C::kTeams <= 3, "the producer's warpgroup has a warp for each");
  static_assert(C::kStages >= 2, "a stage is released one k-tile late");

  struct Scalars {
    float score_scale, probability_gain, out_scale, out_zero;
  };

  struct Shared {
    uint8_t a[C::kStages][kTokenBytes];
    uint8_t b[kHoldsWeights ? C::kHeldTiles : C::kStages][kWeightBytes];
    uint8_t kv[C::kTeams][2][kTileTokens * kRowBytes];
    // By chunk and lane: the scales, the biases, and the bits of the offsets.
    float columns[2 + C::kOffset][3 * kColumns];
    TileKeys<C> keys[C::kTeams];
    Scalars scalars;
    uint64_t full[C::kStages], empty[C::kStages], held, traded;
    uint64_t described[C::kTeams], attended[C::kTeams], turn[C::kTeams];
    float2 ranges[C::kRange ? kConsumers / 32 : 1];
  };

  using Position = RingPosition<C::kStages>;
  using Sums = uint32_t[kFragments][3 * kColumns / 2];
  using Queries = uint32_t[kFragments * kChunks][4];
  using Scores = float[kTileTokens / 8][4];
  using Weights = uint32_t[kTileTokens / 16][4];
  using Outputs = float[C::kHeadSize / 8][4];
  using Stores = Output<typename C::Out, C::kRange>;

  const ProjectedOperands& p;
  Shared& shared;
  // Through a shuffle, so that the compiler knows that it is the same across a warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  __device__ static int rank() { return blockIdx.x % C::kCluster; }
  __device__ int head() const { return p.by_heads.rem(blockIdx.x / C::kCluster); }
  __device__ int first_column(int part) const { return p.first_columns[part] + head() * kColumns; }
  // The first of the four that a lane holds of a chunk.
  __device__ static int column_in_head(int chunk, int lane) {
    return chunk / 2 * 32 + lane % 4 * kRun + chunk % 2 * 4;
  }
  __device__ int tile_index(int nth) const {
    return p.by_heads.div(blockIdx.x / C::kCluster) + nth * p.tile_stride;
  }
  __device__ int team() const { return C::kTeams > 1 ? warp / (4 * C::kWarpgroups) : 0; }
  __device__ int fragment_row(int f) const { return (warp / 4 % C::kWarpgroups + f) * 64; }
  __device__ int warp_row(int f) const { return rank() * kRows + fragment_row(f) + warp % 4 * 16; }

  __device__ void load_weights(const CUtensorMap* map, int k_tile, int slot, uint64_t* full) const {
#pragma unroll
    for (int part = 0; part < 3; ++part)
      cute::SM90_TMA_LOAD_5D::copy(map, full, kHint, shared.b[slot] + part * kColumns * kDepth,
                                   k_tile * kDepth, 0, 0, 0, first_column(part) / (4 * kRun));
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
    await_inputs_first();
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

  // For each team, a warp of its own gathers the tiles' masks, so that no team waits for memory.
  __device__ void describe_tiles(int team) const {
    await_inputs_first();
    TileWalk<C::kRagged> walk{p.sequences};
#pragma unroll 1
    for (int round = 0;; ++round) {
      const bool exists = walk.advance_to(tile_index(round * C::kTeams + team));
      if (!exists && !(C::kRagged && round)) break;  // the team can tell that itself
      const typename TileKeys<C>::Four fetched(p.masks, walk.tile);
      Barrier::wait(&shared.attended[team], round % 2 ^ 1);
      shared.keys[team].set(fetched, walk);
      Barrier::arrive(&shared.described[team]);
      if (!exists || C::kCluster > 1) break;  // a cluster takes one tile
    }
  }

  __device__ void gather_constants() const {
    if (threadIdx.x == 0)
      shared.scalars = {p.scalars[0] * (1.44269504f / kUnit / kUnit), p.scalars[1] * kUnit,
                        p.scalars[2] / kUnit / kUnit, p.scalars[3]};
    const bool is_dynamic = C::kOffset && p.a_params;
    if (is_dynamic) await_inputs_first();
#pragma unroll
    for (int i = threadIdx.x; i < 3 * kColumns; i += kConsumers) {
      const int column =
          first_column(i / kColumns) + column_in_head(i / 16 % kChunks, i / 4) + i % 4;
      const float gain = kUnit * (C::kRotates ? p.head_scalars[column / p.width * 4 + 1] : 1.0f);
      shared.columns[0][i] = p.scale[column] * (is_dynamic ? p.a_params[0] : 1.0f) * gain;
      shared.columns[1][i] = p.bias[column] * gain;
      if constexpr (C::kOffset)
        shared.columns[2][i] =
            __int_as_float((p.offset ? p.offset[column] : 0) -
                           (is_dynamic ? int(p.a_params[1]) * p.b_sums[column] : 0));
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

  // Two values in fp16. For bytes they are clipped, in units of kUnit.
  template <int kLow, int kHigh>
  __device__ static uint32_t rounded(float a, float b) {
    __half2 pair = __floats2half2_rn(a, b);
    if constexpr (C::kBytes) pair = __hmin2(pair, __float2half2_rn(kHigh * kUnit));
    if constexpr (C::kBytes && kLow < 0) pair = __hmax2(pair, __float2half2_rn(kLow * kUnit));
    return reinterpret_cast<uint32_t&>(pair);
  }

  // The epilogue works on chunks of 16 columns. Value i of one is in the thread's row i / 2 % 2,
  // and in this one of its four columns.
  __device__ static constexpr int column_of(int i) { return i / 4 * 2 + i % 2; }

  struct Projection {
    const ProjectedAttention& kernel;
    const Sums& sums;
    const float (&row_scales)[kFragments][2];
    Queries& q;
    uint32_t largest = 0;

    __device__ void read(float (&v)[8], int f, int part, int chunk) const {
      const auto& columns = kernel.shared.columns;
      const int first = 8 * (part * kChunks + chunk), at = 2 * first + kernel.lane % 4 * 4;
      const auto scale = Packed<float, 4>::load(columns[0], at);
      const auto bias = Packed<float, 4>::load(columns[1], at);
      const auto offset =
          C::kOffset ? Packed<int, 4>::load(columns[2 * C::kOffset], at) : Packed<int, 4>{};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        v[i] = int(sums[f][first + i] + offset.words[column_of(i)]);
        if constexpr (kScalesRows) v[i] *= row_scales[f][i / 2 % 2];
        v[i] = fmaf(v[i], scale.get(column_of(i)), bias.get(column_of(i)));
      }
    }

    // A chunk's four words are a left operand of wgmma, and what stmatrix takes.
    __device__ void write(const float (&v)[8], int f, int part, int chunk) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i] = rounded<-128, 127>(v[2 * i], v[2 * i + 1]);
        if (part == 0) q[kChunks * f + chunk][i] = words[i];
      }
      if constexpr (C::kMayOverflow) largest = max_abs_half2(words, largest);
      if (part == 0) return;
      const int row = kernel.warp_row(f) + kernel.lane % 16,
                byte = 32 * chunk + kernel.lane / 16 * 16;
      uint8_t* to = kernel.shared.kv[kernel.team()][part - 1] + swizzled<kRowBytes>(row, byte);
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    *reinterpret_cast<cute::uint128_t*>(to));
    }

    // A turn takes two chunks of Q and of K, half a head apart, in one fragment.
    static constexpr int kTurns = C::kRotates ? kFragments * kChunks / 2 : 0;
    static constexpr int kTables = C::kSharedAngles ? 1 : 2;
    // As many turns' angles are fetched ahead as fit the registers that V leaves.
    static constexpr int kAhead = std::min(kTurns, 4 / kTables);
    static_assert(!kAhead || kChunks % kAhead == 0, "each is fetched after some chunk of V");
    struct Angles {
      Packed<float, 4> cos[kTables][2], sin[kTables][2];
    };

    __device__ static int chunk_of(int turn, int side) {
      return turn % (kChunks / 2) + side * kChunks / 2;
    }

    __device__ void fetch(Angles& angles, int turn) const {
#pragma unroll
      for (int i = 0; i < 2 * kTables; ++i) {
        const int row = kernel.warp_row(turn / (kChunks / 2)) + kernel.lane / 4 + i % 2 * 8;
        const int at = kernel.shared.keys[kernel.team()].position(row) * kColumns +
                       column_in_head(chunk_of(turn, i / 2), kernel.lane);
        angles.cos[i / 2][i % 2] = Packed<float, 4>::load(kernel.p.cos, at);
        angles.sin[i / 2][i % 2] = Packed<float, 4>::load(kernel.p.sin, at);
      }
    }

    __device__ void rotate(const Angles& angles, int turn) {
      const int f = turn / (kChunks / 2);
#pragma unroll
      for (int part = 1; part >= 0; --part) {
        float v[2][8], turned[8];
#pragma unroll
        for (int side = 0; side < 2; ++side) read(v[side], f, part, chunk_of(turn, side));
#pragma unroll
        for (int side = 0; side < 2; ++side) {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const float cos = angles.cos[side % kTables][i / 2 % 2].get(column_of(i));
            const float sin = angles.sin[side % kTables][i / 2 % 2].get(column_of(i));
            const float partner = C::kInterleaved ? v[side][i ^ 1] : v[side ^ 1][i];
            turned[i] = fmaf(v[side][i], cos, partner * (side < kTables ? sin : -sin));
          }
          write(turned, f, part, chunk_of(turn, side));
        }
      }
    }

    __device__ void finish() {
      Angles angles[kTurns + 1];
#pragma unroll
      for (int i = 3 * kChunks - 1; i >= (C::kRotates ? 2 * kChunks : 0); --i) {
        float v[kFragments][8];
#pragma unroll
        for (int f = 0; f < kFragments; ++f) read(v[f], f, i / kChunks, i % kChunks);
#pragma unroll
        for (int f = 0; f < kFragments; ++f) write(v[f], f, i / kChunks, i % kChunks);
#pragma unroll
        for (int turn = 0; turn < kAhead; ++turn)
          if ((turn + 1) * kChunks == (3 * kChunks - i) * kAhead) fetch(angles[turn], turn);
      }
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        rotate(angles[turn], turn);
        if (turn + kAhead < kTurns) fetch(angles[turn + kAhead], turn + kAhead);
      }
      if constexpr (C::kMayOverflow) report_overflow(largest, kernel.p.fault);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
  };

  __device__ void trade_keys_and_values() const {
    if (threadIdx.x < 2) {
      const uint32_t mine =
          cute::cast_smem_ptr_to_uint(shared.kv[0][threadIdx.x] + rank() * kRows * kRowBytes);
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

  __device__ void start_scores(Scores& s, Queries& q, int f) const {
    const uint64_t k = smem_descriptor<kRowBytes>(shared.kv[team()][0]);
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      wgmma_fp16<kTileTokens, Major::K>(s, q[f * kChunks + i], k + 2 * i, i > 0,
                                        std::make_index_sequence<kTileTokens / 2>());
    cute::warpgroup_commit_batch();
  }

  __device__ void start_outputs(Outputs& out, Weights& weights) const {
    const uint64_t v = smem_descriptor<kRowBytes>(shared.kv[team()][1]);
#pragma unroll
    for (int i = 0; i < kTileTokens / 16; ++i)
      wgmma_fp16<kColumns, Major::MN>(out, weights[i], v + i * kRowBytes, i > 0,
                                      std::make_index_sequence<kColumns / 2>());
    cute::warpgroup_commit_batch();
  }

  // Leaves in `factor` what turns the product of the weights and V into outputs.
  __device__ void softmax(Weights& weights, float (&factor)[2], Scores& s, int f) const {
    const Scalars& scalars = shared.scalars;
    shared.keys[team()].finish_scores(s, scalars.score_scale, p.masks, head(),
                                      warp_row(f) + lane / 4);
    float maximum[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};
    online_softmax<true>(s, maximum, total, factor);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(total[half]);
      const bool is_zero = (C::kEmptyRowsZero || C::kBytes) && sum == 0;
      factor[half] = is_zero ? 0.0f : __fdividef(scalars.probability_gain, sum);
    }
#pragma unroll
    for (int i = 0; i < kTileTokens / 4; ++i) {
      const float gain = C::kBytes ? factor[i % 2] : 1.0f, *pair = s[i / 2] + i % 2 * 2;
      weights[i / 4][i % 4] = rounded<0, C::kTopWeight>(pair[0] * gain, pair[1] * gain);
    }
#pragma unroll
    for (float& each : factor) each = (C::kBytes ? 1.0f : each) * scalars.out_scale;
  }

  __device__ void store(Stores& stores, const Outputs& out, const float (&factor)[2], int f) const {
    using Run = Packed<typename C::Out, kRun>;
    const TokenTile tile = shared.keys[team()].tile;
    const float zero = shared.scalars.out_zero;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row(f) + lane / 4 + 8 * half;
      const int64_t first = int64_t(tile.first_row + row) * p.width + head() * kColumns;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        float v[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          v[i] = out[2 * chunk + i / 2][2 * half + i % 2] * factor[half];
        const Run run = C::kOutZero ? Run::from(v, zero) : Run::from(v);
        if (row >= tile.rows) continue;
        if constexpr (C::kRange) stores.add(v);
        stores.store(run, p.out, first + column_in_head(chunk, lane));
      }
    }
  }

  // A fragment's outputs are stored while the next one's scores are multiplied.
  __device__ void attend(Stores& stores, Queries& q) const {
    Scores s;
    fence_operands(q);
    cute::warpgroup_arrive(), start_scores(s, q, 0);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      Weights weights;
      Outputs out;
      float factor[2];
      cute::warpgroup_wait<0>(), fence_sums(s);
      softmax(weights, factor, s, f);
      fence_operands(weights);
      cute::warpgroup_arrive(), start_outputs(out, weights);
      if (f + 1 < kFragments) {
        start_scores(s, q, f + 1), cute::warpgroup_wait<1>();
      } else {
        cute::warpgroup_wait<0>();
      }
      fence_sums(out);
      store(stores, out, factor, f);
    }
  }

  __device__ void consume() const {
    gather_constants();
    await_inputs_first();
    // The first projection need not wait for its tile's masks.
    TileWalk<C::kRagged> first{p.sequences};
    first.advance_to(tile_index(team()));
    if constexpr (kHoldsWeights) FullBarrier::wait(&shared.held, 0);
    Stores stores(p.fault);
    const auto await_keys = [&](int nth) {
      Barrier::wait(&shared.described[team()], nth / C::kTeams % 2);
    };
    TokenTile tile = first.tile;
#pragma unroll 1
    for (int nth = team(); __any_sync(~0u, tile.sequences);) {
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
      await_keys(nth);
      Projection{*this, sums, row_scales, q}.finish();
      sync_group(kTeamBarrier + team(), kTeamThreads);
      if constexpr (C::kCluster > 1) trade_keys_and_values();
      attend(stores, q);
      if constexpr (C::kCluster > 1) {
        cute::cluster_wait();  // the other block has its copy
        break;
      }
      __syncwarp();
      arrive_for_warp(shared.attended[team()]);
      nth += C::kTeams;
      if constexpr (C::kRagged) await_keys(nth);
      tile = C::kRagged ? shared.keys[team()].tile : p.sequences.full_tile(tile_index(nth));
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
      cutlass::arch::warpgroup_reg_dealloc<K::kConsumers == 384 ? 32 : 40>();
    if (kernel.warp % 4 == 0) kernel.produce(&map_a, &map_b);
    if (unsigned team = kernel.warp % 4 - 1; team < C::kTeams) kernel.describe_tiles(team);
  } else {
    if constexpr (C::kCluster == 1)
      cutlass::arch::warpgroup_reg_alloc<K::kConsumers == 384 ? 160 : 232>();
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
  p.a_scales = (float*)a.a_scales, p.scalars = (float*)a.scalars;
  p.cos = (float*)a.cos, p.sin = (float*)a.sin, p.head_scalars = (float*)a.head_scalars;
  p.offset = (int*)a.offset, p.b_sums = (int*)a.b_sums;
  p.masks = {(float*)a.mask,
             (float*)a.outside,
             (float*)a.score_bias,
             (int*)a.places,
             a.mask_batch_stride != 0,
             int(a.bias_heads),
             int(a.before),
             int(a.after),
             cutlass::FastDivmod(a.length)};
  p.out = a.out, p.range = (float2*)a.range;
  p.sequences = {(int*)a.starts, int(a.batch), int(a.length),
                 std::min<int>(kTileTokens / a.length, kTileSequences)};
  p.first_columns[0] = a.q_offset, p.first_columns[1] = a.k_offset, p.first_columns[2] = a.v_offset;
  p.width = a.heads * C::kHeadSize, p.k_tiles = ceil_div<int>(a.k, K::kDepth);
  p.by_heads = cutlass::FastDivmod(a.heads);
  p.tile_stride = C::kCluster > 1 ? p.sequences.tiles()
                                  : std::clamp<int>(resident / a.heads, 1, p.sequences.tiles());

  CUtensorMap map_a, map_b;
  INT8CUDA_TRY(map_rows<K::kDepth>(&map_a, a.a, a.batch * a.length, a.k, K::kRows));
  INT8CUDA_TRY(map_shuffled_rows<K::kDepth>(&map_b, a.b, 3 * p.width, a.k, K::kColumns, K::kRun));
  const int64_t blocks = a.heads * p.tile_stride * C::kCluster;
  if (blocks > block_limit(C::kRange)) return "more blocks than the range has slots";
  return L::run(blocks, stream, map_a, map_b, p);
}

}  // namespace int8cuda
