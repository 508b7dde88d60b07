// A convolution whose filters stay in shared memory. resident.py documents the config C.
//
// It is for layers with few channels, where memory and the epilogue set the pace. Each warp works
// alone: it copies the pixels under its tile of outputs once, and every tap reads that copy. With
// many warps at different points, the loads and products of some overlap the epilogues of others.
#pragma once
#include <algorithm>

#include "../include/mma.cuh"
#include "../include/parts.cuh"
#include "../gemm/fragment_writer.cuh"

namespace int8cuda {

template <class C>
struct Resident {
  using E = typename C::Epilogue;
  using Image = typename C::Parts;
  static constexpr int kThreads = 32 * C::kWarps, kFragments = C::kFragments, kStride = C::kStride;
  static constexpr int kTaps = C::kRows * C::kColumns;
  static constexpr int kDepth = ceil_div(Image::kChannels, 32) * 32;
  // Odd multiples of 16 bytes, so that the eight rows of an ldmatrix fall in different banks.
  static constexpr int kPitch = kDepth + 16, kFilterPitch = kTaps * kDepth + 16;
  // A tile is 8 outputs wide. Fragment f is its lines f and f + kFragments.
  static constexpr int kTileLines = 2 * kFragments;
  static constexpr int kLines = (kTileLines - 1) * kStride + C::kRows;
  static constexpr int kSpan = 7 * kStride + C::kColumns;
  static constexpr int kPhase = ceil_div(kSpan, kStride), kLineBytes = kStride * kPhase * kPitch;
  static_assert(C::kTileN % C::kChunk == 0 && C::kChunk % 16 == 0, "chunks are pairs of fragments");
  static_assert(kStride <= C::kRows && kStride <= C::kColumns, "every pixel is read");
  static_assert(Image::kChannels % C::kCopyBytes == 0 && C::kCopyBytes >= 4,
                "a pixel is whole copies");

  struct Shared {
    uint8_t pixels[C::kWarps][C::kStages][kLines * kLineBytes];
    uint8_t filters[C::kTileN * kFilterPitch];
    Columns<C::kTileN> columns;
    float2 ranges[C::kWarps];
  };

  struct Grid {
    unsigned tiles_x, tiles_y, tiles, tiles_n;
  };

  // With kFlat the pixels are one list, seen as an image that is 8 wide.
  struct Tile {
    int image = 0, y, x = 0;
    __device__ Tile(const Grid& grid, unsigned index) : y(index * kTileLines) {
      if constexpr (!C::kFlat) {
        const unsigned band = index / grid.tiles_x;
        image = band / grid.tiles_y, y = band % grid.tiles_y * kTileLines;
        x = index % grid.tiles_x * 8;
      }
    }
  };

  // Which rows of the output a thread holds, for FragmentWriter.
  struct OutputRows {
    int first, width, lines, none;
    __device__ OutputRows(const Product& p, const Tile& tile) : none(p.m) {
      const Window& w = p.window;
      const int x = tile.x + threadIdx.x % 32 / 4;
      first = C::kFlat ? tile.y * 8 + x : (tile.image * w.out_height + tile.y) * w.out_width + x;
      width = w.out_width, lines = x < w.out_width ? w.out_height - tile.y : 0;
    }
    __device__ int operator()(int r) const {
      const int line = r / 2 + r % 2 * kFragments;
      return C::kFlat ? first + 8 * line : line < lines ? first + width * line : none;
    }
  };

  // Pixels that one tap reads for neighbouring outputs lie side by side, whatever the stride.
  __device__ static constexpr int pixel_offset(int x) {
    return (x % kStride * kPhase + x / kStride) * kPitch;
  }

