// The epilogue as a kernel of its own, after a library has left raw int32 sums in memory.
#pragma once
#include <algorithm>

#include "epilogue.cuh"

namespace int8cuda {

// A library that takes signed bytes only gets uint8 less 128. With a' and b' as it saw them,
// a·b = a'·b' + 128 Σb' (if a was shifted) + 128 Σa' (if b was) + 128² K (if both were).
struct Unshift {
  const int *b_sums = nullptr, *a_sums = nullptr;
};

constexpr int kPassThreads = 256, kPassRows = 4;

template <class E, int kVector>
__global__ __launch_bounds__(kPassThreads) void epilogue_pass_kernel(
    const __grid_constant__ Product p, const int* raw, int pitch, Unshift unshift) {
  __shared__ float2 scratch[kPassThreads / 32];
  E epilogue(p);
  await_inputs();
  const int vectors = p.n / kVector, rows = E::rows(p), bands = ceil_div(rows, kPassRows);
  for (int64_t item = int64_t(blockIdx.x) * kPassThreads + threadIdx.x;
       item < int64_t(p.batch) * bands * vectors; item += int64_t(gridDim.x) * kPassThreads) {
    const int column = item % vectors * kVector, band = item / vectors;
    const int entry = band / bands, first_row = band % bands * kPassRows;
    Packed<int, kVector> loaded[kPassRows];
#pragma unroll
    for (int r = 0; r < kPassRows; ++r)
      loaded[r] =
          loaded[r].load(raw, int64_t(entry * p.m + min(first_row + r, p.m - 1)) * pitch + column);
    Columns<kVector> columns;
    unsigned shift[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      E::gather(columns, i, p, entry, column + i);
      shift[i] = unshift.b_sums ? unshift.b_sums[p.b_row(entry) + column + i] : 0;
    }
#pragma unroll
    for (int r = 0; r < kPassRows; ++r) {
      const int row = first_row + r;
      if (row >= rows) break;
      unsigned row_shift = unshift.a_sums ? unshift.a_sums[p.a_row(entry) + row] : 0;
      if (unshift.a_sums && unshift.b_sums) row_shift += 128 * p.k;
      int sums[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) sums[i] = loaded[r].words[i] + 128 * (shift[i] + row_shift);
      const int64_t index = int64_t(entry * p.m + row) * p.n + column;
      Packed<typename E::Residual, kVector> residual{};
      if constexpr (E::kResidual) residual = residual.load(p.residual, index);
      epilogue.finish(p, index, true, sums, columns, E::row_terms(p, entry, row), residual);
    }
  }
  if constexpr (E::kRange)
    epilogue.output.template publish<kPassThreads>(p.range, blockIdx.x, gridDim.x, scratch);
}

// Rows of `raw` are `pitch` elements apart. kVector divides both that and N.
template <class E, int kVector>
Status epilogue_pass(const Product& p, const int* raw, int pitch, Unshift unshift, Stream stream) {
  const int64_t items = int64_t(p.batch) * ceil_div(p.m, kPassRows) * (p.n / kVector);
  const int64_t blocks = std::min(ceil_div<int64_t>(items, kPassThreads), block_limit(E::kRange));
  return Launch<epilogue_pass_kernel<E, kVector>, kPassThreads>::run(blocks, stream, p, raw, pitch,
                                                                     unshift);
}

}  // namespace int8cuda
