// From tensor-core accumulators straight to global memory.
//
// The hardware gives each thread two neighbouring columns in every eight. Both GEMMs load the rows
// of B into shared memory in a shuffled order, so that a thread ends up with kRun neighbours
// instead. That makes 16-byte stores possible with no trip through shared memory.
#pragma once
#include <algorithm>

#include "../include/epilogue.cuh"
#include "../include/mixed_residual.cuh"

namespace int8cuda {

// The column of the output that row `row` of B's tile in shared memory holds.
template <int kRun>
__device__ constexpr int shuffled_column(int row) {
  int within = row % (4 * kRun);
  return row - within + within / 2 % 4 * kRun + within / 8 * 2 + within % 2;
}

// A thread's rows, in fragments that lie kStride rows apart.
template <int kStride>
struct SpacedRows {
  int first;
  __device__ SpacedRows(int warp_row) : first(warp_row + threadIdx.x % 32 / 4) {}
  __device__ int operator()(int r) const { return first + r / 2 * kStride + r % 2 * 8; }
};

// For one warp with kTiles fragments of 16 × kWidth, kRowStride rows apart. It stores kVector
// elements at a time: kRun, or 1 when N is odd. With kWhole, no column lies past N.
template <class E, int kTiles, int kRowStride, int kWidth, int kRun, int kVector,
          class Rows = SpacedRows<kRowStride>, bool kWhole = false, int kSpareRegisters = 32>
struct FragmentWriter {
  using Residual = Packed<typename E::Residual, kVector>;
  static constexpr int kRows = 2 * kTiles, kVectors = kWidth / 4 / kVector;
  using Values = float[kRows][kVectors][kVector / E::kColumnsPerOutput];
  // As much of a residual as fits beside the accumulators is fetched while the product runs.
  static constexpr int kAhead = std::min(kVectors, kSpareRegisters / (kRows * Residual::kWords));
  static_assert(kWidth % (4 * kRun) == 0 && kRun % kVector == 0, "a quad stores whole runs");
  static_assert(!E::kMixedResidual || kVector == kMixRun, "a quad's runs are one block");

  const Product& p;
  Rows row;
  int entry, first_column, rows;
  Residual residuals[kRows][kVectors];

  __device__ FragmentWriter(const Product& p, int entry, Rows row, int column, bool fetches = true)
      : p(p), row(row), entry(entry), first_column(column), rows(E::rows(p)) {
    if (fetches) fetch_ahead();
  }

  __device__ void fetch_ahead() {
    if constexpr (E::kResidual) {
#pragma unroll
      for (int v = 0; v < kAhead; ++v) fetch_residuals(v);
    }
  }

  __device__ static constexpr int past_first(int v) {
    return v * kVector / kRun * 4 * kRun + v * kVector % kRun;
  }
  __device__ static int column(int v) { return threadIdx.x % 4 * kRun + past_first(v); }
  __device__ bool inside(int r, int v) const {
    return row(r) < rows && (kWhole || first_column + column(v) < p.n);
  }
  // What depends on v is added last, so that it becomes the constant offset of an instruction.
  __device__ int64_t index(int r, int v) const {
    constexpr int kShift = E::kColumnsPerOutput - 1;
    const uint64_t first = uint64_t(unsigned(entry * p.m + row(r))) * unsigned(p.n >> kShift) +
                           unsigned((first_column + column(0)) >> kShift);
    return first + (past_first(v) >> kShift);
  }

  __device__ int64_t residual_index(int r, int v) const {
    if constexpr (E::kResidualWidth == 0) return index(r, v);
    return int64_t(row(r)) * E::kResidualWidth + E::kResidualFirst + first_column + column(v);
  }

  __device__ void fetch_residuals(int v) {
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      residuals[r][v] =
          inside(r, v) ? Residual::load(p.residual, residual_index(r, v)) : Residual{};
  }

