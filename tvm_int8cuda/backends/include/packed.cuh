// Short vectors kept in 32-bit registers, and their conversions to and from float.
#pragma once
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "../../toolchain/cuda/overflow.cuh"

namespace int8cuda {

// Adding this to a float below 2^22 rounds it to a whole number, ties to even.
constexpr float kRounder = 12582912.0f;

__device__ inline float round_to_even(float x) { return __fadd_rn(x, kRounder) - kRounder; }

// Over each group of kLanes neighbouring lanes.
template <int kLanes = 32, class T>
__device__ inline T warp_sum(T x) {
#pragma unroll
  for (int delta = kLanes / 2; delta; delta /= 2) x += __shfl_xor_sync(~0u, x, delta);
  return x;
}

// Over the four lanes that share a row of a tensor-core fragment.
__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// Four floats to four bytes: ties to even, saturating. Spelled so that ptxas makes two F2IP of it.
template <class T>
__device__ inline uint32_t pack_bytes(float a, float b, float c, float d) {
  uint32_t word;
#define INT8CUDA_PACK(type)                             \
  asm("{ .reg .s32 a, b, c, d; .reg .b32 high;\n"       \
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;\n" \
      "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n" \
      "cvt.pack.sat." type                              \
      ".s32.b32 high, d, c, 0;\n"                       \
      "cvt.pack.sat." type ".s32.b32 %0, b, a, high; }" \
      : "=r"(word)                                      \
      : "f"(a), "f"(b), "f"(c), "f"(d))
  if constexpr (std::is_signed_v<T>) {
    INT8CUDA_PACK("s8");
  } else {
    INT8CUDA_PACK("u8");
  }
#undef INT8CUDA_PACK
  return word;
}

__device__ inline uint32_t pack_half2(float a, float b) {
  __half2 pair = __floats2half2_rn(a, b);
  return reinterpret_cast<uint32_t&>(pair);
}

template <class T, int N>
struct Packed {
  static constexpr int kBytes = sizeof(T) * N, kWords = (kBytes + 3) / 4;
  uint32_t words[kWords];

  __device__ static Packed load(const void* base, int64_t index) {
    const T* from = static_cast<const T*>(base) + index;
    Packed out;
    if constexpr (kBytes == 1) {
      out.words[0] = *reinterpret_cast<const uint8_t*>(from);
    } else if constexpr (kBytes == 2) {
      out.words[0] = *reinterpret_cast<const uint16_t*>(from);
    } else if constexpr (kBytes == 4) {
      out.words[0] = *reinterpret_cast<const uint32_t*>(from);
    } else if constexpr (kBytes == 8) {
      uint2 v = *reinterpret_cast<const uint2*>(from);
      out = {v.x, v.y};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        uint4 v = reinterpret_cast<const uint4*>(from)[i / 4];
        out.words[i] = v.x, out.words[i + 1] = v.y, out.words[i + 2] = v.z, out.words[i + 3] = v.w;
      }
    }
    return out;
  }

  // For values that reach memory by another way than store().
  __device__ void watch_overflow(Fault* fault) const {
    if constexpr (std::is_same_v<T, __half>) report_overflow(max_abs_half2(words), fault);
  }

  __device__ void store(void* base, int64_t index, Fault* fault) const {
    watch_overflow(fault);
    store_unwatched(base, index);
  }

  __device__ void store(void* base, int64_t index) const {
    static_assert(!std::is_same_v<T, __half>, "fp16 can overflow, so give the call's Fault");
    store_unwatched(base, index);
  }

  __device__ void store_unwatched(void* base, int64_t index) const {
    T* to = static_cast<T*>(base) + index;
    if constexpr (kBytes == 1) {
      *reinterpret_cast<uint8_t*>(to) = words[0];
    } else if constexpr (kBytes == 2) {
      *reinterpret_cast<uint16_t*>(to) = words[0];
    } else if constexpr (kBytes == 4) {
      *reinterpret_cast<uint32_t*>(to) = words[0];
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4)
        reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
  }

  // The compiler would move the arithmetic before a plain store into a branch, one run at a time.
  __device__ void store_if(bool wanted, void* base, int64_t index) const {
    static_assert(sizeof(T) == 1, "only bytes need no watch for overflow");
    const T* to = static_cast<T*>(base) + index;
    if constexpr (kBytes == 16) {
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::
              "r"(int(wanted)),
          "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    } else if constexpr (kBytes == 8) {
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
              int(wanted)),
          "l"(to), "r"(words[0]), "r"(words[1]));
    } else if (wanted) {
      store(base, index);
    }
  }

  // Element i as a float. Bytes come back less `zero`.
  __device__ float get(int i, float zero = 0) const {
    if constexpr (sizeof(T) == 1) {
      // The byte becomes the low mantissa bits of 2^23: four times the rate of a conversion.
      constexpr bool kSigned = std::is_signed_v<T>;
      uint32_t word = words[i / 4] ^ (kSigned ? 0x80808080u : 0u);
      float shifted = __uint_as_float(__byte_perm(word, 0x4B000000u, 0x7440 + i % 4));
      return shifted - (zero + (kSigned ? 8388736.0f : 8388608.0f));
    } else if constexpr (sizeof(T) == 2) {
      __half2 pair = reinterpret_cast<const __half2&>(words[i / 2]);
      return i % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      return __uint_as_float(words[i]);
    }
  }

  __device__ static Packed from(const float (&v)[N]) {
    Packed out;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 1) {
        out.words[i] =
            pack_bytes<T>(v[4 * i], v[(4 * i + 1) % N], v[(4 * i + 2) % N], v[(4 * i + 3) % N]);
      } else if constexpr (sizeof(T) == 2) {
        out.words[i] = pack_half2(v[2 * i], v[(2 * i + 1) % N]);
      } else {
        out.words[i] = __float_as_uint(v[i]);
      }
    }
    return out;
  }

  // ONNX adds the zero point after rounding; the order decides ties when it is odd.
  __device__ static Packed from(const float (&v)[N], float zero) {
    float shifted[N];
#pragma unroll
    for (int i = 0; i < N; ++i) shifted[i] = __fadd_rn(v[i], kRounder) - (kRounder - zero);
    return from(shifted);
  }
};

}  // namespace int8cuda
