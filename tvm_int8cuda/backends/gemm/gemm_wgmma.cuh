// The Hopper GEMM and convolution: persistent and warp-specialized, on CUTLASS's wgmma, TMA and
// mbarrier primitives. wgmma.py documents the fields of the config C.
#pragma once
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/fast_math.h>

#include <algorithm>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "../include/parts.cuh"
#include "../include/wgmma.cuh"
#include "fragment_writer.cuh"
#include "held_mix.cuh"
#include "tensor_maps.cuh"

namespace int8cuda {

// A tail is what follows a tile's epilogue. This one only stores: see gemm_norm.cuh for another.
struct StoreTile {
  static constexpr int kConcurrentTiles = 1;  // neighbouring tiles that wait for one another
  static constexpr bool kClustered = false;   // they are a cluster; else the grid is cooperative
  static constexpr bool kKeepsValues = false;
  struct Operands {};
  struct Shared {
    __device__ void initialize() {}
  };

  __device__ StoreTile(const Product&, const Operands&, Shared&, int first_column) {}

  template <class Writer, class... Given>
  __device__ void write(Writer& writer, Given&... given) const {
    writer.write(given..., 0);
  }
};

template <class C, class Tail>
struct Wgmma {
  using E = typename C::Epilogue;
  using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
  using EmptyBarrier = cutlass::arch::ClusterBarrier;

  // Consumer warpgroups either take turns on whole tiles or share each tile by rows.
  static constexpr int kSharing = C::kPingPong ? 1 : C::kConsumers;
  static constexpr int kTurns = C::kConsumers / kSharing;
  static constexpr int kFragments = C::kTileM / kSharing / 64;
  static constexpr int kConsumerThreads = 128 * C::kConsumers;
  // Registers are handed over by whole warpgroups.
  static constexpr bool kMoveRegisters = (C::kConsumers == 2 || C::kPingPong) && C::kOccupancy == 1;
  static constexpr int kConsumerRegisters = C::kConsumers == 2 ? 232 : 160;
  static constexpr int kProducerRegisters = C::kConsumers == 2 ? 40 : 32;
  static constexpr int kResidualRegisters =
      Tail::kKeepsValues && kMoveRegisters && C::kConsumers == 2 && kFragments * C::kTileN <= 192
          ? 48
          : 32;
  // Two large sets of sums leave no room for a residual until they are one.
  static constexpr bool kFetchesLate = E::kGroupScales && kFragments * C::kTileN > 128;
  static constexpr int kThreads = kConsumerThreads + (kMoveRegisters ? 128 : 32);
  static constexpr int kBlocksPerTile = C::kMulticast * C::kSplit;
  static constexpr int kCluster = Tail::kClustered ? Tail::kConcurrentTiles : kBlocksPerTile;
  static constexpr bool kStationary = C::kHeldKTiles > 0;  // a block loads B with its first tile
  static constexpr int kDepth = C::kDepth;
  static constexpr int kStageBytes = (C::kTileM + C::kTileN) * kDepth;
  static constexpr int kPartialVectors = kFragments * C::kTileN / 8;
  // All tiles of a block lie in the same columns.
  static constexpr bool kFixedColumns =
      kStationary || E::kMixedResidual || Tail::kConcurrentTiles > 1;
  // Keep the columns' scales and biases from tile to tile. It pays where the epilogue dominates.
  static constexpr bool kHoldsColumns =
      kFixedColumns || C::kConvolution || kDepth == 64 || E::kResidual;
  static constexpr int kColumnBarrier = 1, kTurnBarrier = 4, kRangeBarrier = 7;
  static constexpr uint64_t kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  static_assert(kDepth == 64 || kDepth == 128, "a stage's row is one swizzle");
  static_assert(C::kTileM == 64 * kFragments * kSharing, "a consumer takes whole fragments");
  static_assert(C::kStages >= 2, "a stage is released one k-tile late");
  static_assert(!C::kPingPong || C::kConsumers > 1, "consumers take turns");
  static_assert(!Tail::kClustered || kBlocksPerTile == 1, "the tail has the cluster to itself");
  static_assert(!kStationary || (kBlocksPerTile == 1 && !C::kConvolution),
                "a block holds all of K");
  static_assert(C::kSplit == 1 || (C::kConsumers == 1 && C::kMulticast == 1),
                "split-K has one consumer, and the cluster to itself");
  static_assert(C::kConsumers <= 3, "each has a barrier for its columns");
  static_assert(!E::kGroupScales || kDepth == kGroup, "a stage is one group");

