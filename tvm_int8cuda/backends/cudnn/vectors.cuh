// Between NHWC and cuDNN's int8x32 layout, [image, channels / 32, y, x, 32], whose bytes are
// signed.
#pragma once
#include "../include/product.cuh"

namespace int8cuda {

constexpr int kVectorBytes = 32, kVectorThreads = 256;

// Reads w.pad_value outside the image. `flip` is 0x80 for uint8, which becomes int8 less 128.
template <uint8_t kFlip>
__global__ void to_vectors_kernel(const uint8_t* from, uint8_t* to, Window w, int64_t count) {
  await_inputs();
  const int64_t index = int64_t(blockIdx.x) * kVectorThreads + threadIdx.x;
  if (index >= count) return;
  const int height = w.height + w.top + w.bottom, width = w.width + w.left + w.right;
  const int vectors = ceil_div(w.channels, kVectorBytes);
  const int64_t pixel = index / kVectorBytes, plane = pixel / width / height;
  const int x = pixel % width - w.left, y = pixel / width % height - w.top;
  const int channel = plane % vectors * kVectorBytes + index % kVectorBytes;
  const bool inside = unsigned(x) < w.width && unsigned(y) < w.height && channel < w.channels;
  const int64_t at = ((plane / vectors * w.height + y) * w.width + x) * w.channels + channel;
  to[index] = (inside ? from[at] : w.pad_value) ^ kFlip;
}

inline int64_t vector_bytes(const Window& w) {
  return int64_t(w.images) * (w.height + w.top + w.bottom) * (w.width + w.left + w.right) *
         ceil_div(w.channels, kVectorBytes) * kVectorBytes;
}

template <class Byte>
Status to_vectors(const void* from, uint8_t* to, const Window& w, Stream stream) {
  const int64_t count = vector_bytes(w);
  return Launch<to_vectors_kernel<std::is_signed_v<Byte> ? 0 : 0x80>, kVectorThreads>::run(
      ceil_div<int64_t>(count, kVectorThreads), stream, (const uint8_t*)from, to, w, count);
}

// Stores max(byte + shift, least).
template <class Out>
__global__ void from_vectors_kernel(const int8_t* from, Out* to, Window w, int64_t count, int shift,
                                    int least) {
  await_inputs();
  const int64_t index = int64_t(blockIdx.x) * kVectorThreads + threadIdx.x;
  if (index >= count) return;
  const int channel = index % w.channels, pixels = w.height * w.width;
  const int64_t pixel = index / w.channels;
  const int64_t plane =
      pixel / pixels * ceil_div(w.channels, kVectorBytes) + channel / kVectorBytes;
  const int64_t at = (plane * pixels + pixel % pixels) * kVectorBytes + channel % kVectorBytes;
  to[index] = max(from[at] + shift, least);
}

template <class Out>
Status from_vectors(const uint8_t* from, Out* to, const Window& w, int shift, int least,
                    Stream stream) {
  const int64_t count = int64_t(w.images) * w.height * w.width * w.channels;
  return Launch<from_vectors_kernel<Out>, kVectorThreads>::run(
      ceil_div<int64_t>(count, kVectorThreads), stream, (const int8_t*)from, to, w, count, shift,
      least);
}

}  // namespace int8cuda
