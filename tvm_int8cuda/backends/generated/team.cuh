// How threads share a Program's grid, reduce along it, and are launched.
#pragma once
#include "tile.cuh"

namespace int8cuda {

// Turns a number below 2^31 into digits of a mixed radix, the fastest first, without dividing.
template <int N>
struct Counter {
  uint32_t radix[N], multiplier[N], shift[N];
  int64_t total = 1;

  Counter(std::initializer_list<int64_t> counts) {
    for (int i = 0; i < N; ++i) {
      total *= std::max<int64_t>(counts.begin()[i], 0);
      radix[i] = std::max<int64_t>(counts.begin()[i], 1);
      for (shift[i] = 0; (1u << shift[i]) < radix[i];) ++shift[i];
      multiplier[i] = (((uint64_t(1) << shift[i]) - radix[i]) << 32) / radix[i] + 1;
    }
  }

  // Past the end, it gives the last one again.
  __device__ int digit(uint32_t number, int place) const {
    number = min(number, uint32_t(total) - 1);
#pragma unroll
    for (int i = 0; i < N - 1; ++i) {
      const uint32_t above = (__umulhi(number, multiplier[i]) + number) >> shift[i];
      if (i == place) return number - above * radix[i];
      number = above;
    }
    return number;
  }
};

// kSize threads, kSide apart, share the reduced axes of one item: a tile of the outer axes. Threads
// past the last item repeat it, and so write the same values again.
template <int kThreadsV, int kSize, int kSide, int kChunks>
struct Team {
  static constexpr int kThreads = kThreadsV, kItems = kThreads / kSize, kSpan = kSize * kSide;
  static constexpr int kStep = kSize * kChunks;
  static_assert(kThreads % kSpan == 0 && 32 % kSide == 0, "a block is whole teams");
  static_assert((kSize & (kSize - 1)) == 0, "shuffles pair threads");

  __device__ static uint32_t item() {
    return blockIdx.x * kItems + threadIdx.x / kSpan * kSide + threadIdx.x % kSide;
  }
  __device__ static int member() { return threadIdx.x / kSide % kSize; }

  __device__ static auto places(uint32_t first) {
    return fill<uint32_t, kChunks, 1>([&](int u, int) { return first + u * kSize + member(); });
  }

  template <class Op, class T, int kLanes>
  __device__ static auto start() {
    return fill<T, 1, kLanes>([](int, int) { return Op::template kNeutral<T>; });
  }

  // Each of `total`'s lanes takes in kFolded of the tile's.
  template <class Op, int kFolded, class T, int kLanes, class Values, class Valid>
  __device__ __forceinline__ static void fold(Tile<T, 1, kLanes>& total, const Values& tile,
                                              const Valid& valid) {
    static_assert(kFolded == 1 || kLanes == 1, "lanes lie along one axis");
#pragma unroll
    for (int i = 0; i < kChunks * kLanes; ++i) {
      T part = tile(i / kLanes, i % kLanes), &mine = total.values[0][i % kLanes];
#pragma unroll
      for (int lane = 1; lane < kFolded; ++lane) part = Op::apply(part, tile(i, lane));
      if (valid(i / kLanes, 0)) mine = Op::apply(mine, part);
    }
  }

  template <class Op, class T>
  __device__ static T within_warp(T value) {
#pragma unroll
    for (int delta = kSide; delta < std::min(kSpan, 32); delta *= 2)
      value = Op::apply(value, T(__shfl_xor_sync(~0u, value, delta)));
    return value;
  }

  // Every member gets the whole team's result. `scratch` has kThreads / 32 * kLanes * kSide
  // entries.
  template <class Op, class T, int kLanes>
  __device__ __forceinline__ static auto finish(Tile<T, 1, kLanes> total, void* scratch) {
    total = each<T>([](T value) { return within_warp<Op>(value); }, total);
    if constexpr (kSpan > 32) {
      constexpr int kWarps = kSpan / 32;
      const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
      auto parts = static_cast<T(*)[kThreads / 32][kSide]>(scratch);
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        if (lane < kSide) parts[i][warp][lane] = total(0, i);
      __syncthreads();
      total = fill<T, 1, kLanes>([&](int, int i) {
        T value = Op::template kNeutral<T>;
#pragma unroll
        for (int other = 0; other < kWarps; other += 32 / kSide)
          if (other + lane / kSide < kWarps)
            value = Op::apply(
                value, parts[i][warp / kWarps * kWarps + other + lane / kSide][lane % kSide]);
        return within_warp<Op>(value);
      });
      __syncthreads();
    }
    return total;
  }

  // The running sums of a tile, after those before it, which `carry` has.
  template <int kFolded, class T, int kLanes, class Values>
  __device__ __forceinline__ static auto scan(Tile<T, 1, kLanes>& carry, const Values& tile) {
    static_assert(kSpan <= 32, "a scan stays inside a warp");
    Tile<T, kChunks, kLanes * kFolded> sums;
#pragma unroll
    for (int i = 0; i < kChunks * kLanes; ++i) {
      T* mine = sums.values[i / kLanes] + i % kLanes;
      T through = 0, &before = carry.values[0][i % kLanes];
#pragma unroll
      for (int lane = 0; lane < kFolded; ++lane)
        mine[lane] = through += tile(i / kLanes, i % kLanes + lane);
#pragma unroll
      for (int delta = 1; delta < kSize; delta *= 2) {
        const T earlier = __shfl_up_sync(~0u, through, delta * kSide, kSpan);
        if (member() >= delta) through += earlier;
      }
      const T earlier = __shfl_up_sync(~0u, through, kSide, kSpan);
#pragma unroll
      for (int lane = 0; lane < kFolded; ++lane) mine[lane] += member() ? before + earlier : before;
      before += __shfl_sync(~0u, through, kSpan - kSide + threadIdx.x % kSide, kSpan);
    }
    return sums;
  }
};

template <class P, class Arguments>
__global__ __launch_bounds__(P::Team::kThreads) void generated_kernel(
    const __grid_constant__ Arguments arguments, const __grid_constant__ typename P::Outer outer,
    const __grid_constant__ typename P::Inner inner, Fault* fault) {
  P::run(arguments, outer, inner, fault);
}

template <class P, class Arguments>
Status generated(const Arguments& arguments, void*, Stream stream) {
  const typename P::Outer outer = P::outer(arguments);
  if (outer.total == 0) return nullptr;
  if (outer.total >= int64_t(1) << 31) return "a generated kernel has 2^31 or more threads";
  return Launch<generated_kernel<P, Arguments>, P::Team::kThreads>::run(
      ceil_div<int64_t>(outer.total, P::Team::kItems), stream, arguments, outer,
      P::inner(arguments), current_fault());
}

}  // namespace int8cuda
