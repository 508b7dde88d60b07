// The values that one thread holds: chunks of lanes. Lanes are neighbours along one axis of the
// grid. A value that is the same for all chunks, or for all lanes, is held and computed once.
#pragma once
#include <algorithm>

#include "scalars.cuh"

namespace int8cuda {

template <class T, int kChunksV = 1, int kLanesV = 1>
struct Tile {
  using Element = T;
  static constexpr int kChunks = kChunksV, kLanes = kLanesV;
  T values[kChunks][kLanes];

  __device__ T operator()(int chunk, int lane) const {
    return values[kChunks > 1 ? chunk : 0][kLanes > 1 ? lane : 0];
  }
};

template <class T>
__device__ Tile<T> uniform(T value) {
  return {value};
}

template <class T, int kChunks, int kLanes, class F>
__device__ __forceinline__ Tile<T, kChunks, kLanes> fill(F at) {
  Tile<T, kChunks, kLanes> tile;
#pragma unroll
  for (int i = 0; i < kChunks * kLanes; ++i)
    tile.values[i / kLanes][i % kLanes] = at(i / kLanes, i % kLanes);
  return tile;
}

template <class T, class F, class... Tiles>
__device__ __forceinline__ auto each(F function, const Tiles&... tiles) {
  return fill<T, std::max({1, Tiles::kChunks...}), std::max({1, Tiles::kLanes...})>(
      [&](int chunk, int lane) { return function(tiles(chunk, lane)...); });
}

// The coordinates of a thread's lanes, from that of the first.
template <int kLanes, class First>
__device__ auto spread(const First& first) {
  return fill<int, First::kChunks, kLanes>([&](int chunk, int i) { return first(chunk, 0) + i; });
}

// kVector values lie side by side in memory: lanes, or with kAcross, chunks.
template <class T, int kVector, bool kAcross = false>
struct Access {
  using Vector = Packed<T, kVector>;
  using Held =
      std::conditional_t<std::is_same_v<T, __half>, float,
                         std::conditional_t<sizeof(T) < 4 && !std::is_same_v<T, bool>, int, T>>;
  static_assert(Vector::kBytes <= 16, "a vector is one instruction");

  __device__ static Held get(const Vector& vector, int i) {
    if constexpr (std::is_floating_point_v<Held>) {
      return vector.get(i);
    } else if constexpr (sizeof(T) == 8) {
      return vector.words[2 * i] | uint64_t(vector.words[2 * i + 1]) << 32;
    } else {
      using Bits = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
      return Bits(vector.words[i * sizeof(T) / 4] >> (8 * (i * sizeof(T) % 4)));
    }
  }

  // Floats become bytes by saturating.
  template <class Value>
  __device__ static Vector pack(const Value (&values)[kVector]) {
    if constexpr (std::is_floating_point_v<Value>) {
      return Vector::from(values);
    } else {
      Vector vector{};
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if constexpr (sizeof(T) == 8) {
          vector.words[2 * i] = values[i], vector.words[2 * i + 1] = values[i] >> 32;
        } else {
          const uint32_t bits = values[i] & (~0u >> (32 - 8 * sizeof(T)));
          vector.words[i * sizeof(T) / 4] |= bits << (8 * (i * sizeof(T) % 4));
        }
      }
      return vector;
    }
  }

  template <int kChunks, int kLanes>
  struct Order {
    static_assert(kChunks * kLanes % kVector == 0, "a tile is whole vectors");
    __device__ static int chunk(int i) { return kAcross ? i % kChunks : i / kLanes; }
    __device__ static int lane(int i) { return kAcross ? i / kChunks : i % kLanes; }
  };

  template <class At, class Guard>
  __device__ __forceinline__ static auto load(const void* base, const At& at, const Guard& guard) {
    constexpr int kChunks = std::max(At::kChunks, Guard::kChunks);
    constexpr int kLanes = std::max(At::kLanes, Guard::kLanes);
    using O = Order<kChunks, kLanes>;
    Vector vectors[kChunks * kLanes / kVector] = {};
#pragma unroll
    for (int i = 0; i < kChunks * kLanes; i += kVector)
      if (guard(O::chunk(i), O::lane(i)))
        vectors[i / kVector] = Vector::load(base, at(O::chunk(i), O::lane(i)));
    Tile<Held, kChunks, kLanes> tile;
#pragma unroll
    for (int i = 0; i < kChunks * kLanes; ++i)
      tile.values[O::chunk(i)][O::lane(i)] = get(vectors[i / kVector], i % kVector);
    return tile;
  }

  template <bool kWatched, class At, class Guard, class Values>
  __device__ __forceinline__ static void store(void* base, const At& at, const Guard& guard,
                                               const Values& tile, Fault* fault) {
    using O = Order<At::kChunks, At::kLanes>;
#pragma unroll
    for (int first = 0; first < At::kChunks * At::kLanes; first += kVector) {
      typename Values::Element values[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = tile(O::chunk(first + i), O::lane(first + i));
      if (!guard(O::chunk(first), 0)) continue;
      const Vector vector = pack(values);
      if constexpr (kWatched) vector.watch_overflow(fault);
      reinterpret_cast<const Packed<uint8_t, Vector::kBytes>&>(vector).store(
          base, int64_t(at(O::chunk(first), O::lane(first))) * sizeof(T));
    }
  }
};

}  // namespace int8cuda