  // A convolution's image may lie in several tensors, each with a map of its own.
  static constexpr bool kJoined = C::kParts > 0;
  static_assert(!kJoined || (C::kConvolution && C::kSplit == 1), "parts are walked from the first");
  struct MapsOfA {
    CUtensorMap parts[kJoined ? C::kParts : 1];
  };

  struct Nothing {};
  using Mix = std::conditional_t<E::kMixedResidual, HeldMix<C::kTileN>, Nothing>;

  struct Shared : Mix {
    uint8_t a[C::kStages][C::kTileM * kDepth];
    uint8_t b[kStationary ? C::kHeldKTiles : C::kStages][C::kTileN * kDepth];
    Columns<C::kTileN> columns[C::kConsumers];
    uint4 partials[C::kSplit > 1 ? (C::kSplit - 1) * kPartialVectors * 128 : 1];
    uint64_t full[C::kStages], empty[C::kStages], reduced, mix_loaded;
    float2 ranges[4 * C::kConsumers];
    typename Tail::Shared tails[C::kConsumers];
  };

  struct Grid {
    int tiles_m, tiles_n, tiles;  // counted in clusters
    int k_tiles;                  // that one block multiplies for a tile
    int k_tiles_per_tap;
    cutlass::FastDivmod by_tiles_m, by_tiles_n;
    int part_channels[kJoined ? C::kParts : 1];
  };

  struct Tile {
    int entry, row, column;
    __device__ Tile(const Grid& grid, int index) {
      if constexpr (C::kBackwards) index = grid.tiles - 1 - index;
      int band;
      grid.by_tiles_n(band, column, index);
      grid.by_tiles_m(entry, row, band);
      row = (row * C::kMulticast + blockIdx.x % C::kMulticast) * C::kTileM;
      column *= C::kTileN;
    }
  };

  struct PipelineState {
    int stage, phase;
    __device__ explicit PipelineState(int count)
        : stage(count % C::kStages), phase(count / C::kStages % 2) {}
    __device__ void advance() {
      if (++stage == C::kStages) stage = 0, phase ^= 1;
    }
  };

  __device__ static int first_tile() { return blockIdx.x / kBlocksPerTile; }
  __device__ static int tile_stride() { return gridDim.x / kBlocksPerTile; }
  __device__ static int split_rank() { return blockIdx.x % C::kSplit; }

  // A split GEMM is short, and the kernel after the next needs its time to fetch weights.
  __device__ static void await() {
    C::kConvolution || C::kSplit > 1 ? await_inputs() : await_inputs_first();
  }

  // A block loads its first tile's weights before the row count is known, so that tile always runs.
  __device__ static int live_tiles(const Product& p, const Grid& grid) {
    if constexpr (!E::kRagged) return grid.tiles;
    return max(ceil_div(E::rows(p), C::kTileM * C::kMulticast) * grid.tiles_n, tile_stride());
  }

  struct Producer {
    const CUtensorMap *map_a, *map_b;
    const Product& p;
    const Grid& grid;
    Shared& shared;

    // A position along K. Past a tap's last channel A reads zeros, so B may run on into the next
    // tap.
    struct Position {
      int depth, channel, tap_x, tap_y, part;
    };

    __device__ Position first_position() const {
      const int k_tile = split_rank() * grid.k_tiles;
      if constexpr (!C::kConvolution) return {k_tile * kDepth};
      const int tap = k_tile / grid.k_tiles_per_tap,
                channel = k_tile % grid.k_tiles_per_tap * kDepth;
      return {tap * p.window.channels + channel, channel, tap % p.window.columns,
              tap / p.window.columns};
    }

