// The GEMM and implicit-GEMM convolution for any GPU from Turing on, and any alignment:
// a multistage pipeline on CUTLASS's mma.sync and ldmatrix atoms. mma.py documents the config C.
#pragma once
#include <cutlass/fast_math.h>

#include "../cuda/mma.cuh"
#include "../cuda/repack.cuh"
#include "fragment_writer.cuh"

namespace int8cuda {

template <class C>
struct Mma {
  static constexpr int kDepth = 64;  // the row length of swizzled()
  static constexpr int kThreads = 32 * C::kWarpsM * C::kWarpsN;
  static constexpr int kWarpM = C::kTileM / C::kWarpsM, kWarpN = C::kTileN / C::kWarpsN;
  // A thread copies pieces of this size; at alignment 1 it assembles each from single bytes.
  static constexpr int kPiece = C::kAlignment < 4 ? 4 : C::kAlignment;
  static constexpr int kPiecesPerRow = kDepth / kPiece, kRowsPerPass = kThreads / kPiecesPerRow;
  static_assert(kWarpM % 16 == 0 && kWarpN % 16 == 0, "a warp takes whole 16 x 16 fragments");
  static_assert(C::kStages >= 2, "one stage loads while another is multiplied");
  static_assert(C::kPaddedChannels % 4 == 0, "channels are padded to whole words");

  struct Patch {
    int offset;  // of its top left corner, which may lie in the padding
    short y, x;
  };

  struct Shared {
    uint8_t a[C::kStages][C::kTileM * kDepth];
    uint8_t b[C::kStages][C::kTileN * kDepth];
    Columns<C::kTileN> columns;
    alignas(8) Patch patches[C::kConvolution ? C::kTileM : 1];
    float2 ranges[kThreads / 32];
  };

  struct Grid {
    int tiles_m, tiles_n, tiles;
    cutlass::FastDivmod by_channels, by_filter_columns;
  };

