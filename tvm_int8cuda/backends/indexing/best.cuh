// A block finds the best few of a row, by a radix select and then a bitonic sort.
#pragma once
#include <type_traits>

#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

enum class Number { kUnsigned, kSigned, kFloat };

// Bits that compare as the number does. The two zeros are equal, and NaN is the largest.
template <Number kKind, class Bits>
__device__ Bits ordered(Bits x) {
  constexpr int kBits = 8 * sizeof(Bits);
  constexpr Bits kSign = Bits(1) << (kBits - 1);
  if constexpr (kKind == Number::kFloat) {
    constexpr int kFraction = kBits == 16 ? 10 : kBits == 32 ? 23 : 52;
    constexpr Bits kInfinity = Bits(kSign - 1) >> kFraction << kFraction;
    const Bits size = x & Bits(kSign - 1);
    if (size > kInfinity) return Bits(~Bits(0));
    return x & kSign ? kSign - size : kSign + size;
  } else {
    return kKind == Number::kSigned ? x ^ kSign : x;
  }
}

// A key is a value and then its distance from the row's end. So no two are equal, the earlier of
// equal values is the better, and 0 is free to mean "no candidate".
template <class Bits>
struct Keys {
  using Key = std::conditional_t<sizeof(Bits) == 8, unsigned __int128, uint64_t>;
  int length, place_bits;

  __device__ explicit Keys(int length) : length(length) { place_bits = 32 - __clz(length); }
  __device__ int bits() const { return 8 * sizeof(Bits) + place_bits; }
  __device__ Key of(Bits value, int place) const {
    return Key(value) << place_bits | unsigned(length - place);
  }
  __device__ int place(Key key) const { return length - int(key & ((Key(1) << place_bits) - 1)); }
};

struct Selection {
  int bins[256];
  int digit, missing, is_done, count;
};

// One warp finds the bin of the last key that is wanted.
__device__ inline void find_digit(Selection& s, int missing) {
  const int lane = threadIdx.x, top = 255 - 8 * lane;
  int own = 0;
  for (int i = 0; i < 8; ++i) own += s.bins[top - i];
  int through = own;
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(~0u, through, step);
    if (lane >= step) through += earlier;
  }
  if (__shfl_sync(~0u, through, 31) <= missing) {
    if (lane == 0) s.digit = 0, s.missing = 0, s.is_done = true;
  } else if (through - own < missing && missing <= through) {
    int digit = top;
    for (missing -= through - own; s.bins[digit] < missing; --digit) missing -= s.bins[digit];
    s.digit = digit, s.missing = missing, s.is_done = s.bins[digit] == missing;
  }
}

// Puts the `wanted` largest keys into `best`, largest first, and says how many there were.
// `best` has room for a power of two. All of the block calls it, and may then read `best`.
template <int kThreads, class Key, class KeyAt>
__device__ int find_best(KeyAt key_at, int length, int bits, int wanted, Key* best, Selection& s) {
  Key least = 0;
  for (int high = bits, missing = wanted;;) {
    const int low = max(high - 8, 0), mask = (1 << (high - low)) - 1;
    for (int i = threadIdx.x; i < 256; i += kThreads) s.bins[i] = 0;
    if (threadIdx.x == 0) s.count = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < length; i += kThreads) {
      const Key key = key_at(i);
      if (key && (key ^ least) >> high == 0) atomicAdd(&s.bins[int(key >> low) & mask], 1);
    }
    __syncthreads();
    if (threadIdx.x < 32) find_digit(s, missing);
    __syncthreads();
    least |= Key(s.digit) << low;
    if (s.is_done) break;
    missing = s.missing, high = low;
  }
#pragma unroll 4
  for (int i = threadIdx.x; i < length; i += kThreads) {
    const Key key = key_at(i);
    if (key && key >= least) best[atomicAdd(&s.count, 1)] = key;
  }
  __syncthreads();
  const int count = s.count, padded = count > 1 ? 1 << (32 - __clz(count - 1)) : 1;
  for (int i = count + threadIdx.x; i < padded; i += kThreads) best[i] = 0;
  __syncthreads();
  for (int run = 2; run <= padded; run *= 2) {
    for (int gap = run / 2; gap; gap /= 2) {
      for (int pair = threadIdx.x; pair < padded / 2; pair += kThreads) {
        const int i = 2 * pair - (pair & (gap - 1));
        const Key a = best[i], b = best[i + gap];
        if ((a < b) == !(i & run)) best[i] = b, best[i + gap] = a;
      }
      __syncthreads();
    }
  }
  return count;
}

}  // namespace int8cuda
