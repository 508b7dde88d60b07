// Copies a convolution's image with its padding around it, and its channels widened to whole words.
#pragma once
#include "product.cuh"

namespace int8cuda {

inline Window staged_window(Window w, int channels) {
  w.height += w.top + w.bottom, w.width += w.left + w.right, w.channels = channels;
  w.top = w.left = w.bottom = w.right = 0;
  return w;
}

constexpr int kStageThreads = 128;

// A block takes one line.
template <bool kShift>
__global__ __launch_bounds__(kStageThreads) void stage_image_kernel(
    const __grid_constant__ Product p, uint32_t* staged, unsigned words) {
  const Window& w = p.window;
  const unsigned line_words = (w.width + w.left + w.right) * words,
                 height = w.height + w.top + w.bottom;
  const int y = blockIdx.x % height - w.top;
  const uint8_t* line = p.a + (int64_t(blockIdx.x / height) * w.height + y) * w.width * w.channels;
  await_inputs();
  const uint32_t padding = p.padding();
#pragma unroll 2
  for (unsigned at = threadIdx.x; at < line_words; at += kStageThreads) {
    const int x = at / words - w.left, first = at % words * 4;
    const bool inside = unsigned(x) < w.width && unsigned(y) < w.height;
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      word |= (inside && first + i < w.channels ? line[x * w.channels + first + i] : padding)
              << 8 * i;
    staged[int64_t(blockIdx.x) * line_words + at] = kShift ? word ^ 0x80808080u : word;
  }
}

// kShift turns uint8 into int8, less 128.
template <bool kShift>
Status stage_image(const Product& p, uint32_t* staged, int channels, cudaStream_t stream) {
  const int64_t lines = int64_t(p.window.images) * staged_window(p.window, channels).height;
  return Launch<stage_image_kernel<kShift>, kStageThreads>::run(lines, stream, p, staged,
                                                                unsigned(channels / 4));
}

}  // namespace int8cuda
