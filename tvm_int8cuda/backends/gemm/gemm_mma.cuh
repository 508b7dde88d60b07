// The GEMM and implicit-GEMM convolution for any GPU from Turing on, and any alignment:
// a multistage pipeline on CUTLASS's mma.sync and ldmatrix atoms. mma.py documents the config C.
#pragma once
#include <cutlass/fast_math.h>

#include "../include/repack.cuh"
#include "fragment_writer.cuh"
#include "warp_product.cuh"

namespace int8cuda {

template <class C>
struct Mma {
  static constexpr int kDepth = C::kDepth, kSlices = kDepth / kSliceBytes;
  static constexpr int kThreads = 32 * C::kWarpsM * C::kWarpsN;
  static constexpr int kWarpM = C::kTileM / C::kWarpsM, kWarpN = C::kTileN / C::kWarpsN;
  // A thread copies this much at a time; at alignment 1 it assembles that from single bytes.
  static constexpr int kCopyBytes = C::kAlignment < 4 ? 4 : C::kAlignment;
  static constexpr int kCopiesPerRow = kDepth / kCopyBytes, kRowsPerPass = kThreads / kCopiesPerRow;
  using WarpSlice = Slice<typename C::A, typename C::B, kWarpM, kWarpN, kDepth>;
  using Sum = std::conditional_t<sizeof(typename C::A) == 1, uint32_t, float>;
  using Sums = Sum[kWarpM / 16][kWarpN / 2];
  using Bits = uint32_t[kWarpM / 16][kWarpN / 2];
  static_assert(kWarpM % 16 == 0 && kWarpN % 16 == 0, "a warp takes whole 16 x 16 fragments");
  static_assert(C::kStages >= 2, "one stage loads while another is multiplied");
  static_assert(C::kPaddedChannels % 4 == 0, "channels are padded to whole words");

  struct Patch {
    int offset;  // of its top left corner, which may lie in the padding
    int y, x;
  };

  struct Shared {
    // The epilogue reuses the stages. In 99 KiB, this leaves room for one more stage or block.
    union {
      struct {
        uint8_t a[C::kStages][C::kTileM * kDepth];
        uint8_t b[C::kStages][C::kTileN * kDepth];
      };
      struct {
        Columns<C::kTileN> columns;
        float2 ranges[kThreads / 32];
      };
    };
    Patch patches[C::kConvolution ? C::kTileM : 1];
  };

  // A thread's share of a tile's columns, which waits in registers while the stages are in use.
  struct HeldColumns {
    static constexpr int kCount = ceil_div(C::kTileN, kThreads);
    Columns<1> held[kCount];

    __device__ HeldColumns(const Product& p, int entry, int first) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        C::Epilogue::gather(held[i], 0, p, entry,
                            first + min(i * kThreads + int(threadIdx.x), C::kTileN - 1));
    }

