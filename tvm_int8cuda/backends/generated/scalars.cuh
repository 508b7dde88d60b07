// What a generated kernel computes on single values, beyond CUDA's own functions.
#pragma once
#include <limits>

#include "../include/packed.cuh"

namespace int8cuda {

// Never joined with an addition, so that a tie falls as it does in the reference.
__device__ inline float multiply(float x, float y) { return __fmul_rn(x, y); }
template <class T>
__device__ T multiply(T x, T y) {
  return x * y;
}

template <class T>
__device__ T floor_mod(T x, T y) {
  T rest;
  if constexpr (std::is_floating_point_v<T>) {
    rest = fmodf(x, y);
  } else {
    rest = y == 0 ? 0 : x % y;
  }
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

// x / scale, by one Newton step from the reciprocal. That step would make a NaN of an infinity.
__device__ inline float quotient(float x, float scale, float reciprocal) {
  const float estimate = x * reciprocal;
  return fabsf(estimate) < 1e30f ? fmaf(fmaf(-estimate, scale, x), reciprocal, estimate) : estimate;
}

// For integers of up to 22 bits. Two additions are quicker than one conversion.
__device__ inline float small_to_float(int x) {
  return __int_as_float(__float_as_int(kRounder) + x) - kRounder;
}

__device__ inline float round_to_half(float x) { return __half2float(__float2half_rn(x)); }

template <class T>
__device__ int saturate_to(float whole) {
  using Limits = std::numeric_limits<T>;
  return min(max(__float2int_rn(whole), int(Limits::min())), int(Limits::max()));
}

__device__ inline int checked_row(int64_t id, int rows, bool counts, Fault* fault) {
  if (id >= -rows && id < rows) return id < 0 ? id + rows : id;
  if (counts) fault->report_index(rows, id);
  return 0;
}

struct Sum {
  template <class T>
  static constexpr T kNeutral = 0;
  template <class T>
  __device__ static T apply(T x, T y) {
    return x + y;
  }
};

// As in NumPy, a NaN wins.
template <bool kLarger>
struct Extreme {
  template <class T, class Limits = std::numeric_limits<T>>
  static constexpr T kNeutral =
      Limits::has_infinity ? (kLarger ? -Limits::infinity() : Limits::infinity())
                           : (kLarger ? Limits::min() : Limits::max());
  template <class T>
  __device__ static T apply(T x, T y) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_floating_point_v<T>) {
      float winner;
      if constexpr (kLarger) asm("max.NaN.f32 %0, %1, %2;" : "=f"(winner) : "f"(x), "f"(y));
      if constexpr (!kLarger) asm("min.NaN.f32 %0, %1, %2;" : "=f"(winner) : "f"(x), "f"(y));
      return winner;
    }
#endif
    return (kLarger ? x > y : x < y) || x != x ? x : y;
  }
};
using Max = Extreme<true>;
using Min = Extreme<false>;

}  // namespace int8cuda
