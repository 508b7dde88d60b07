// How a kernel reports that it stored a value too large for fp16.
#pragma once
#include <cuda_fp16.h>

#include <cstddef>

#include "launch.cuh"

namespace int8cuda {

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
__device__ inline void report_overflow(uint32_t magnitudes, Fault* fault) {
  static_assert(offsetof(Fault, overflow) == 0, "the store below has no offset");
  asm volatile(
      "{ .reg .pred low, high; .reg .b32 infinite; mov.b32 infinite, 0x7C007C00;\n"
      "setp.eq.f16x2 low|high, %0, infinite; or.pred low, low, high;\n"
      "@low st.global.s64 [%1], 1; }" ::"r"(magnitudes),
      "l"(fault));
}

}  // namespace int8cuda
