// How a kernel tells the host that it stored a value too large for fp16.
#pragma once
#include <cuda_fp16.h>

#include <cstddef>
#include <utility>

#include "overflow_watch.cuh"

namespace int8cuda {

namespace {

__device__ IndexFault unwatched;
// Not __constant__: a module with such a variable takes half a microsecond longer over each launch.
__device__ IndexFault* overflow_fault = &unwatched;

const OverflowWatch overflow_watch = {
    [](IndexFault* fault) { return cudaMemcpyToSymbol(overflow_fault, &fault, sizeof fault); },
    std::exchange(overflow_watches, &overflow_watch)};

}  // namespace

// The largest magnitudes in each position of these __half2. NaN is no overflow, so is ignored.
template <int kWords>
__device__ inline uint32_t max_abs_half2(const uint32_t (&words)[kWords], uint32_t so_far = 0) {
  __half2 most = reinterpret_cast<const __half2&>(so_far);
#pragma unroll
  for (const uint32_t& word : words)
    most = __hmax2(most, __habs2(reinterpret_cast<const __half2&>(word)));
  return reinterpret_cast<uint32_t&>(most);
}

// Takes a __half2 that is not negative.
__device__ inline void report_overflow(uint32_t magnitudes) {
  static_assert(offsetof(IndexFault, table_rows) == 0, "the store below has no offset");
  asm volatile(
      "{ .reg .pred low, high; .reg .b32 infinite; mov.b32 infinite, 0x7C007C00;\n"
      "setp.eq.f16x2 low|high, %0, infinite; or.pred low, low, high;\n"
      ".reg .b64 fault; @low ld.global.u64 fault, [%1]; @low st.global.s64 [fault], %2; }" ::"r"(
          magnitudes),
      "l"(&overflow_fault), "n"(kOverflow));
}

}  // namespace int8cuda
