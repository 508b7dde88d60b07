// Copies a tensor, and then combines rows of updates into it with atomics.
#pragma once
#include <type_traits>

#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

constexpr int kScatterThreads = 256;
enum class Combine { add, mul, max, min };

template <Combine kHow, class T>
__device__ void combine_into(T* place, T x) {
  using Word = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
  constexpr bool kIsWhole = std::is_integral_v<T>;
  using Signed = std::make_signed_t<Word>;
  if constexpr (kHow == Combine::add) {
    using Sum = std::conditional_t<kIsWhole, Word, T>;
    atomicAdd(reinterpret_cast<Sum*>(place), Sum(x));
  } else if constexpr (kIsWhole && kHow == Combine::max) {
    atomicMax(reinterpret_cast<Signed*>(place), Signed(x));
  } else if constexpr (kIsWhole && kHow == Combine::min) {
    atomicMin(reinterpret_cast<Signed*>(place), Signed(x));
  } else {
    Word* word = reinterpret_cast<Word*>(place);
    for (Word seen = *static_cast<volatile Word*>(word);;) {
      T value;
      memcpy(&value, &seen, sizeof value);
      if constexpr (kHow != Combine::mul)
        value = x != x || (kHow == Combine::max ? x > value : x < value) ? x : value;
      else
        value = kIsWhole ? T(Word(value) * Word(x)) : value * x;
      Word next;
      memcpy(&next, &value, sizeof next);
      const Word found = next == seen ? seen : atomicCAS(word, seen, next);
      if (found == seen) return;
      seen = found;
    }
  }
}

template <class T>
__global__ __launch_bounds__(kScatterThreads) void copy_kernel(const T* x, T* out, int64_t size) {
  const int64_t i = int64_t(blockIdx.x) * kScatterThreads + threadIdx.x;
  await_inputs();
  if (i < size) out[i] = x[i];
}

template <class T, Combine kHow>
__global__ __launch_bounds__(kScatterThreads) void scatter_kernel(const int* targets,
                                                                  const T* updates, T* out,
                                                                  unsigned rows, int64_t width,
                                                                  int64_t size) {
  const int64_t i = int64_t(blockIdx.x) * kScatterThreads + threadIdx.x;
  await_inputs();
  if (i >= size) return;
  const unsigned row = targets[i / width];
  if (row < rows) combine_into<kHow>(out + row * width + i % width, updates[i]);
}

template <class T, Combine kHow>
Status scatter(const Arguments& a, void*, Stream stream) {
  const int64_t size = a.rows * a.width, updates = a.count * a.width;
  INT8CUDA_TRY((Launch<copy_kernel<T>, kScatterThreads>::run(
      ceil_div<int64_t>(size, kScatterThreads), stream, (const T*)a.x, (T*)a.out, size)));
  return Launch<scatter_kernel<T, kHow>, kScatterThreads>::run(
      ceil_div<int64_t>(updates, kScatterThreads), stream, (const int*)a.targets,
      (const T*)a.updates, (T*)a.out, unsigned(a.rows), a.width, updates);
}

}  // namespace int8cuda
