// A convolution of up to four channels, as a network's first layer is. direct.py documents C.
//
// In the staged image a pixel is one word, which is just what a lane gives mma.sync. So the patches
// are never assembled: each lane reads its pixels through L1, straight into the operand.
#pragma once
#include <cutlass/fast_math.h>

#include <algorithm>

#include "../include/mma.cuh"
#include "../include/stage_image.cuh"
#include "../gemm/fragment_writer.cuh"

namespace int8cuda {

template <class C>
struct Direct {
  static constexpr int kThreads = 32 * C::kWarps, kWarpRows = 16 * C::kFragments;
  static constexpr int kPairs = C::kTileN / 16;  // of 8-column fragments
  static_assert(C::kTileN % 16 == 0, "a lane loads two fragments of filters at a time");
  static_assert(C::kKTiles <= 8, "a lane holds all of its pixels at once");

  struct Shared {
    uint4 filters[C::kKTiles][kPairs][32];  // as each lane's operands; a k-tile is eight taps
    Columns<C::kTileN> columns;
    float2 ranges[C::kWarps];
  };

  struct Image {
    const uint32_t* pixels;
    int height, width;
    cutlass::FastDivmod by_out_width, by_out_height;
  };

  __device__ static void load_filters(Shared& shared, const Product& p, int first_column) {
    const int channels = p.window.channels, taps = p.window.rows * p.window.columns;
#pragma unroll 7
    for (int i = threadIdx.x; i < C::kKTiles * kPairs * 128; i += kThreads) {
      const int part = i % 4, lane = i / 4 % 32, pair = i / 128 % kPairs, k_tile = i / 128 / kPairs;
      const int tap = 8 * k_tile + part % 2 * 4 + lane % 4;
      const int column =
          first_column + shuffled_column<C::kRun>(16 * pair + part / 2 * 8 + lane / 4);
      uint32_t word = 0;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (tap < taps && column < p.n && c < channels)
          word |= p.b[column * p.k + tap * channels + c] << 8 * c;
      }
      reinterpret_cast<uint32_t*>(shared.filters)[i] = word;
    }
  }

  // From a patch's corner. Past the last tap the weights are zero, so any pixel will do.
  __device__ static unsigned tap_offset(const Window& w, const Image& image, int tap) {
    if (tap >= w.rows * w.columns) return 0;
    return tap / w.columns * w.dilation_y * image.width + tap % w.columns * w.dilation_x;
  }

  __device__ static const uint32_t* corner(const Product& p, const Image& image, int row) {
    int line, x, entry, y;
    image.by_out_width(line, x, min(row, p.m - 1));
    image.by_out_height(entry, y, line);
    return image.pixels + (int64_t(entry) * image.height + y * p.window.stride_y) * image.width +
           x * p.window.stride_x;
  }
};

template <class C>
__global__ __launch_bounds__(Direct<C>::kThreads, C::kOccupancy) void conv_direct_kernel(
    const __grid_constant__ Product p, const __grid_constant__ typename Direct<C>::Image image,
    int tiles_n) {
  using K = Direct<C>;
  using E = typename C::Epilogue;
  __shared__ typename K::Shared shared;
  const int lane = threadIdx.x % 32, column = blockIdx.x % tiles_n * C::kTileN;
  E epilogue(p);
  unsigned taps[C::kKTiles][2];
#pragma unroll
  for (int i = 0; i < 2 * C::kKTiles; ++i)
    taps[i / 2][i % 2] = K::tap_offset(p.window, image, 4 * i + lane % 4);
  if constexpr (C::kConstantB) K::load_filters(shared, p, column);
  await_inputs();
  if constexpr (!C::kConstantB) K::load_filters(shared, p, column);
  for (int i = threadIdx.x; i < C::kTileN; i += K::kThreads)
    E::gather(shared.columns, i, p, 0, column + i);
  __syncthreads();

  const unsigned stride = gridDim.x / tiles_n * C::kWarps * K::kWarpRows;
  unsigned row = (blockIdx.x / tiles_n * C::kWarps + threadIdx.x / 32) * K::kWarpRows;
  uint32_t a[C::kKTiles][C::kFragments][4];
  auto load_patches = [&](int first_row) {
#pragma unroll
    for (int r = 0; r < 2 * C::kFragments; ++r) {
      const uint32_t* patch = K::corner(p, image, first_row + 8 * r + lane / 4);
#pragma unroll
      for (int i = 0; i < 2 * C::kKTiles; ++i)
        a[i / 2][r / 2][i % 2 * 2 + r % 2] = patch[taps[i / 2][i % 2]];
    }
  };
  if (row < p.m) load_patches(row);
  for (; row < p.m; row += stride) {
    FragmentWriter<E, C::kFragments, 16, C::kTileN, C::kRun, C::kVector> writer(p, 0, row, column);
    uint32_t sums[C::kFragments][C::kTileN / 2] = {};
#pragma unroll
    for (int k_tile = 0; k_tile < C::kKTiles; ++k_tile) {
#pragma unroll
      for (int j = 0; j < K::kPairs; ++j) {
        const uint4 b = shared.filters[k_tile][j][lane];
#pragma unroll
        for (int f = 0; f < C::kFragments; ++f) {
          mma<typename C::A, typename C::B>(&sums[f][8 * j], a[k_tile][f], b.x, b.y);
          mma<typename C::A, typename C::B>(&sums[f][8 * j + 4], a[k_tile][f], b.z, b.w);
        }
      }
    }
    if (row + stride < p.m) load_patches(row + stride);
    writer.write(epilogue, sums, shared.columns, 0);
  }
  if constexpr (E::kRange)
    epilogue.output.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x, shared.ranges);
}

template <class C>
Status conv_direct(const Arguments& arguments, void* workspace, Stream stream) {
  using K = Direct<C>;
  using L = Launch<conv_direct_kernel<C>, K::kThreads>;
  const Product p = Product::of<true>(arguments);
  const Window w = staged_window(p.window, 4);
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  auto* pixels = reinterpret_cast<const uint32_t*>(p.a);
  if constexpr (C::kStagesImage) {
    pixels = static_cast<uint32_t*>(workspace);
    INT8CUDA_TRY((stage_image<4, false>(p, static_cast<uint32_t*>(workspace), stream)));
  }

  const typename K::Image image{pixels, w.height, w.width, cutlass::FastDivmod(w.out_width),
                                cutlass::FastDivmod(w.out_height)};
  const int tiles_n = ceil_div(p.n, C::kTileN);
  const int room = std::min<int64_t>(resident, block_limit(C::Epilogue::kRange)) / tiles_n;
  const int bands = std::min(ceil_div(p.m, C::kWarps * K::kWarpRows), std::max(room, 1));
  return L::run(bands * tiles_n, stream, p, image, tiles_n);
}

}  // namespace int8cuda