  // Past the last channel the weights are zero, so what the pixels hold there does not matter.
  __device__ static void load_filters(Shared& shared, const Product& p, int first_column) {
    constexpr int kCopies = kDepth / C::kCopyBytes;
#pragma unroll 4
    for (int i = threadIdx.x; i < C::kTileN * kTaps * kCopies; i += kThreads) {
      const int byte = i % kCopies * C::kCopyBytes, tap = i / kCopies % kTaps,
                row = i / kCopies / kTaps;
      const int column = first_column + shuffled_column<C::kRun>(row);
      const bool valid = byte < Image::kChannels && column < p.n;
      copy_to_shared<C::kCopyBytes>(
          shared.filters + row * kFilterPitch + tap * kDepth + byte,
          p.b + (valid ? (column * kTaps + tap) * Image::kChannels + byte : 0), valid);
    }
  }

  __device__ static void load_pixels(uint8_t* to, const Product& p, const Image& image,
                                     int first_channel, const Tile& tile, uint32_t padding) {
    const Window& w = p.window;
    const int width = C::kFlat ? 8 : w.width;
    const int top = C::kFlat ? tile.y : tile.y * kStride - w.top;
    const int left = C::kFlat ? 0 : tile.x * kStride - w.left;
    const int corner = (tile.image * w.height + top) * width + left;
    Image::each([&](auto part, int number, int start) {
      using P = decltype(part);
      constexpr int kCopies = P::kChannels / C::kCopyBytes;
#pragma unroll
      for (int first = 0; first < kSpan * kCopies; first += 32) {
        const unsigned copy = first + threadIdx.x % 32;
        const int x = copy / kCopies, byte = copy % kCopies * C::kCopyBytes;
        if (copy >= kSpan * kCopies) break;
        const uint8_t* from =
            image.data[number] + (int64_t(corner + x) * P::kWidth + first_channel + byte);
#pragma unroll
        for (int line = 0; line < kLines; ++line, from += width * P::kWidth) {
          uint8_t* at = to + line * kLineBytes + pixel_offset(x) + start + byte;
          if (C::kFlat ? corner + 8 * line + x < p.m
                       : unsigned(top + line) < w.height && unsigned(left + x) < w.width) {
            copy_to_shared<C::kCopyBytes>(at, from, true);
          } else if constexpr (!C::kFlat) {
            fill_shared<C::kCopyBytes>(at, padding);
          }
        }
      }
    });
  }

