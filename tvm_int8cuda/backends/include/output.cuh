// What a thread has stored of one tensor: its range, if that is wanted, and whether fp16 held it.
#pragma once
#include "packed.cuh"
#include "range.cuh"

namespace int8cuda {

// An overflow is reported once, when this goes out of scope. Packed::store() reports at once, and
// the branch that this takes keeps an epilogue's stores from overlapping its arithmetic.
template <class T, bool kRange>
struct Output : Range {
  static constexpr bool kHalves = std::is_same_v<T, __half>;
  uint32_t loudest = 0;  // two halves

  // With kRange, the same values must also be given to add().
  template <int N>
  __device__ void store(const Packed<T, N>& values, void* base, int64_t index) {
    if constexpr (kHalves && !kRange) loudest = loudest_halves(values.words, loudest);
    values.store_unwatched(base, index);
  }

  __device__ ~Output() {
    if constexpr (kHalves) report_overflow(kRange ? pack_halves(-low, high) : loudest);
  }
};

}  // namespace int8cuda
