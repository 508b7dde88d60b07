// What the two attention kernels share: the operands, and the arithmetic on the 16 rows that a warp
// holds in its accumulators.
#pragma once
#include <cutlass/fast_math.h>

#include <algorithm>
#include <cfloat>

#include "../cuda/mma.cuh"
#include "../cuda/packed.cuh"
#include "../cuda/range.cuh"

namespace int8cuda {

struct AttentionOperands {
  const uint8_t *q, *k, *v;
  const float *mask, *scalars;
  void* out;
  float2* range;
  int batch, heads, queries, keys;
  int q_pitch, k_pitch, v_pitch;  // in bytes
  int64_t mask_batch_stride, mask_head_stride;
  cutlass::FastDivmod by_heads;

  AttentionOperands(const Arguments& a, int element_bytes)
      : q((uint8_t*)a.q + a.q_offset * element_bytes),
        k((uint8_t*)a.k + a.k_offset * element_bytes),
        v((uint8_t*)a.v + a.v_offset * element_bytes),
        mask((float*)a.mask),
        scalars((float*)a.scalars),
        out(a.out),
        range((float2*)a.range),
        batch(a.batch),
        heads(a.heads),
        queries(a.queries),
        keys(a.keys),
        q_pitch(a.q_width * element_bytes),
        k_pitch(a.k_width * element_bytes),
        v_pitch(a.v_width * element_bytes),
        mask_batch_stride(a.mask_batch_stride),
        mask_head_stride(a.mask_head_stride),
        by_heads(heads) {}
};

constexpr Status kTooManyKeys = "more keys than this attention kernel was built for";

// One head of one entry of the batch.
struct Head {
  int entry, nth;
  __device__ Head() {}
  __device__ Head(const AttentionOperands& p, int index) { p.by_heads(entry, nth, index); }
};

__device__ inline float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Scores are kept in units of log 2. Huge masks are only shifted, so that -FLT_MAX stays finite and
// a fully masked row comes out uniform, as in ONNX.
__device__ inline float mask_in_log2(float mask) {
  return fmaf(fmaxf(mask, -1e30f), 0.44269504f, mask);
}

__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// A quantization and its dequantization, but for the last multiplication by the step.
struct Rounding {
  float gain, low, high;
  __device__ float operator()(float x) const {
    return round_to_even(fminf(fmaxf(x * gain, low), high));
  }
};

// The scalars past the first four. A part that is absent takes no room.
template <class C>
struct Quantization {
  uint32_t q_zeros, k_zeros, v_zeros;  // each four times over, as an operand of mma
  int zeros_product;                   // over a whole head
  Rounding roundings[C::kRoundings + 1];
  float masked_step;

  __device__ explicit Quantization(const float* from) {
    if constexpr (C::kZeroPoints) {
      auto repeated = [](float zero) { return uint8_t(int(zero)) * 0x01010101u; };
      q_zeros = repeated(from[0]), k_zeros = repeated(from[1]), v_zeros = repeated(from[2]);
      zeros_product = C::kHeadSize * int(from[0]) * int(from[1]);
      from += 3;
    }
#pragma unroll
    for (int i = 0; i < C::kRoundings + C::kRoundsMasked; ++i, from += 3)
      roundings[i] = {from[0], from[1], from[2]};
    if constexpr (C::kRoundsMasked) masked_step = *from;
  }
};

template <class C>
struct AttentionRows {
  using T = typename C::T;
  static constexpr bool kInteger = sizeof(T) == 1;
  using Sum = std::conditional_t<kInteger, uint32_t, float>;
  static constexpr int kRowBytes = C::kHeadSize * sizeof(T);
  static_assert(kRowBytes % 32 == 0 && C::kKeys % 32 == 0, "mma takes 32 bytes at a time");
  static_assert(kInteger || !(C::kZeroPoints || C::kRoundings || C::kRoundsMasked),
                "only bytes have zero points and roundings");

  using Queries = uint32_t[kRowBytes / 32][4];
  using Scores = float[C::kKeys / 8][4];
  using Outputs = Sum[C::kHeadSize / 8][4];

  const AttentionOperands& p;
  const int lane = threadIdx.x % 32;
  // Scores that are rounded after the mask change to units of log 2 only then.
  const float score_scale = p.scalars[0] * (C::kRoundsMasked ? 1.0f : 1.44269504f);
  const float probability_gain = p.scalars[1];
  const float out_scale = p.scalars[2], out_zero = p.scalars[3];
  const Quantization<C> quantization{p.scalars + 4};
  Head head;
  Range range;