    __device__ void share(Columns<C::kTileN>& columns) const {
      using E = typename C::Epilogue;
      await_copies<0>();
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int at = i * kThreads + threadIdx.x;
        if (at >= C::kTileN) break;
        columns.scale[at] = held[i].scale[0], columns.bias[at] = held[i].bias[0];
        if constexpr (E::kGain) columns.gain[at] = held[i].gain[0];
        if constexpr (E::kOffset) columns.offset[at] = held[i].offset[0];
        if constexpr (E::kRowTerm) columns.zero[at] = held[i].zero[0];
      }
      __syncthreads();
    }
  };

  struct Grid {
    int tiles_m, tiles_n, tiles;
    cutlass::FastDivmod by_channels, by_filter_columns;
  };

  // Rows past the end are never stored. They load distinct earlier rows, and not all the last
  // one, as L2 is slow when many threads read the same row.
  template <int kRows, int kRun>
  __device__ static void load_rows(uint8_t* to, const uint8_t* matrix, int first_row, int rows,
                                   int k, int depth) {
    const int byte = threadIdx.x % kCopiesPerRow * kCopyBytes, at = depth + byte;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kRows, kRowsPerPass); ++pass) {
      int row = pass * kRowsPerPass + threadIdx.x / kCopiesPerRow;
      if (kRows % kRowsPerPass && row >= kRows) break;
      const int wanted = first_row + shuffled_column<kRun>(row);
      const uint8_t* from = matrix + int64_t(max(rows - 1 - abs(rows - 1 - wanted), 0)) * k;
      if constexpr (C::kAlignment >= 4) {
        copy_to_shared<kCopyBytes>(to + swizzled<kDepth>(row, byte), from + (at < k ? at : 0),
                                   at < k);
      } else {
        uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) word |= at + i < k ? from[at + i] << 8 * i : 0;
        fill_shared<4>(to + swizzled<kDepth>(row, byte), word);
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
    const int byte = threadIdx.x % kCopiesPerRow * kCopyBytes;
    Tap taps[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) taps[i] = Tap(p, grid, depth + byte + i);
#pragma unroll
    for (int pass = 0; pass < ceil_div(C::kTileM, kRowsPerPass); ++pass) {
      int row = pass * kRowsPerPass + threadIdx.x / kCopiesPerRow;
      if (C::kTileM % kRowsPerPass && row >= C::kTileM) break;
      const Patch patch = patches[row];
      if constexpr (kTaps == 1) {
        if (taps[0].inside(p.window, patch)) {
          copy_to_shared<kCopyBytes>(to + swizzled<kDepth>(row, byte),
                                     p.a + (patch.offset + taps[0].offset), true);
        } else {
          fill_shared<kCopyBytes>(to + swizzled<kDepth>(row, byte), padding * 0x01010101u);
        }
      } else {
        uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < kTaps; ++i)
          word |= (taps[i].inside(p.window, patch) ? p.a[patch.offset + taps[i].offset] : padding)
                  << 8 * i;
        fill_shared<4>(to + swizzled<kDepth>(row, byte), word);
      }
    }
  }

  __device__ static Patch locate(const Product& p, int row, int first_channel) {
    const Window& w = p.window;
    int line = row / w.out_width, image = line / w.out_height;
    int y = line % w.out_height * w.stride_y - w.top, x = row % w.out_width * w.stride_x - w.left;
    return {((image * w.height + y) * w.width + x) * w.channels + first_channel, y, x};
  }

  // Runs down K. `load` starts the copies of one k-tile into one stage.
  template <class Load>
  struct Pipeline {
    const Load& load;
    const uint8_t *a, *b;  // the warp's rows in the first stage
    int reading = 0, writing = C::kStages - 1;
    WarpSlice slices[1 + C::kReadAhead];

    __device__ void read(WarpSlice& slice, int nth) const {
      slice.read(a + reading * C::kTileM * kDepth, b + reading * C::kTileN * kDepth,
                 nth * kSliceBytes);
    }

    __device__ void advance() {
      writing = reading;
      if (++reading == C::kStages) reading = 0;
    }

    __device__ void fill() const {
#pragma unroll 1
      for (int k_tile = 0; k_tile < C::kStages - 1; ++k_tile) load(k_tile, k_tile);
    }

    __device__ void start() {
      if constexpr (C::kReadAhead) await_copies<C::kStages - 2>(), read(slices[0], 0);
    }

    __device__ void multiply(Sums& sums, int first, int end) {
#pragma unroll 1
      for (int k_tile = first; k_tile < end; ++k_tile) {
        if constexpr (C::kReadAhead) {
          // The barrier comes before a k-tile's last slice, whose products hide the next reads.
#pragma unroll
          for (int nth = 0; nth < kSlices; ++nth) {
            if (nth == kSlices - 1) await_copies<C::kStages - 2>(), advance();
            read(slices[(nth + 1) % 2], (nth + 1) % kSlices);
            if (nth == 0) load(k_tile + C::kStages - 1, writing);
            slices[nth % 2].multiply(sums);
          }
        } else {
          await_copies<C::kStages - 2>();
          load(k_tile + C::kStages - 1, writing);
#pragma unroll
          for (int nth = 0; nth < kSlices; ++nth) read(slices[0], nth), slices[0].multiply(sums);
          advance();
        }
      }
    }
  };
};