    __device__ void advance(Position& at) const {
      at.depth += kDepth;
      const int channels = kJoined ? grid.part_channels[at.part] : p.window.channels;
      if (!C::kConvolution || (at.channel += kDepth) < channels) return;
      at.depth -= at.channel - channels, at.channel = 0;
      if (kJoined && ++at.part < C::kParts) return;
      at.part = 0;
      if (++at.tap_x == p.window.columns) at.tap_x = 0, ++at.tap_y;
    }

    // Where a tile's first patch starts: x, y and the image.
    __device__ int3 corner(const Tile& tile) const {
      if constexpr (!C::kConvolution) return {};
      const Window& w = p.window;
      const int line = tile.row / w.out_width;
      return {tile.row % w.out_width * w.stride_x - w.left,
              line % w.out_height * w.stride_y - w.top, line / w.out_height};
    }

    __device__ void load_a(const Tile& tile, int3 corner, const Position& at, int stage) const {
      if constexpr (C::kConvolution) {
        cute::SM90_TMA_LOAD_IM2COL_4D::copy(
            map_a + at.part, &shared.full[stage], shared.a[stage], at.channel, corner.x, corner.y,
            corner.z, at.tap_x * p.window.dilation_x, at.tap_y * p.window.dilation_y);
      } else {
        cute::SM90_TMA_LOAD_2D::copy(map_a, &shared.full[stage], kHint, shared.a[stage], at.depth,
                                     p.a_row(tile.entry) + tile.row);
      }
    }

    // With multicast, each block of the cluster fetches its share of B for all of them.
    __device__ void load_b(const Tile& tile, int depth, int stage) const {
      constexpr uint16_t kEveryone = (1 << C::kMulticast) - 1;
      int share = blockIdx.x % C::kMulticast * (C::kTileN / C::kMulticast);
      int row = p.b_row(tile.entry) + tile.column + share, group = row / (4 * C::kRun);
      uint8_t* to = shared.b[kStationary ? depth / kDepth : stage] + share * kDepth;
      uint64_t* full = &shared.full[stage];
      FullBarrier::arrive_and_expect_tx(full, kStageBytes);
      if constexpr (C::kRun == 2 && C::kMulticast == 1) {
        cute::SM90_TMA_LOAD_2D::copy(map_b, full, kHint, to, depth, row);
      } else if constexpr (C::kRun == 2) {
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map_b, full, kEveryone, kHint, to, depth, row);
      } else if constexpr (C::kMulticast == 1) {
        cute::SM90_TMA_LOAD_5D::copy(map_b, full, kHint, to, depth, 0, 0, 0, group);
      } else {
        cute::SM90_TMA_LOAD_MULTICAST_5D::copy(map_b, full, kEveryone, kHint, to, depth, 0, 0, 0,
                                               group);
      }
    }

    __device__ void run() const {
      const Position first = first_position();
      Tile tile(grid, first_tile());
      int3 origin = corner(tile);
      // Weights do not depend on the kernel before, so they are fetched while it still runs.
      int early = 0;
      if constexpr (C::kConstantB) {
        Position at = first;
#pragma unroll 1
        for (; early < min(C::kStages, grid.k_tiles); ++early, advance(at))
          load_b(tile, at.depth, early);
        if constexpr (C::kRun > 2 && C::kMulticast == 1) {
          const int group = (p.b_row(tile.entry) + tile.column) / (4 * C::kRun);
#pragma unroll 1
          for (int k_tile = early; k_tile < grid.k_tiles && tile.row == 0; ++k_tile, advance(at))
            cute::SM90_TMA_LOAD_5D::PREFETCH::copy(map_b, at.depth, 0, 0, 0, group);
        }
      }
      await();
      const int tiles = live_tiles(p, grid);
      PipelineState state(0);
      for (int index = first_tile();;) {
        Position at = first;
#pragma unroll 1
        for (int k_tile = 0; k_tile < grid.k_tiles; ++k_tile, state.advance(), advance(at)) {
          if (early > 0) {
            --early;
          } else {
            EmptyBarrier::wait(&shared.empty[state.stage], state.phase ^ 1);
            if (kStationary && index != first_tile()) {
              FullBarrier::arrive_and_expect_tx(&shared.full[state.stage], C::kTileM * kDepth);
            } else {
              load_b(tile, at.depth, state.stage);
            }
          }
          load_a(tile, origin, at, state.stage);
        }
        if ((index += tile_stride()) >= tiles) break;
        tile = Tile(grid, index), origin = corner(tile);
      }
      // The other block's consumers still signal these barriers, so do not exit before them.
      if constexpr (C::kMulticast > 1) {
        for (int i = 0; i < C::kStages; ++i, state.advance())
          EmptyBarrier::wait(&shared.empty[state.stage], state.phase ^ 1);
      }
    }
  };

