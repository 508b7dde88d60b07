// What a thread has stored of one tensor: its range, if that is wanted, and whether fp16 held it.
#pragma once
#include "packed.cuh"
#include "range.cuh"

namespace int8cuda {

// An overflow is reported once, when this goes out of scope. Packed::store() reports at once, and
// the branch that this takes keeps an epilogue's stores from overlapping its arithmetic.
template <class T, bool kRange>
struct Output : Range {
  static constexpr bool kFp16 = std::is_same_v<T, __half>;
  Fault* const fault;
  uint32_t max_abs = 0;  // a __half2

  __device__ explicit Output(Fault* fault) : fault(fault) {}

  // With kRange, the same values must also be given to add().
  template <int N>
  __device__ void store(const Packed<T, N>& values, void* base, int64_t index) {
    if constexpr (kFp16 && !kRange) max_abs = max_abs_half2(values.words, max_abs);
    values.store_unwatched(base, index);
  }

  __device__ ~Output() {
    if constexpr (kFp16) report_overflow(kRange ? pack_half2(-low, high) : max_abs, fault);
  }
};

}  // namespace int8cuda
