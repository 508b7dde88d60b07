// Copies a convolution's image with its padding around it, and its channels widened to whole words.
#pragma once
#include "product.cuh"

namespace int8cuda {

inline Window staged_window(Window w, int channels) {
  w.height += w.top + w.bottom, w.width += w.left + w.right, w.channels = channels;
  w.top = w.left = w.bottom = w.right = 0;
  return w;
}

constexpr int kStageWarps = 4;

// A warp takes one line.
template <int kWords, bool kShift>
__global__ __launch_bounds__(32 *
                             kStageWarps) void stage_image_kernel(const __grid_constant__ Product p,
                                                                  uint32_t* staged) {
  const Window& w = p.window;
  const unsigned words = (w.width + w.left + w.right) * kWords,
                 height = w.height + w.top + w.bottom;
  const unsigned line = blockIdx.x * kStageWarps + threadIdx.x / 32, image = line / height;
  const int y = line % height - w.top;
  const uint8_t* from = p.a + (int64_t(image) * w.height + y) * w.width * w.channels;
  uint32_t* to = staged + int64_t(line) * words;
  await_inputs();
  if (image >= w.images) return;
  const uint32_t padding = p.padding();
  constexpr int kBatch = 4;  // words whose loads are in flight together
  for (unsigned first = threadIdx.x % 32; first < words; first += 32 * kBatch) {
    uint32_t held[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int x = (first + 32 * b) / kWords - w.left, channel = (first + 32 * b) % kWords * 4;
      const bool inside = unsigned(x) < w.width && unsigned(y) < w.height;
      const uint8_t* pixel = from + (x * w.channels + channel);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        held[b] |= (inside && channel + i < w.channels ? pixel[i] : padding) << 8 * i;
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b)
      if (first + 32 * b < words) to[first + 32 * b] = kShift ? held[b] ^ 0x80808080u : held[b];
  }
}

// kShift turns uint8 into int8, less 128.
template <int kChannels, bool kShift>
Status stage_image(const Product& p, uint32_t* staged, Stream stream) {
  const int64_t lines = int64_t(p.window.images) * staged_window(p.window, kChannels).height;
  return Launch<stage_image_kernel<kChannels / 4, kShift>, 32 * kStageWarps>::run(
      ceil_div<int64_t>(lines, kStageWarps), stream, p, staged);
}

}  // namespace int8cuda