  using Sum = std::conditional_t<C::kElementBytes == 1, uint32_t, float>;
  using Sums = Sum[kFragments][C::kTileN / 2];
  using Bits = uint32_t[kFragments][C::kTileN / 2];

  template <size_t... I>
  __device__ static void multiply(uint64_t a, uint64_t b, Sum* sums, bool accumulate,
                                  std::index_sequence<I...>) {
    C::Atom::fma(a, b, sums[I]..., cute::SM90::GMMA::ScaleOut(accumulate));
  }

  __device__ static void multiply_stage(Shared& shared, PipelineState state, int k_tile,
                                        int first_row, Sums& sums, bool accumulate) {
    FullBarrier::wait(&shared.full[state.stage], state.phase);
    uint64_t a = smem_descriptor<kDepth>(shared.a[state.stage] + first_row * kDepth);
    uint64_t b = smem_descriptor<kDepth>(shared.b[kStationary ? k_tile : state.stage]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kDepth / 32; ++k)
#pragma unroll
      for (int f = 0; f < kFragments; ++f)
        multiply(a + (f * 64 * kDepth + k * 32) / 16, b + k * 32 / 16, sums[f], accumulate || k > 0,
                 std::make_index_sequence<C::kTileN / 2>());
    cute::warpgroup_commit_batch();
  }

  __device__ static void release(Shared& shared, int stage) {
    int lane = threadIdx.x % 32;
    if constexpr (C::kMulticast > 1) {
      EmptyBarrier::arrive(&shared.empty[stage], lane, lane < C::kMulticast);
    } else if (lane == 0) {
      EmptyBarrier::arrive(&shared.empty[stage]);
    }
  }

  __device__ static void await_turn(int group) { sync_group(kTurnBarrier + group, 256); }
  __device__ static void give_turn(int group) {
    asm volatile("bar.arrive %0, 256;" ::"r"(kTurnBarrier + group) : "memory");
  }

  __device__ static void add(uint32_t& sum, uint32_t part) {
    sum =
        E::kFloatSums ? __float_as_uint(__uint_as_float(sum) + __uint_as_float(part)) : sum + part;
  }

  // Adds the cluster's partial sums up in its first block. Returns whether this is that block.
  __device__ static bool reduce(Shared& shared, Bits& sums) {
    uint32_t* flat = &sums[0][0];
    if (split_rank() > 0) {
      uint4* mine = shared.partials + (split_rank() - 1) * kPartialVectors * 128 + threadIdx.x;
      uint32_t to = cute::set_block_rank(cute::cast_smem_ptr_to_uint(mine), 0);
      uint32_t barrier = cute::set_block_rank(cute::cast_smem_ptr_to_uint(&shared.reduced), 0);
#pragma unroll
      for (int v = 0; v < kPartialVectors; ++v) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::
                "r"(to + v * 128 * 16),
            "r"(flat[4 * v]), "r"(flat[4 * v + 1]), "r"(flat[4 * v + 2]), "r"(flat[4 * v + 3]),
            "r"(barrier)
            : "memory");
      }
      return false;
    }
    FullBarrier::wait(&shared.reduced, 0);
