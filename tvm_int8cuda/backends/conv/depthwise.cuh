// A depthwise convolution in NHWC. depthwise.py documents the config C.
//
// A thread takes four channels of a small tile of output pixels, so a warp's loads are neighbours
// in memory. It transposes the bytes of four pixels in registers, and one dp4a then does four taps.
#pragma once
#include <algorithm>

#include "../include/epilogue.cuh"

namespace int8cuda {

template <class C>
struct Depthwise {
  using E = typename C::Epilogue;
  static constexpr int kThreads = 128;
  static constexpr int kWords = ceil_div(C::kColumns, 4);  // of a filter's row, for one channel
  // How far apart the windows of neighbouring outputs start, in the pixels that a thread holds.
  // Dilated windows share no pixels.
  static constexpr int kWindowPitch = C::kDilated ? C::kColumns : C::kStrideX;
  static constexpr int kSpan = (C::kTileX - 1) * kWindowPitch + C::kColumns;
  static constexpr int kLines = (C::kTileY - 1) * C::kStrideY + C::kRows;
  static constexpr int kVector = C::kAligned ? 4 : 1;  // channels that are stored together
  static_assert(C::kTileY == 1 || !C::kDilated, "dilated rows are not shared");

  struct Grid {
    unsigned quads, tiles_x, tiles_y, items;
  };

  using Sums = int[C::kTileY][C::kTileX][4];

  __device__ static int dot(uint32_t pixels, uint32_t weights, int sum) {
    if constexpr (std::is_signed_v<typename C::A>) return __dp4a(int(pixels), int(weights), sum);
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pixels), "r"(weights));
    return sum;
  }

  // Channel c of `count` pixels, up to four, as one word. Any further bytes meet weights of 0.
  __device__ static uint32_t of_channel(const uint32_t* pixels, int count, int c) {
    if (count <= 2) return __byte_perm(pixels[0], pixels[count - 1], 0x40 + 0x11 * c);
    const int pairs = c < 2 ? 0x5140 : 0x7362;  // two channels of two pixels
    const uint32_t low = __byte_perm(pixels[0], pixels[1], pairs);
    if (count == 3) return __byte_perm(low, pixels[2], (c % 2 ? 0x432 : 0x410) + 0x100 * c);
    return __byte_perm(low, __byte_perm(pixels[2], pixels[3], pairs), c % 2 ? 0x7632 : 0x5410);
  }

  __device__ static uint32_t load_pixel(const uint8_t* from, int channels_left) {
    if constexpr (C::kAligned) return *reinterpret_cast<const uint32_t*>(from);
    uint32_t word = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) word |= c < channels_left ? from[c] << 8 * c : 0;
    return word;
  }

  __device__ static Columns<4> load_columns(const Product& p, int channel) {
    Columns<4> columns = {};
    if constexpr (C::kPlainColumns) {
      const auto scale = Packed<float, 4>::load(p.scale, channel);
      const auto bias = Packed<float, 4>::load(p.bias, channel);
      const auto offset = p.offset ? Packed<int, 4>::load(p.offset, channel) : Packed<int, 4>{};
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        columns.scale[c] = scale.get(c) * E::kColumnFactor;
        columns.bias[c] = bias.get(c) * E::kColumnFactor;
        columns.offset[c] = offset.words[c];
      }
    } else {
#pragma unroll
      for (int c = 0; c < 4; ++c) E::gather(columns, c, p, 0, channel + c);
    }
    return columns;
  }

  // Adds one line of pixels, times one row of the filters, to one line of outputs.
  __device__ static void accumulate(int (&sums)[C::kTileX][4], const uint32_t (&pixels)[kSpan],
                                    const uint4* row, unsigned quads, const Columns<4>& columns) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int count = min(C::kColumns - 4 * word, 4);
      const uint4 loaded = row[word * quads];
      const uint32_t weights[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4 * C::kTileX; ++i) {
        const int x = i / 4, c = i % 4;
        const uint32_t taps = of_channel(pixels + x * kWindowPitch + 4 * word, count, c);
        sums[x][c] = dot(taps, weights[c], sums[x][c]);
        if constexpr (C::kWeightZero)
          sums[x][c] -= dot(taps, (columns.zero[c] & 255) * (0x01010101u >> (32 - 8 * count)), 0);
      }
    }
  }

  __device__ static void run(const Product& p, const uint4* filters, const Grid& grid, E& epilogue,
                             unsigned item) {
    const Window& w = p.window;
    const unsigned quad = item % grid.quads, tile = item / grid.quads, band = tile / grid.tiles_x;
    const int channel = 4 * quad, image = band / grid.tiles_y;
    const int out_x = tile % grid.tiles_x * C::kTileX, out_y = band % grid.tiles_y * C::kTileY;
    const int left = out_x * C::kStrideX - w.left, top = out_y * C::kStrideY - w.top;
    const Columns<4> columns = load_columns(p, channel);
    const uint32_t padding = p.padding() * 0x01010101u;

    Sums sums = {};
#pragma unroll C::kUnrolledLines
    for (int line = 0; line < kLines; ++line) {
      const int y = top + (C::kDilated ? line * w.dilation_y : line);
      const uint8_t* first =
          p.a + (int((unsigned(image * w.height + y) * w.width + left) * w.channels) + channel);
      uint32_t pixels[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        const int x =
            C::kDilated ? i / kWindowPitch * C::kStrideX + i % kWindowPitch * w.dilation_x : i;
        const bool inside = unsigned(y) < w.height && unsigned(left + x) < w.width;
        pixels[i] = inside ? load_pixel(first + x * w.channels, w.channels - channel) : padding;
      }
#pragma unroll
      for (int j = 0; j < C::kTileY; ++j) {
        const int row = line - j * C::kStrideY;
        if (row >= 0 && row < C::kRows)
          accumulate(sums[j], pixels, filters + (row * kWords * grid.quads + quad), grid.quads,
                     columns);
      }
    }

    using Residual = Packed<typename E::Residual, kVector>;
    const int first_row = (image * w.out_height + out_y) * w.out_width + out_x;
#pragma unroll
    for (int i = 0; i < C::kTileY * C::kTileX * 4; i += kVector) {
      const int y = i / 4 / C::kTileX, x = i / 4 % C::kTileX, c = i % 4;
      const bool inside =
          out_y + y < w.out_height && out_x + x < w.out_width && (C::kAligned || channel + c < p.n);
      const int64_t index = unsigned(first_row + y * w.out_width + x) * p.n + channel + c;
      int run[kVector];
      Columns<kVector> mine = {};
#pragma unroll
      for (int v = 0; v < kVector; ++v) {
        run[v] = sums[y][x][c + v], mine.offset[v] = columns.offset[c + v];
        mine.scale[v] = columns.scale[c + v], mine.bias[v] = columns.bias[c + v];
        mine.gain[v] = columns.gain[c + v];
      }
      const Residual other =
          E::kResidual && inside ? Residual::load(p.residual, index) : Residual{};
      epilogue.finish(p, index, inside, run, mine, RowTerms{0, 1}, other);
    }
  }
};