template <class C>
__global__ __launch_bounds__(Mma<C>::kThreads,
                             C::kOccupancy) void gemm_mma_kernel(const __grid_constant__ Product p,
                                                                 const __grid_constant__
                                                                 typename Mma<C>::Grid grid) {
  using K = Mma<C>;
  using E = typename C::Epilogue;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename K::Shared*>(memory);
  const int warp_row = threadIdx.x / 32 / C::kWarpsN * K::kWarpM;
  const int warp_column = threadIdx.x / 32 % C::kWarpsN * K::kWarpN;
  const int k_tiles = ceil_div(p.k, K::kDepth);
  E epilogue(p);
  await_inputs();
  const uint32_t padding = C::kConvolution ? p.padding() : 0;

  const int tiles = E::kRagged ? ceil_div(E::rows(p), C::kTileM) * grid.tiles_n : grid.tiles;
  for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
    const int band = index / grid.tiles_n, entry = band / grid.tiles_m;
    const int row = band % grid.tiles_m * C::kTileM, column = index % grid.tiles_n * C::kTileN;
    if (index != blockIdx.x) __syncthreads();
    if constexpr (C::kConvolution) {
      const int group = C::kGroups > 1 ? column / (p.n / C::kGroups) : 0;
      for (int i = threadIdx.x; i < C::kTileM; i += K::kThreads)
        shared.patches[i] = K::locate(p, min(row + i, p.m - 1), group * grid.by_channels.divisor);
      __syncthreads();
    }
    const auto load = [&](int k_tile, int stage) {
      // Past the end a GEMM copies zeros: with no branch, copies and products can interleave.
      if ((C::kReadAhead && !C::kConvolution) || k_tile < k_tiles) {
        const int depth = k_tile * K::kDepth;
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
    typename K::template Pipeline<decltype(load)> pipeline{load, shared.a[0] + warp_row * K::kDepth,
                                                           shared.b[0] + warp_column * K::kDepth};
    pipeline.fill();

    FragmentWriter<E, K::kWarpM / 16, 16, K::kWarpN, C::kRun, C::kVector> writer(
        p, entry, row + warp_row, column + warp_column);
    const WarpMix<K::kWarpN / kMixBlock> mix(p.mix, column + warp_column, p.n);
    if constexpr (E::kMixedResidual) mix.prefetch();
    const typename K::HeldColumns columns(p, entry, column);
    typename K::Sums sums = {};
    pipeline.start();
    if constexpr (E::kGroupScales) {
      constexpr int kGroupKTiles = kGroup / K::kDepth;
      GroupSums<K::kWarpM / 16, 16, K::kWarpN> groups(p.a_scales, p.m, p.k / kGroup, row + warp_row,
                                                      0);
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles; k_tile += kGroupKTiles) {
        decltype(sums) part = {};
        pipeline.multiply(part, k_tile, k_tile + kGroupKTiles);
        groups.add(part);
      }
      groups.copy_totals(sums);
    } else {
      pipeline.multiply(sums, 0, k_tiles);
    }
    columns.share(shared.columns);
    const auto& bits = reinterpret_cast<typename K::Bits&>(sums);
    if constexpr (E::kMixedResidual) {
      float mixed[K::kWarpM / 16][K::kWarpN / 2];
      writer.mix(mixed, mix, bits, shared.columns, warp_column);
      writer.write(epilogue, mixed, shared.columns, warp_column);
    } else {
      writer.write(epilogue, bits, shared.columns, warp_column);
    }
  }
  if constexpr (E::kRange)
    epilogue.output.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x, shared.ranges);
}

template <class C, int kSharedBytes>
Status gemm_mma(const Arguments& arguments, void* workspace, Stream stream) {
  using K = Mma<C>;
  Product p = Product::of<C::kConvolution, sizeof(typename C::A)>(arguments);
  if constexpr (C::kPaddedChannels > 0) {
    Window& w = p.window;
    const int64_t pixels = int64_t(w.images) * w.height * w.width, taps = w.rows * w.columns;
    BumpAllocator allocator(workspace);
    Rows image{p.a, allocator.take<uint32_t>(pixels * C::kPaddedChannels / 4), pixels, 0};
    Rows filter{p.b, allocator.take<uint32_t>(p.n * taps * C::kPaddedChannels / 4), p.n * taps, 0};
    INT8CUDA_TRY(widen_rows<C::kPaddedChannels>(image, filter, w.channels, stream));
    p.a = (uint8_t*)image.to, p.b = (uint8_t*)filter.to;
    w.channels = C::kPaddedChannels, p.k = taps * w.channels;
  }
  typename K::Grid grid;
  grid.tiles_m = ceil_div(p.m, C::kTileM), grid.tiles_n = ceil_div(p.n, C::kTileN);
  grid.tiles = p.batch * grid.tiles_m * grid.tiles_n;
  if constexpr (C::kConvolution) {
    grid.by_channels = cutlass::FastDivmod(p.window.channels / C::kGroups);
    grid.by_filter_columns = cutlass::FastDivmod(p.window.columns);
  }
  return Launch<gemm_mma_kernel<C>, K::kThreads, sizeof(typename K::Shared), kSharedBytes>::run(
      std::min<int64_t>(grid.tiles, block_limit(C::Epilogue::kRange)), stream, p, grid);
}

}  // namespace int8cuda