#pragma unroll
    for (int i = 0; i < (C::kSplit - 1) * kPartialVectors; ++i) {
      uint4 part = shared.partials[i * 128 + threadIdx.x];
      uint32_t* sum = flat + i % kPartialVectors * 4;
      add(sum[0], part.x), add(sum[1], part.y), add(sum[2], part.z), add(sum[3], part.w);
    }
    return true;
  }

  // With little to multiply, a consumer would otherwise spend its time waiting for memory.
  __device__ static void prefetch_residual(const Product& p, const Tile& tile, int first_row) {
    using Residual = typename E::Residual;
    constexpr int kLine = 128 / sizeof(Residual), kLines = ceil_div(C::kTileN, kLine);
    const Residual* residual = static_cast<const Residual*>(p.residual) + E::kResidualFirst;
    const int width = E::kResidualWidth ? E::kResidualWidth : p.n;
#pragma unroll
    for (int first = 0; first < 64 * kFragments * kLines; first += 128) {
      const int i = first + threadIdx.x % 128;
      const int row = tile.row + first_row + i / kLines, column = tile.column + i % kLines * kLine;
      if (i < 64 * kFragments * kLines && row < p.m && column < p.n)
        prefetch_to_l2(residual + int64_t(tile.entry * p.m + row) * width + column);
    }
  }

  __device__ static void consume(const Product& p, const typename Tail::Operands& tail_operands,
                                 const Grid& grid, Shared& shared, int group) {
    const int thread = threadIdx.x % 128, turn = C::kPingPong ? group : 0;
    const int first_row = C::kPingPong ? 0 : group * kFragments * 64;
    E epilogue(p);
    Tail tail(p, tail_operands, shared.tails[group], Tile(grid, first_tile()).column);
    for (int i = thread; i < C::kTileN; i += 128)
      prefetch_column(p, Tile(grid, first_tile()).column + i);
    if constexpr (E::kMixedResidual) {
      if (split_rank() == 0)
        shared.template fetch<kConsumerThreads>(p, Tile(grid, first_tile()).column,
                                                &shared.mix_loaded);
    }
    const auto gather = [&](const Tile& tile) {
      for (int i = thread; i < C::kTileN; i += 128)
        E::gather(shared.columns[group], i, p, tile.entry, tile.column + i);
    };
    await();
    const int tiles = live_tiles(p, grid);
    // While the count of rows is still on its way.
    if constexpr (E::kRagged) gather(Tile(grid, first_tile() + turn * tile_stride()));

    int held_columns = -1;  // their first row of B
    for (int nth = turn, index; (index = first_tile() + nth * tile_stride()) < tiles;
         nth += kTurns) {
      Tile tile(grid, index);
      const int warp_row = tile.row + first_row + thread / 32 * 16;
      const int columns = p.b_row(tile.entry) + tile.column;
      const bool gathers = !kHoldsColumns || columns != held_columns;
      held_columns = columns;
      if (gathers && nth >= kTurns) sync_group(kColumnBarrier + group, 128);
      FragmentWriter<E, kFragments, 64, C::kTileN, C::kRun, C::kVector, SpacedRows<64>,
                     C::kWholeTiles, kResidualRegisters>
          writer(p, tile.entry, warp_row, tile.column, !kFetchesLate);
      if (gathers && !(E::kRagged && nth < kTurns)) gather(tile);
      if (const int next = index + kTurns * tile_stride(); E::kResidual && next < tiles)
        prefetch_residual(p, Tile(grid, next), first_row);

      Sums sums;
      // Uninitialized sums would stay live across iterations, and take the tail's registers.
      if constexpr (E::kOutScales || E::kMixedResidual || Tail::kKeepsValues)
        memset(sums, 0, sizeof sums), fence_operands(sums);
      if (C::kPingPong && nth > 0) await_turn(group);
      PipelineState state(nth * grid.k_tiles);
      const auto pass_turn = [&] {
        if (C::kPingPong && index + tile_stride() < tiles)
          give_turn(group + 1 < kTurns ? group + 1 : 0);
      };
      if constexpr (E::kGroupScales) {
        GroupSums<kFragments, 64, C::kTileN> groups(p.a_scales, p.m, p.k / kGroup, warp_row,
                                                    split_rank() * grid.k_tiles);
#pragma unroll 1
        for (int k_tile = 0; k_tile < grid.k_tiles; ++k_tile, state.advance()) {
          fence_operands(sums);
          multiply_stage(shared, state, k_tile, first_row, sums, false);
          cute::warpgroup_wait<0>();
          fence_operands(sums);
          release(shared, state.stage);
          groups.add(sums);
        }
        pass_turn();
        groups.copy_totals(sums);
        if constexpr (kFetchesLate) writer.fetch_ahead();
      } else {
        int previous = 0;
        fence_operands(sums);
#pragma unroll 1
        for (int k_tile = 0; k_tile < grid.k_tiles; ++k_tile, state.advance()) {
          multiply_stage(shared, state, k_tile, first_row, sums, k_tile > 0);
          cute::warpgroup_wait<1>();
          if (k_tile > 0) release(shared, previous);
          previous = state.stage;
        }
        pass_turn();
        cute::warpgroup_wait<0>();
        fence_operands(sums);
        release(shared, previous);
      }

      Bits& bits = reinterpret_cast<Bits&>(sums);
      if constexpr (C::kSplit > 1) {
        if (!reduce(shared, bits)) return;
      }
      if (gathers) sync_group(kColumnBarrier + group, 128);
      if constexpr (E::kMixedResidual) {
        FullBarrier::wait(&shared.mix_loaded, 0);
        cutlass::arch::fence_view_async_shared();
        float mixed[kFragments][C::kTileN / 2];
        writer.mix(mixed, static_cast<const Mix&>(shared), bits, shared.columns[group], 0);
        cute::warpgroup_wait<0>();
        fence_operands(mixed);
        tail.write(writer, epilogue, mixed, shared.columns[group]);
      } else {
        tail.write(writer, epilogue, bits, shared.columns[group]);
      }
    }
    if constexpr (E::kMixedResidual) await_own_copies<0>();  // a consumer may have had no tile
    if constexpr (E::kRange) {
      epilogue.output.template publish<kConsumerThreads>(
          p.range, blockIdx.x / C::kSplit, gridDim.x / C::kSplit, shared.ranges, kRangeBarrier);
    }
  }

  __device__ static void initialize(Shared& shared) {
    if (threadIdx.x == 0) {
#pragma unroll
      for (int stage = 0; stage < C::kStages; ++stage) {
        FullBarrier::init(&shared.full[stage], 1);
        EmptyBarrier::init(&shared.empty[stage], 4 * kSharing * C::kMulticast);
      }
      if constexpr (E::kMixedResidual) FullBarrier::init(&shared.mix_loaded, kConsumerThreads);
      if constexpr (C::kSplit > 1) {
        FullBarrier::init(&shared.reduced, 1);
        FullBarrier::arrive_and_expect_tx(&shared.reduced, sizeof(shared.partials));
      }
      for (auto& tail : shared.tails) tail.initialize();
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    if constexpr (kCluster > 1) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }
};

