// The operands and sizes of a GEMM or convolution, in the order of problems/product.py.
#pragma once
#include "launch.cuh"

namespace int8cuda {

struct Window {
  int images, height, width, channels, out_height, out_width;
  int rows, columns, stride_y, stride_x, dilation_y, dilation_x;
  int top, left, bottom, right, pad_value;
};

// out[batch, m, n] = epilogue(a[batch, m, k] · b[batch, n, k]). A convolution is one such
// product whose rows of `a` are patches of an NHWC image.
struct Product {
  const uint8_t *a, *b;
  const float *scale, *bias;
  const int* offset;
  const float* a_params;
  const int *b_sums, *b_zero, *a_sums;
  const void* residual;
  const float* scalars;
  void* out;
  float2* range;
  const uint8_t* table;
  int batch, m, n, k, a_batched, b_batched;
  Window window;

  Product(void* const* t, const int64_t* s, bool is_convolution)
      : a((uint8_t*)t[0]),
        b((uint8_t*)t[1]),
        scale((float*)t[2]),
        bias((float*)t[3]),
        offset((int*)t[4]),
        a_params((float*)t[5]),
        b_sums((int*)t[6]),
        b_zero((int*)t[7]),
        a_sums((int*)t[8]),
        residual(t[9]),
        scalars((float*)t[10]),
        out(t[11]),
        range((float2*)t[12]),
        table((uint8_t*)t[13]),
        batch(s[0]),
        m(s[1]),
        n(s[2]),
        k(s[3]),
        a_batched(s[4]),
        b_batched(s[5]),
        window{} {
    if (!is_convolution) return;
    auto at = [&](int i) { return int(s[6 + i]); };
    window = {at(0), at(1),  at(2),  at(3),  at(4),  at(5),  at(6),  at(7), at(8),
              at(9), at(10), at(11), at(12), at(13), at(14), at(15), at(16)};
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