  __device__ static void multiply(uint32_t (&sums)[kFragments][C::kChunk / 2],
                                  const uint8_t* pixels, const uint8_t* filters) {
    const int lane = threadIdx.x % 32;
    pixels += lane / 8 % 2 * kFragments * kStride * kLineBytes + lane % 8 * kPitch + lane / 16 * 16;
    filters += (lane / 16 * 8 + lane % 8) * kFilterPitch + lane / 8 % 2 * 16;
#pragma unroll(kTaps > 1 ? 1 : 8)
    for (int byte = 0; byte < kDepth; byte += 32) {
#pragma unroll
      for (int x = 0; x < C::kColumns; ++x) {
        // A line serves every row of the filter.
        uint32_t a[(kFragments - 1) * kStride + C::kRows][4];
#pragma unroll
        for (int line = 0; line < (kFragments - 1) * kStride + C::kRows; ++line)
          load_matrices(a[line], pixels + line * kLineBytes + pixel_offset(x) + byte);
#pragma unroll
        for (int i = 0; i < C::kRows * C::kChunk / 16; ++i) {
          const int y = i / (C::kChunk / 16), pair = i % (C::kChunk / 16);
          uint32_t b[4];
          load_matrices(b,
                        filters + 16 * pair * kFilterPitch + (y * C::kColumns + x) * kDepth + byte);
#pragma unroll
          for (int f = 0; f < kFragments; ++f) {
            mma<typename C::A, typename C::B>(&sums[f][8 * pair], a[f * kStride + y], b[0], b[1]);
            mma<typename C::A, typename C::B>(&sums[f][8 * pair + 4], a[f * kStride + y], b[2],
                                              b[3]);
          }
        }
      }
    }
  }
};

template <class C>
__global__ __launch_bounds__(Resident<C>::kThreads, C::kOccupancy) void conv_resident_kernel(
    const __grid_constant__ Product p, const __grid_constant__ typename C::Parts image,
    const __grid_constant__ typename Resident<C>::Grid grid) {
  using K = Resident<C>;
  using E = typename C::Epilogue;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename K::Shared*>(memory);
  // Through a shuffle, so that the compiler knows that it is the same across a warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int column = blockIdx.x % grid.tiles_n * C::kTileN;
  const int first_channel =
      C::kGroupFilters ? column / max(C::kGroupFilters, 1) * C::Parts::kChannels : 0;
  const int chunks = ceil_div(min(C::kTileN, p.n - column), C::kChunk);
  const unsigned bands = gridDim.x / grid.tiles_n, stride = bands * C::kWarps;
  unsigned index = warp * bands + blockIdx.x / grid.tiles_n;
  auto gather_columns = [&] {
    for (int i = threadIdx.x; i < C::kTileN; i += K::kThreads)
      E::gather(shared.columns, i, p, 0, column + i);
  };

  E epilogue(p);
  K::load_filters(shared, p, column);
  commit_copies();
  if (!p.a_params) gather_columns();
  await_inputs();
  const uint32_t padding = p.padding() * 0x01010101u;
  auto load = [&](unsigned tile, int stage) {
    if (tile < grid.tiles)
      K::load_pixels(shared.pixels[warp][stage], p, image, first_channel, {grid, tile}, padding);
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < C::kStages; ++stage) load(index + stage * stride, stage);
  if (p.a_params) gather_columns();
  await_copies<C::kStages>();

  for (int stage = 0; index < grid.tiles; index += stride, stage = (stage + 1) % C::kStages) {
    const typename K::OutputRows rows(p, {grid, index});
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      FragmentWriter<E, C::kFragments, 0, C::kChunk, C::kRun, C::kVector, typename K::OutputRows>
          writer(p, 0, rows, column + chunk * C::kChunk);
      if (chunk == 0) await_own_copies<C::kStages - 1>(), __syncwarp();
      uint32_t sums[C::kFragments][C::kChunk / 2] = {};
      K::multiply(sums, shared.pixels[warp][stage],
                  shared.filters + chunk * C::kChunk * K::kFilterPitch);
      if (chunk == chunks - 1) {
        __syncwarp();
        load(index + C::kStages * stride, stage);
      }
      writer.write(epilogue, sums, shared.columns, chunk * C::kChunk);
    }
  }
  if constexpr (E::kRange)
    epilogue.output.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x, shared.ranges);
}

template <class C, int kSharedBytes>
Status conv_resident(const Arguments& arguments, void*, Stream stream) {
  using K = Resident<C>;
  using L = Launch<conv_resident_kernel<C>, K::kThreads, sizeof(typename K::Shared), kSharedBytes>;
  const Product p = Product::of<true>(arguments);
  const Window& w = p.window;
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  typename K::Grid grid;
  grid.tiles_x = ceil_div(w.out_width, 8), grid.tiles_y = ceil_div(w.out_height, K::kTileLines);
  grid.tiles = C::kFlat ? ceil_div(p.m, 8 * K::kTileLines) : w.images * grid.tiles_y * grid.tiles_x;
  grid.tiles_n = ceil_div(p.n, C::kTileN);
  const unsigned room =
      std::min<int64_t>(resident, block_limit(C::Epilogue::kRange)) / grid.tiles_n;
  // A few warps on every SM finish sooner than many on some.
  const unsigned bands = std::min(ceil_div(grid.tiles, 4u), std::max(room, 1u));
  return L::run(bands * grid.tiles_n, stream, p, C::Parts::of(arguments), grid);
}

}  // namespace int8cuda
