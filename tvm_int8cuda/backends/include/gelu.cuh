// GELU for epilogues, in fp32: pairs of fp16 are no faster, as they share a pipe with the tensor
// cores. docs/numerics.md states the bound.
#pragma once

namespace int8cuda {

__device__ inline float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// GELU is x / 2 * (1 + tanh(x * p(x * x))), within 2.6e-5 of the erf form for this minimax fit.
// It would turn over for a large x, so it is held constant there.
constexpr float kGeluP0 = 0.79750788f, kGeluP1 = 3.7005646e-2f, kGeluP2 = -3.5151679e-4f;

// `gain` times GELU.
template <bool kPrecise>
__device__ inline float gelu(float x, float gain) {
  float half = x * (0.5f * gain);
  if constexpr (kPrecise) return fmaf(half, erff(x * 0.70710678f), half);
  float square = fminf(x * x, 36.0f);
  float slope = fmaf(square, fmaf(square, kGeluP2, kGeluP1), kGeluP0);
  return fmaf(half, tanh_approx(x * slope), half);
}

template <bool kPrecise>
__device__ inline float gelu_tanh(float x, float gain) {
  float half = x * (0.5f * gain), inner = x * fmaf(x * x, 0.035677408f, 0.79788456f);
  return fmaf(half, kPrecise ? tanhf(inner) : tanh_approx(inner), half);
}

// This form takes x / kGeluUnit, and the gain times kGeluUnit / 2. An epilogue folds those
// factors into its columns, and saturating the square then holds the polynomial for free.
constexpr float kGeluUnit = 8;
constexpr float kGeluQ0 = kGeluP0 * 8, kGeluQ1 = kGeluP1 * 512, kGeluQ2 = kGeluP2 * 32768;

__device__ inline float folded_gelu(float x, float gain, float plus) {
  const float square = __saturatef(x * x);
  const float slope = fmaf(square, fmaf(square, kGeluQ2, kGeluQ1), kGeluQ0);
  return fmaf(x, fmaf(tanh_approx(x * slope), gain, gain), plus);
}

}  // namespace int8cuda
