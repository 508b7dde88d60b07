// Run-time preparation of byte operands that a kernel or library cannot take as they are.
#pragma once
#include <algorithm>

#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

// Hands out 256-byte aligned buffers of a workspace. Mirrors workspace_bytes() in backends/base.py.
struct BumpAllocator {
  uint8_t* next;
  explicit BumpAllocator(void* workspace) : next(static_cast<uint8_t*>(workspace)) {}
  template <class T>
  T* take(int64_t count) {
    T* buffer = reinterpret_cast<T*>(next);
    next += ceil_div<int64_t>(count * sizeof(T), 256) * 256;
    return buffer;
  }
};

struct Rows {
  const uint8_t* from;
  uint32_t* to;
  int64_t count;
  uint32_t flip;  // 0x80 turns uint8 into int8, less 128
};

// Widens each row of both tensors with zeros, from `width` bytes to kWords words.
template <int kWords>
__global__ void widen_rows_kernel(Rows first, Rows second, int width) {
  await_inputs();
  int64_t word = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  bool in_first = word < first.count * kWords;
  const Rows rows = in_first ? first : second;
  if (!in_first) word -= first.count * kWords;
  if (word >= rows.count * kWords) return;
  const uint8_t* row = rows.from + word / kWords * width;
  uint32_t packed = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int at = word % kWords * 4 + i;
    if (at < width) packed |= (row[at] ^ rows.flip) << 8 * i;
  }
  rows.to[word] = packed;
}

template <int kWidth>
Status widen_rows(Rows first, Rows second, int width, Stream stream) {
  int64_t blocks = ceil_div<int64_t>((first.count + second.count) * (kWidth / 4), 256);
  return Launch<widen_rows_kernel<kWidth / 4>, 256>::run(blocks, stream, first, second, width);
}

}  // namespace int8cuda