template <class C, class Tail>
__global__ __launch_bounds__(Wgmma<C, Tail>::kThreads, C::kOccupancy) void gemm_wgmma_kernel(
    const __grid_constant__ typename Wgmma<C, Tail>::MapsOfA maps_a,
    const __grid_constant__ CUtensorMap map_b, const __grid_constant__ Product p,
    const __grid_constant__ typename Wgmma<C, Tail>::Grid grid,
    const __grid_constant__ typename Tail::Operands tail_operands) {
  using K = Wgmma<C, Tail>;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename K::Shared*>(memory);
  // Through a shuffle, so that the compiler knows that it is the same across a warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == K::kConsumerThreads) {
    for (const CUtensorMap& map : maps_a.parts) cute::prefetch_tma_descriptor(&map);
    cute::prefetch_tma_descriptor(&map_b);
  }
  K::initialize(shared);
  if (warp >= 4 * C::kConsumers) {
    if constexpr (K::kMoveRegisters) cutlass::arch::warpgroup_reg_dealloc<K::kProducerRegisters>();
    if (warp == 4 * C::kConsumers && cute::elect_one_sync())
      typename K::Producer{maps_a.parts, &map_b, p, grid, shared}.run();
  } else {
    if constexpr (K::kMoveRegisters) cutlass::arch::warpgroup_reg_alloc<K::kConsumerRegisters>();
    K::consume(p, tail_operands, grid, shared, warp / 4);
  }
}