  // Rows past the end repeat the last one: their results are never stored.
  template <int kRows, int kRun>
  __device__ static void load_rows(uint8_t* to, const uint8_t* matrix, int first_row, int rows,
                                   int k, int depth) {
    const int byte = threadIdx.x % kPiecesPerRow * kPiece, at = depth + byte;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kRows, kRowsPerPass); ++pass) {
      int row = pass * kRowsPerPass + threadIdx.x / kPiecesPerRow;
      if (kRows % kRowsPerPass && row >= kRows) break;
      const uint8_t* from =
          matrix + int64_t(min(first_row + shuffled_column<kRun>(row), rows - 1)) * k;
      if constexpr (C::kAlignment >= 4) {
        copy_to_shared<kPiece>(to + swizzled(row, byte), from + (at < k ? at : 0), at < k);
      } else {
        uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) word |= at + i < k ? from[at + i] << 8 * i : 0;
        fill_shared<4>(to + swizzled(row, byte), word);
      }
    }
  }

  struct Tap {
    int y, x, offset;
    __device__ Tap() {}
    __device__ Tap(const Product& p, const Grid& grid, int at) {
      int tap, channel, row, column;
      // Past the end of K the weights are zero, so any readable byte will do.
      grid.by_channels(tap, channel, at < p.k ? at : 0);
      grid.by_filter_columns(row, column, tap);
      y = row * p.window.dilation_y, x = column * p.window.dilation_x;
      offset = (y * p.window.width + x) * p.window.channels + channel;
    }
    __device__ bool inside(const Window& w, const Patch& patch) const {
      return unsigned(patch.y + y) < w.height && unsigned(patch.x + x) < w.width;
    }
  };

  __device__ static void load_patches(uint8_t* to, const Product& p, const Grid& grid,
                                      const Patch* patches, int depth, uint32_t padding) {
    constexpr int kTaps = C::kAlignment >= 4 ? 1 : 4;
    const int byte = threadIdx.x % kPiecesPerRow * kPiece;
    Tap taps[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) taps[i] = Tap(p, grid, depth + byte + i);
#pragma unroll
    for (int pass = 0; pass < ceil_div(C::kTileM, kRowsPerPass); ++pass) {
      int row = pass * kRowsPerPass + threadIdx.x / kPiecesPerRow;
      if (C::kTileM % kRowsPerPass && row >= C::kTileM) break;
      const Patch patch = patches[row];
      if constexpr (kTaps == 1) {
        if (taps[0].inside(p.window, patch)) {
          copy_to_shared<kPiece>(to + swizzled(row, byte), p.a + (patch.offset + taps[0].offset),
                                 true);
        } else {
          fill_shared<kPiece>(to + swizzled(row, byte), padding * 0x01010101u);
        }
      } else {
        uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < kTaps; ++i)
          word |= (taps[i].inside(p.window, patch) ? p.a[patch.offset + taps[i].offset] : padding)
                  << 8 * i;
        fill_shared<4>(to + swizzled(row, byte), word);
      }
    }
  }

  __device__ static Patch locate(const Product& p, int row) {
    const Window& w = p.window;
    int line = row / w.out_width, image = line / w.out_height;
    int y = line % w.out_height * w.stride_y - w.top, x = row % w.out_width * w.stride_x - w.left;
    return {((image * w.height + y) * w.width + x) * w.channels, short(y), short(x)};
  }

  __device__ static void multiply(uint32_t (&sums)[kWarpM / 16][kWarpN / 2], const uint8_t* a_tile,
                                  const uint8_t* b_tile, int warp_row, int warp_column) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int byte = 0; byte < kDepth; byte += 32) {
      uint32_t a[kWarpM / 16][4];
#pragma unroll
      for (int i = 0; i < kWarpM / 16; ++i)
        load_matrices(a[i],
                      a_tile + swizzled(warp_row + 16 * i + lane % 16, byte + lane / 16 * 16));
#pragma unroll
      for (int j = 0; j < kWarpN / 16; ++j) {
        uint32_t b[4];
        load_matrices(b, b_tile + swizzled(warp_column + 16 * j + lane / 16 * 8 + lane % 8,
                                           byte + lane / 8 % 2 * 16));
#pragma unroll
        for (int i = 0; i < kWarpM / 16; ++i) {
          mma<typename C::A, typename C::B>(&sums[i][8 * j], a[i], b[0], b[1]);
          mma<typename C::A, typename C::B>(&sums[i][8 * j + 4], a[i], b[2], b[3]);
        }
      }
    }
  }
};

