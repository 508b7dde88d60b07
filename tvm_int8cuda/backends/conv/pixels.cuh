// Quantizes planes of floats into a padded image with a word for each pixel. A warp takes a line.
#pragma once
#include "../../toolchain/cuda/launch.cuh"
#include "../include/packed.cuh"
#include "../include/window.cuh"

namespace int8cuda {

constexpr int kPixelWarps = 4, kPixelThreads = 32 * kPixelWarps;

// A lane has the loads of kBatch pixels in flight together.
template <class T, int kChannels, int kBatch>
__global__ __launch_bounds__(kPixelThreads) void quantize_pixels_kernel(const float* planes,
                                                                        const float* scalars,
                                                                        uint32_t* out, Window w) {
  const unsigned line = blockIdx.x * kPixelWarps + threadIdx.x / 32, image = line / w.out_height;
  const int y = line % w.out_height - w.top;
  const int64_t plane = int64_t(w.height) * w.width;
  const float* from = planes + int64_t(image) * kChannels * plane + int64_t(y) * w.width - w.left;
  uint32_t* to = out + int64_t(line) * w.out_width;
  const float scale = scalars[0], zero = scalars[1];
  await_inputs();
  if (image >= w.images) return;
  for (int first = threadIdx.x % 32; first < w.out_width; first += 32 * kBatch) {
    float values[kBatch][4] = {};
#pragma unroll
    for (int i = 0; i < kBatch * kChannels; ++i) {
      const int x = first + i / kChannels * 32, channel = i % kChannels;
      if (unsigned(y) < w.height && unsigned(x - w.left) < w.width)
        values[i / kChannels][channel] = __ldcs(from + channel * plane + x);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel) {
        // A dividend of 0 would send the whole warp down the division's slow path. NaN counts as 0.
        float& value = values[b][channel];
        const bool counts = fabsf(value) > 0;
        value = __fdiv_rn(counts ? value : scale, scale) * counts;
      }
      if (first + 32 * b < w.out_width)
        to[first + 32 * b] = Packed<T, 4>::from(values[b], zero).words[0];
    }
  }
}

template <class T, int kChannels, int kBatch>
Status quantize_pixels(const Arguments& arguments, void*, Stream stream) {
  static_assert(sizeof(T) == 1 && kChannels <= 4, "a pixel is one word");
  const Window w = Window::of(arguments);
  return Launch<quantize_pixels_kernel<T, kChannels, kBatch>, kPixelThreads>::run(
      ceil_div<int64_t>(int64_t(w.images) * w.out_height, kPixelWarps), stream,
      static_cast<const float*>(arguments.x), static_cast<const float*>(arguments.scalars),
      static_cast<uint32_t*>(arguments.out), w);
}

}  // namespace int8cuda
