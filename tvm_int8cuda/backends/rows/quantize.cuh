// ONNX's DynamicQuantizeLinear: one pass, from a range that the tensor's producer gathered.
#pragma once
#include <algorithm>

#include "../include/packed.cuh"
#include "../include/range.cuh"

namespace int8cuda {

constexpr int kQuantizeThreads = kRangeSlots / 2;
static_assert(kQuantizeThreads * sizeof(float4) == kRangeSlots * sizeof(float2),
              "a block reads all slots with one load a thread");

// x / scale, correctly rounded: one Newton iteration from the correctly rounded reciprocal.
__device__ inline float divide(float x, float scale, float reciprocal) {
  float estimate = x * reciprocal;
  return fmaf(fmaf(-estimate, scale, x), reciprocal, estimate);
}

// How many vectors a tensor has. In a ragged one that is known only after await_inputs().
struct VectorCount {
  int64_t most, in_row;
  const int* live;

  VectorCount(const Arguments& a, int vector)
      : most(a.elements / vector), in_row(a.ragged_width / vector), live((int*)a.live) {}
  __device__ int64_t get() const { return live ? *live * in_row : most; }
};

template <class T, int kVector, int kBatch>
__global__ __launch_bounds__(kQuantizeThreads) void dynamic_quantize_kernel(
    const void* x, const float4* slots, void* out, float* params, VectorCount count) {
  __shared__ float2 scratch[kQuantizeThreads / 32];
  const int64_t stride = int64_t(gridDim.x) * kQuantizeThreads;
  int64_t first = int64_t(blockIdx.x) * kQuantizeThreads + threadIdx.x;
  await_inputs();
  const int64_t vectors = count.get();
  Packed<T, kVector> held[kBatch];
  auto fetch = [&] {
#pragma unroll
    for (int b = 0; b < kBatch; ++b)
      if (first + b * stride < vectors) held[b] = held[b].load(x, (first + b * stride) * kVector);
  };
  const float4 two_slots = slots[threadIdx.x];
  fetch();

  Range range{fminf(two_slots.x, two_slots.z), fmaxf(two_slots.y, two_slots.w)};
  range.merge_block<kQuantizeThreads>(scratch, 0);
  const float scale = range.high == range.low ? 1.0f : (range.high - range.low) / 255.0f;
  const float zero = fminf(round_to_even(-range.low / scale), 255.0f), reciprocal = 1.0f / scale;
  if (first == 0) params[0] = scale, params[1] = zero;

  while (first < vectors) {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b * stride >= vectors) break;
      float v[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) v[i] = divide(held[b].get(i), scale, reciprocal);
      Packed<uint8_t, kVector>::from(v, zero).store(out, (first + b * stride) * kVector);
    }
    first += kBatch * stride;
    fetch();
  }
}

template <class T, int kVector>
Status dynamic_quantize(const Arguments& arguments, void*, Stream stream) {
  using L = Launch<dynamic_quantize_kernel<T, kVector, 4>, kQuantizeThreads>;
  const VectorCount vectors(arguments, kVector);
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  // Every block reads all the slots, so fewer and longer blocks are cheaper.
  const int64_t blocks =
      std::min<int64_t>(ceil_div<int64_t>(vectors.most, kQuantizeThreads), resident / 2);
  return L::run(blocks, stream, (const void*)arguments.x, (const float4*)arguments.range,
                arguments.out, (float*)arguments.params, vectors);
}

// For a tensor whose producer gathers no range.
template <class T, int kVector>
__global__ __launch_bounds__(kQuantizeThreads) void find_range_kernel(const void* x, float2* slots,
                                                                      VectorCount count) {
  __shared__ float2 scratch[kQuantizeThreads / 32];
  await_inputs();
  const int64_t vectors = count.get();
  Range range;
#pragma unroll 4
  for (int64_t at = blockIdx.x * kQuantizeThreads + threadIdx.x; at < vectors;
       at += gridDim.x * kQuantizeThreads) {
    auto part = Packed<T, kVector>::load(x, at * kVector);
#pragma unroll
    for (int i = 0; i < kVector; ++i) range.add(part.get(i));
  }
  range.publish<kQuantizeThreads>(slots, blockIdx.x, gridDim.x, scratch);
}

template <class T, int kVector>
Status find_range(const Arguments& arguments, void*, Stream stream) {
  const VectorCount vectors(arguments, kVector);
  return Launch<find_range_kernel<T, kVector>, kQuantizeThreads>::run(
      std::min<int64_t>(ceil_div<int64_t>(vectors.most, kQuantizeThreads), kRangeSlots), stream,
      (const void*)arguments.x, (float2*)arguments.range, vectors);
}

}  // namespace int8cuda
