// The operands and sizes of a GEMM or convolution: see problems/kinds/product.py.
#pragma once
#include "../../toolchain/cuda/launch.cuh"
#include "window.cuh"

namespace int8cuda {

// out[batch, m, n] = epilogue(a[batch, m, k] · b[batch, n, k]). A convolution is one such
// product whose rows of `a` are patches of an NHWC image.
struct Product {
  const uint8_t *a, *b;
  const float *scale, *bias, *gain;
  const int* offset;
  const float* a_params;
  const int *b_sums, *b_zero, *a_sums;
  const void* residual;
  const float* scalars;
  void* out;
  float2* range;
  const uint8_t* table;
  const float *a_scales, *rule;
  float* out_scales;
  const int* live;
  void* copy;
  const float* copy_scalars;
  const uint4* mix;
  int batch, m, n, k, a_batched, b_batched;
  Window window;
  Fault* fault;

  // Kernels count K and the channels in bytes.
  template <bool kConvolution, int kElementBytes = 1, class A>
  static Product of(const A& a) {
    Product p{};
    p.a = (uint8_t*)a.a, p.b = (uint8_t*)a.b, p.scale = (float*)a.scale, p.bias = (float*)a.bias;
    p.offset = (int*)a.offset, p.a_params = (float*)a.a_params, p.b_sums = (int*)a.b_sums;
    p.b_zero = (int*)a.b_zero, p.a_sums = (int*)a.a_sums, p.residual = a.residual;
    p.scalars = (float*)a.scalars, p.out = a.out, p.range = (float2*)a.range;
    p.table = (uint8_t*)a.table, p.a_scales = (float*)a.a_scales, p.rule = (float*)a.rule;
    p.out_scales = (float*)a.out_scales, p.live = (int*)a.live, p.gain = (float*)a.gain;
    p.copy = a.copy, p.copy_scalars = (float*)a.copy_scalars, p.mix = (uint4*)a.mix;
    p.batch = a.batch, p.m = a.m, p.n = a.n, p.k = a.k * kElementBytes;
    p.a_batched = a.a_batched, p.b_batched = a.b_batched;
    if constexpr (kConvolution) p.window = Window::of(a, a.pad_value);
    p.window.channels *= kElementBytes;
    p.fault = current_fault();
    return p;
  }

  // The first row of a batch entry, with each operand seen as one tall matrix.
  __host__ __device__ int a_row(int entry) const { return a_batched ? entry * m : 0; }
  __host__ __device__ int b_row(int entry) const { return b_batched ? entry * n : 0; }
  int a_rows() const { return a_row(batch - 1) + m; }
  int b_rows() const { return b_row(batch - 1) + n; }

  // What a convolution reads outside the image: the zero point.
  __device__ uint8_t padding() const { return a_params ? int(a_params[1]) : window.pad_value; }
};

}  // namespace int8cuda