template <class C>
__global__ __launch_bounds__(Mma<C>::kThreads) void gemm_mma_kernel(
    const __grid_constant__ Product p, const __grid_constant__ typename Mma<C>::Grid grid) {
  using K = Mma<C>;
  using E = typename C::Epilogue;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename K::Shared*>(memory);
  const int warp_row = threadIdx.x / 32 / C::kWarpsN * K::kWarpM;
  const int warp_column = threadIdx.x / 32 % C::kWarpsN * K::kWarpN;
  const int steps = ceil_div(p.k, K::kDepth);
  E epilogue(p);
  await_inputs();
  const uint32_t padding = C::kConvolution ? p.padding() : 0;

  const int tiles = E::kRagged ? ceil_div(E::rows(p), C::kTileM) * grid.tiles_n : grid.tiles;
  for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
    const int band = index / grid.tiles_n, entry = band / grid.tiles_m;
    const int row = band % grid.tiles_m * C::kTileM, column = index % grid.tiles_n * C::kTileN;
    if (index != blockIdx.x) __syncthreads();
    if constexpr (C::kConvolution) {
      for (int i = threadIdx.x; i < C::kTileM; i += K::kThreads)
        shared.patches[i] = K::locate(p, min(row + i, p.m - 1));
      __syncthreads();
    }
    auto load = [&](int step) {
      if (step < steps) {
        const int stage = step % C::kStages, depth = step * K::kDepth;
        if constexpr (C::kConvolution) {
          K::load_patches(shared.a[stage], p, grid, shared.patches, depth, padding);
        } else {
          K::template load_rows<C::kTileM, 2>(shared.a[stage], p.a + int64_t(p.a_row(entry)) * p.k,
                                              row, p.m, p.k, depth);
        }
        K::template load_rows<C::kTileN, C::kRun>(
            shared.b[stage], p.b + int64_t(p.b_row(entry)) * p.k, column, p.n, p.k, depth);
      }
      commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < C::kStages - 1; ++step) load(step);

    FragmentWriter<E, K::kWarpM / 16, 16, K::kWarpN, C::kRun, C::kVector> writer(
        p, entry, row + warp_row, column + warp_column);
    for (int i = threadIdx.x; i < C::kTileN; i += K::kThreads)
      shared.columns.gather(i, p, entry, column + i);
    uint32_t sums[K::kWarpM / 16][K::kWarpN / 2] = {};
    auto multiply = [&](int first, int end, auto& into) {
#pragma unroll 1
      for (int step = first; step < end; ++step) {
        await_copies<C::kStages - 2>();
        load(step + C::kStages - 1);
        K::multiply(into, shared.a[step % C::kStages], shared.b[step % C::kStages], warp_row,
                    warp_column);
      }
    };
    if constexpr (E::kGroupScales) {
      constexpr int kSteps = kGroup / K::kDepth;
      GroupSums<K::kWarpM / 16, 16, K::kWarpN> groups(p.a_scales, p.m, p.k / kGroup, row + warp_row,
                                                      0);
#pragma unroll 1
      for (int step = 0; step < steps; step += kSteps) {
        decltype(sums) part = {};
        multiply(step, step + kSteps, part);
        groups.add(part, step + kSteps == steps);
      }
      groups.hand_over(sums);
    } else {
      multiply(0, steps, sums);
    }
    writer.write(epilogue, sums, shared.columns, warp_column);
  }
  if constexpr (E::kRange)
    epilogue.range.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x, shared.ranges);
}

template <class C>
Status gemm_mma(const Arguments& arguments, void* workspace, cudaStream_t stream) {
  using K = Mma<C>;
  Product p = Product::of<C::kConvolution>(arguments);
  if constexpr (C::kPaddedChannels > 0) {
    Window& w = p.window;
    const int64_t pixels = int64_t(w.images) * w.height * w.width, taps = w.rows * w.columns;
    Carver carver(workspace);
    Rows image{p.a, carver.take<uint32_t>(pixels * C::kPaddedChannels / 4), pixels, 0};
    Rows filter{p.b, carver.take<uint32_t>(p.n * taps * C::kPaddedChannels / 4), p.n * taps, 0};
    INT8CUDA_TRY(widen_rows<C::kPaddedChannels>(image, filter, w.channels, stream));
    p.a = (uint8_t*)image.to, p.b = (uint8_t*)filter.to;
    w.channels = C::kPaddedChannels, p.k = taps * w.channels;
  }
  typename K::Grid grid;
  grid.tiles_m = ceil_div(p.m, C::kTileM), grid.tiles_n = ceil_div(p.n, C::kTileN);
  grid.tiles = p.batch * grid.tiles_m * grid.tiles_n;
  if constexpr (C::kConvolution) {
    grid.by_channels = cutlass::FastDivmod(p.window.channels);
    grid.by_filter_columns = cutlass::FastDivmod(p.window.columns);
  }
  return Launch<gemm_mma_kernel<C>, K::kThreads, sizeof(typename K::Shared)>::run(
      std::min<int64_t>(grid.tiles, block_limit(C::Epilogue::kRange)), stream, p, grid);
}

}  // namespace int8cuda