template <class C, class Tail, int kSharedBytes>
Status launch_wgmma(const Arguments& arguments, const typename Tail::Operands& tail_operands,
                    Stream stream) {
  using K = Wgmma<C, Tail>;
  using L = Launch<gemm_wgmma_kernel<C, Tail>, K::kThreads, sizeof(typename K::Shared),
                   kSharedBytes, K::kCluster>;
  const Product p = Product::of<C::kConvolution, C::kElementBytes>(arguments);
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));

  typename K::Grid grid;
  grid.tiles_m = ceil_div(p.m, C::kTileM * C::kMulticast);
  grid.tiles_n = ceil_div(p.n, C::kTileN);
  grid.tiles = p.batch * grid.tiles_m * grid.tiles_n;
  grid.by_tiles_m = cutlass::FastDivmod(std::max(grid.tiles_m, 1));
  grid.by_tiles_n = cutlass::FastDivmod(std::max(grid.tiles_n, 1));
  typename K::MapsOfA maps_a;
  const Window& w = p.window;
  if constexpr (K::kJoined) {
    const auto image = C::Parts::of(arguments);
    Status failure = nullptr;
    grid.k_tiles_per_tap = 0;
    C::Parts::each([&](auto part, int i, int) {
      grid.part_channels[i] = part.kChannels;
      grid.k_tiles_per_tap += ceil_div(part.kChannels, C::kDepth);
      failure = failure ? failure
                        : map_patches<C::kDepth>(maps_a.parts + i, image.data[i], w, C::kTileM,
                                                 part.kChannels, part.kWidth);
    });
    INT8CUDA_TRY(failure);
  } else {
    grid.k_tiles_per_tap = ceil_div(C::kConvolution ? w.channels : p.k, C::kDepth);
    INT8CUDA_TRY(
        C::kConvolution
            ? map_patches<C::kDepth>(maps_a.parts, p.a, w, C::kTileM, w.channels, w.channels)
            : map_rows<C::kDepth>(maps_a.parts, p.a, p.a_rows(), p.k, C::kTileM));
  }
  grid.k_tiles = grid.k_tiles_per_tap * (C::kConvolution ? p.window.rows * p.window.columns : 1);
  if (grid.k_tiles % C::kSplit) return "split-K does not divide K";
  grid.k_tiles /= C::kSplit;

  const int limit = block_limit(C::Epilogue::kRange) / C::kMulticast;
  int clusters = std::min({grid.tiles, resident / K::kBlocksPerTile, limit});
  if constexpr (K::kFixedColumns) {
    if (grid.tiles_n > limit) return "too many columns for a block to keep its own";
    clusters = std::min(std::max(clusters / grid.tiles_n, 1) * grid.tiles_n, grid.tiles);
  }
  if constexpr (C::kSplit > 1) {
    if (grid.tiles > limit) return "too many tiles for split-K";
    clusters = grid.tiles;
  }

  CUtensorMap map_b;
  constexpr int kShare = C::kTileN / C::kMulticast;
  INT8CUDA_TRY(C::kRun == 2
                   ? map_rows<C::kDepth>(&map_b, p.b, p.b_rows(), p.k, kShare)
                   : map_shuffled_rows<C::kDepth>(&map_b, p.b, p.b_rows(), p.k, kShare, C::kRun));
  const int blocks = clusters * K::kBlocksPerTile;
  if constexpr (Tail::kConcurrentTiles > 1 && !Tail::kClustered) {
    if (blocks <= resident)
      return L::template run<true>(blocks, stream, maps_a, map_b, p, grid, tail_operands);
    // This GPU cannot hold them all at once. After a first pass, the second has nothing to wait
    // for.
    INT8CUDA_TRY(L::run(blocks, stream, maps_a, map_b, p, grid, tail_operands.for_first_pass()));
  }
  return L::run(blocks, stream, maps_a, map_b, p, grid, tail_operands);
}

template <class C, int kSharedBytes>
Status gemm_wgmma(const Arguments& arguments, void*, Stream stream) {
  return launch_wgmma<C, StoreTile, kSharedBytes>(arguments, {}, stream);
}

}  // namespace int8cuda