template <class C>
__global__ __launch_bounds__(Depthwise<C>::kThreads, C::kOccupancy) void depthwise_kernel(
    const __grid_constant__ Product p, const uint4* filters,
    const __grid_constant__ typename Depthwise<C>::Grid grid) {
  using K = Depthwise<C>;
  typename K::E epilogue(p);
  await_inputs();
  // From the end, which the layer before wrote last, and so left in the cache.
  unsigned item = (gridDim.x - 1 - blockIdx.x) * K::kThreads + threadIdx.x;
  if constexpr (K::E::kRange) {
    __shared__ float2 ranges[K::kThreads / 32];
    for (; item < grid.items; item += gridDim.x * K::kThreads)
      K::run(p, filters, grid, epilogue, item);
    epilogue.output.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x, ranges);
  } else if (item < grid.items) {
    K::run(p, filters, grid, epilogue, item);
  }
}

template <class C>
Status depthwise(const Arguments& arguments, void*, Stream stream) {
  using K = Depthwise<C>;
  const Product p = Product::of<true>(arguments);
  typename K::Grid grid;
  grid.quads = ceil_div(p.n, 4);
  grid.tiles_x = ceil_div(p.window.out_width, C::kTileX);
  grid.tiles_y = ceil_div(p.window.out_height, C::kTileY);
  grid.items = p.window.images * grid.tiles_y * grid.tiles_x * grid.quads;
  const int64_t blocks =
      std::min(ceil_div<int64_t>(grid.items, K::kThreads), block_limit(K::E::kRange));
  return Launch<depthwise_kernel<C>, K::kThreads>::run(
      blocks, stream, p, static_cast<const uint4*>(arguments.packed), grid);
}

}  // namespace int8cuda