  __device__ static float to_float(Sum sum) {
    if constexpr (kInteger) return float(int(sum));
    return sum;
  }

  __device__ static const uint8_t* first_row(Head of, const uint8_t* tensor, int rows, int pitch) {
    return tensor + int64_t(of.entry) * rows * pitch + of.nth * kRowBytes;
  }

  __device__ const float* mask(Head of) const {
    return p.mask + of.entry * p.mask_batch_stride + of.nth * p.mask_head_stride;
  }

  __device__ int64_t out_index(int query) const {
    return ((int64_t(head.entry) * p.queries + query) * p.heads + head.nth) * C::kHeadSize;
  }

  __device__ static float in_score_units(float mask) {
    return C::kRoundsMasked ? mask : mask_in_log2(mask);
  }

  // `given` is read only if there is such a key, and a mask.
  __device__ float key_mask(int key, const float* given) const {
    return key >= p.keys ? -INFINITY : C::kKeyMask ? in_score_units(given[key]) : 0.0f;
  }

  // The thread's upper (0) or lower (1) row. Rows past the end repeat the last and are not stored.
  __device__ int clamped(int row, int half) const {
    return min(row + lane / 4 + 8 * half, p.queries - 1);
  }

  __device__ void load_queries(Queries& q, Head of, int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto from = reinterpret_cast<const uint32_t*>(first_row(of, p.q, p.queries, p.q_pitch) +
                                                    int64_t(clamped(row, half)) * p.q_pitch);
#pragma unroll
      for (int i = 0; i < kRowBytes / 16; ++i) q[i / 2][i % 2 * 2 + half] = from[4 * i + lane % 4];
    }
  }

  // (q - zq)·(k - zk) = q·k + (zq·zk - q·zk) - zq·k. This is the middle term, laid out like sums.
  __device__ void find_row_terms(Sum (&terms)[4], const Queries& q) const {
#pragma unroll
    for (Sum& term : terms) term = 0;
    if constexpr (C::kZeroPoints) {
#pragma unroll
      for (auto& part : q) mma<T, T>(terms, part, quantization.k_zeros, quantization.k_zeros);
#pragma unroll
      for (Sum& term : terms) term = quantization.zeros_product - term;
    }
  }

  // `added` is the key's key_mask().
  __device__ float finished_score(Sum sum, float added, int query, int key) const {
    if constexpr (C::kFullMask)
      added += in_score_units(mask(head)[int64_t(query) * p.keys + min(key, p.keys - 1)]);
    float x = to_float(sum);
#pragma unroll
    for (int i = 0; i < C::kRoundings; ++i) x = quantization.roundings[i](x);
    if constexpr (!C::kRoundsMasked) return fmaf(x, score_scale, added);
    x = quantization.roundings[C::kRoundings](__fadd_rn(__fmul_rn(x, score_scale), added));
    // Saturating has made a finite score of the -inf that hides keys past the end.
    return key < p.keys ? mask_in_log2(x * quantization.masked_step) : -INFINITY;
  }

  __device__ float share(float part, float total) const {
    return C::kEmptyRowsZero && total == 0 ? 0.0f : __fdividef(probability_gain * part, total);
  }

  // The probabilities of the 32 bytes of keys from tile `first` on, as the left operand of a
  // product. As bytes, each 16 keys are in the order 0 1 8 9, 2 3 10 11, 4 5 12 13, 6 7 14 15.
  __device__ static void pack_weights(uint32_t (&a)[4], const Scores& s, int first,
                                      const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto weight = [&](int tile, int e) { return s[first + tile][i % 2 * 2 + e] * factor[i % 2]; };
      if constexpr (kInteger) {
        a[i] = pack_bytes<typename C::P>(weight(i & 2, 0), weight(i & 2, 1), weight(i | 1, 0),
                                         weight(i | 1, 1));
      } else {
        a[i] = pack_halves(weight(i / 2, 0), weight(i / 2, 1));
      }
    }
  }

  template <int N>
  __device__ Packed<typename C::Out, N> finished_outputs(const Sum (&sums)[N]) {
    using Out = Packed<typename C::Out, N>;
    float v[N];
#pragma unroll
    for (int i = 0; i < N; ++i) v[i] = out_scale * to_float(sums[i]);
    if constexpr (C::kRange) range.add(v);  // a repeated row changes no extreme
    return C::kOutZero ? Out::from(v, out_zero) : Out::from(v);
  }
};

}  // namespace int8cuda
