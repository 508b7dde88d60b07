// An image whose channels lie in several tensors: see JoinedConv2d in problems/kinds/convolutions.py.
#pragma once
#include <cstdint>

namespace int8cuda {

template <int kChannelsT, int kFirstT, int kWidthT>
struct Part {
  static constexpr int kChannels = kChannelsT, kFirst = kFirstT, kWidth = kWidthT;
};

template <class... Each>
struct Parts {
  static constexpr int kCount = sizeof...(Each), kChannels = (Each::kChannels + ...);
  static_assert(kCount <= 8, "a launcher has eight slots for them");

  const uint8_t* data[kCount];  // each part's first channel

  template <class A>
  static Parts of(const A& a) {
    Parts parts{{static_cast<const uint8_t*>(a.a)}};
    if constexpr (kCount > 1) {
      const void* more[] = {a.a1, a.a2, a.a3, a.a4, a.a5, a.a6, a.a7};
      for (int i = 1; i < kCount; ++i) parts.data[i] = static_cast<const uint8_t*>(more[i - 1]);
    }
    int i = 0;
    ((parts.data[i++] += Each::kFirst), ...);
    return parts;
  }

  // Calls visit(part, its number, where its channels start in the whole image).
#pragma nv_exec_check_disable
  template <class Visit>
  __host__ __device__ __forceinline__ static void each(Visit&& visit) {
    int i = 0, start = 0;
    ((visit(Each{}, i++, start), start += Each::kChannels), ...);
  }
};

}  // namespace int8cuda
