// Max pooling of bytes in NHWC. A thread takes kVector channels of one output pixel.
#pragma once
#include "../../toolchain/cuda/launch.cuh"
#include "../include/packed.cuh"
#include "../include/window.cuh"

namespace int8cuda {

constexpr int kPoolThreads = 256;

template <class T, int kVector, int kRows, int kColumns>
__global__ __launch_bounds__(kPoolThreads) void max_pool_kernel(const void* x, void* out,
                                                                Window p) {
  using Channels = Packed<T, kVector>;
  constexpr bool kSigned = std::is_signed_v<T>;
  // From the end, which the layer before wrote last, and so left in the cache.
  const unsigned item = (gridDim.x - 1 - blockIdx.x) * kPoolThreads + threadIdx.x;
  const unsigned vectors = p.channels / kVector;
  const unsigned pixel = item / vectors, line = pixel / p.out_width, image = line / p.out_height;
  const int top = line % p.out_height * p.stride_y - p.top,
            left = pixel % p.out_width * p.stride_x - p.left;
  await_inputs();
  if (image >= p.images) return;

  Channels lowest;
#pragma unroll
  for (uint32_t& word : lowest.words) word = kSigned ? 0x80808080u : 0;
  Channels most = lowest;
#pragma unroll
  for (int tap = 0; tap < kRows * kColumns; ++tap) {
    const unsigned y = top + tap / kColumns * p.dilation_y,
                   at = left + tap % kColumns * p.dilation_x;
    const unsigned first =
        ((image * p.height + y) * p.width + at) * p.channels + item % vectors * kVector;
    const Channels next = y < p.height && at < p.width ? Channels::load(x, first) : lowest;
#pragma unroll
    for (int i = 0; i < Channels::kWords; ++i)
      most.words[i] =
          kSigned ? __vmaxs4(most.words[i], next.words[i]) : __vmaxu4(most.words[i], next.words[i]);
  }
  most.store_unwatched(out, item * kVector);
}

template <class T, int kVector, int kRows, int kColumns>
Status max_pool(const Arguments& arguments, void*, Stream stream) {
  static_assert(sizeof(T) == 1 && kVector % 4 == 0, "it compares whole words of bytes");
  const Window p = Window::of(arguments);
  const int64_t items = int64_t(p.images) * p.out_height * p.out_width * (p.channels / kVector);
  return Launch<max_pool_kernel<T, kVector, kRows, kColumns>, kPoolThreads>::run(
      ceil_div<int64_t>(items, kPoolThreads), stream, (const void*)arguments.x, arguments.out, p);
}

}  // namespace int8cuda