  // Where value i of a run lies in its fragment's accumulators.
  __device__ static constexpr int slot(int r, int v, int i) {
    const int nth = v * kVector + i;
    return nth / 2 * 4 + r % 2 * 2 + nth % 2;
  }

  // This warp's columns start at `shared_first` in `columns`. Sums are floats only after mix().
  template <class Sum, int N, class Visit>
  __device__ void each_run(const Sum (&sums)[kTiles][kWidth / 2], const Columns<N>& columns,
                           int shared_first, Visit visit) {
    constexpr bool kMixed = std::is_same_v<Sum, float>, kFetches = E::kResidual && !kMixed;
    RowTerms terms[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) terms[r] = E::row_terms(p, entry, row(r));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kFetches && !kAhead) fetch_residuals(v);
      const auto mine = columns.template slice<kVector>(shared_first + column(v));
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        std::conditional_t<kMixed, float, int> run[kVector];
#pragma unroll
        for (int i = 0; i < kVector; ++i) run[i] = sums[r / 2][slot(r, v, i)];
        visit(r, v, run, mine, terms[r], residuals[r][v]);
      }
      if (kFetches && kAhead && v + kAhead < kVectors) fetch_residuals(v + kAhead);
    }
  }

  // The start of an epilogue with a mixed residual: `mixed` gets the scaled sums, and `matrix` adds
  // the residual to them.
  template <int N, class Matrix>
  __device__ void mix(float (&mixed)[kTiles][kWidth / 2], const Matrix& matrix,
                      const uint32_t (&sums)[kTiles][kWidth / 2], const Columns<N>& columns,
                      int shared_first) {
    const auto visit = [&](int r, int v, const int (&run)[kVector], const Columns<kVector>& mine,
                           RowTerms terms, const Residual& lower) {
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        mixed[r / 2][slot(r, v, i)] = E::scaled(run[i], mine, i, terms);
      if (r % 2) matrix.add(mixed[r / 2] + slot(0, v, 0), {residuals[r & ~1][v], lower}, v);
    };
    each_run(sums, columns, shared_first, visit);
  }

  template <class Sums, int N>
  __device__ void compute(Values& values, const E& epilogue, const Sums& sums,
                          const Columns<N>& columns, int shared_first) {
    each_run(sums, columns, shared_first, [&](int r, int v, const auto&... operands) {
      epilogue.compute(values[r][v], operands...);
    });
  }

  template <class Sums, int N>
  __device__ void write(E& epilogue, const Sums& sums, const Columns<N>& columns,
                        int shared_first) {
    if constexpr (E::kOutScales) {
      Values values;
      compute(values, epilogue, sums, columns, shared_first);
      write_groups(values);
    } else {
      each_run(sums, columns, shared_first, [&](int r, int v, const auto&... operands) {
        epilogue.finish(p, index(r, v), inside(r, v), operands...);
      });
    }
  }

  // The four lanes of a quad hold a row's group between them.
  __device__ void write_groups(Values& values) const {
    constexpr int kPerGroup = kGroup * E::kColumnsPerOutput / 4 / kVector;
    static_assert(kVectors % kPerGroup == 0, "a warp holds whole groups");
    const ScaleRule rule(p.rule);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int first = 0; first < kVectors; first += kPerGroup) {
        float largest = 0;
#pragma unroll
        for (int v = first; v < first + kPerGroup; ++v)
          largest = largest_magnitude(values[r][v], largest);
        const float scale = rule.template scale<4>(largest), reciprocal = __frcp_rn(scale);
        if (!inside(r, first)) continue;
        if (threadIdx.x % 4 == 0) p.out_scales[uint64_t(index(r, first)) / kGroup] = scale;
#pragma unroll
        for (int v = first; v < first + kPerGroup; ++v)
          quantized(values[r][v], reciprocal).store(p.out, index(r, v));
      }
    }
  }
};

}  // namespace int8cuda
