// The Hopper GEMM with the norm and rotation of attention's heads in the epilogue: see
// problems/kinds/tailed_gemms.py. A tile holds whole heads of one of Q, K and V, and a quad a
// head's row.
#pragma once
#include <cutlass/fast_math.h>

#include "gemm_wgmma.cuh"

namespace int8cuda {

template <class C, class T>
struct HeadsTail {
  static constexpr int kConcurrentTiles = 1, kRun = C::kRun, kSize = T::kHeadSize;
  static constexpr int kRuns = kSize / (4 * kRun), kHeads = C::kTileN / kSize;
  static constexpr bool kKeepsValues = true, kClustered = false;
  static_assert(C::kVector == kRun && kSize % (4 * kRun) == 0, "a head is whole runs of a quad");
  static_assert(C::kTileN % kSize == 0, "a tile is whole heads");
  static_assert(kRuns == 1 || kRuns % 2 == 0, "half a head is whole runs, or half a quad");
  static_assert(C::Epilogue::kColumnsPerOutput == 1 && !C::kConvolution, "it follows a plain GEMM");
  using Floats = Packed<float, kRun>;
  using Row = float[kHeads * kRuns][kRun];

  struct Operands {
    const float *affine, *cos, *sin;
    const float4* scalars;
    const int* places;
    int starts[2];  // the first columns of the second and third parts
    cutlass::FastDivmod by_table_rows;
  };
  using Shared = StoreTile::Shared;

  const Product& p;
  const Operands& o;

  __device__ HeadsTail(const Product& p, const Operands& o, Shared&, int) : p(p), o(o) {}

  __device__ static void normalize(float (*runs)[kRun], float epsilon) {
    float sum = 0, squares[2] = {};
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) sum += runs[i / kRun][i % kRun];
    const float mean = T::kCentred ? quad_sum(sum) * (1.0f / kSize) : 0.0f;
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) {
      float& value = runs[i / kRun][i % kRun];
      if constexpr (T::kCentred) value -= mean;
      squares[i % 2] = fmaf(value, value, squares[i % 2]);
    }
    const float factor = rsqrtf(fmaf(quad_sum(squares[0] + squares[1]), 1.0f / kSize, epsilon));
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) runs[i / kRun][i % kRun] *= factor;
  }

  template <class Writer>
  __device__ void normalize(typename Writer::Values& values, int part, float epsilon) const {
#pragma unroll
    for (Row& row : values) {
#pragma unroll
      for (int head = 0; head < kHeads; ++head) normalize(row + head * kRuns, epsilon);
    }
#pragma unroll
    for (int v = 0; v < kRuns; ++v) {
      const int at = 2 * kSize * part + Writer::column(v);
      const auto gamma = Floats::load(o.affine, at), beta = Floats::load(o.affine, at + kSize);
#pragma unroll
      for (Row& row : values) {
#pragma unroll
        for (int i = 0; i < kHeads * kRun; ++i) {
          float& value = row[i / kRun * kRuns + v][i % kRun];
          value = fmaf(value, gamma.get(i % kRun), beta.get(i % kRun));
        }
      }
    }
  }

  // Four columns at a time, with their partners, as there are few registers for the angles.
  template <class Writer>
  __device__ void rotate(Row& row, int position) const {
    constexpr int kSides = kRuns > 1 && !T::kInterleaved ? 2 : 1, kApart = kRuns / kSides;
#pragma unroll
    for (int group = 0; group < kApart * kRun / 4; ++group) {
      const int v = 4 * group / kRun, first = 4 * group % kRun;
      Packed<float, 4> cos[kSides], sin[kSides];
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        const int64_t at = int64_t(position) * kSize + Writer::column(v + side * kApart) + first;
        cos[side] = Packed<float, 4>::load(o.cos, at),
        sin[side] = Packed<float, 4>::load(o.sin, at);
      }
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        float x[kSides][4];
#pragma unroll
        for (int i = 0; i < 4 * kSides; ++i)
          x[i / 4][i % 4] = row[head * kRuns + v + i / 4 * kApart][first + i % 4];
#pragma unroll
        for (int n = 0; n < 4 * kSides; ++n) {
          const int side = n / 4, i = n % 4;
          const float partner = T::kInterleaved ? x[0][i ^ 1]
                                : kSides == 2   ? x[kSides - 1 - side][i]
                                                : __shfl_xor_sync(~0u, x[0][i], 2);
          row[head * kRuns + v + side * kApart][first + i] =
              fmaf(x[side][i], cos[side].get(i), partner * sin[side].get(i));
        }
      }
    }
  }

  template <class Writer, class E, class Sums>
  __device__ void write(Writer& writer, E& epilogue, const Sums& sums,
                        const Columns<C::kTileN>& columns) const {
    static_assert(!E::kRange, "no range is gathered here");
    const int part = (writer.first_column >= o.starts[0]) + (writer.first_column >= o.starts[1]);
    const float4 scalars = o.scalars[part];
    int positions[Writer::kRows];
#pragma unroll
    for (int r = 0; r < Writer::kRows; ++r) {
      const bool is_live = writer.row(r) < writer.rows;
      positions[r] = !is_live                    ? 0
                     : E::kRagged && T::kRotates ? o.places[writer.row(r)]
                                                 : writer.row(r);
    }
    typename Writer::Values values;
    writer.compute(values, epilogue, sums, columns, 0);
    if (part < T::kChanged) {
      if constexpr (T::kNormed) normalize<Writer>(values, part, scalars.w);
      if constexpr (T::kRotates) {
#pragma unroll
        for (int r = 0; r < Writer::kRows; ++r)
          rotate<Writer>(values[r], o.by_table_rows.rem(positions[r]));
      }
    }
#pragma unroll
    for (int r = 0; r < Writer::kRows; ++r) {
#pragma unroll
      for (int v = 0; v < Writer::kVectors; ++v) {
        using Out = Packed<typename E::Out, kRun>;
#pragma unroll
        for (float& value : values[r][v]) value *= scalars.y;
        const Out out = T::kOutZero ? Out::from(values[r][v], scalars.z) : Out::from(values[r][v]);
        if (writer.row(r) < writer.rows) epilogue.output.store(out, p.out, writer.index(r, v));
      }
    }
  }
};

template <class C, class T, int kSharedBytes>
Status gemm_heads(const Arguments& a, void*, Stream stream) {
  return launch_wgmma<C, HeadsTail<C, T>, kSharedBytes>(a,
                                                        {(float*)a.affine,
                                                         (float*)a.cos,
                                                         (float*)a.sin,
                                                         (float4*)a.head_scalars,
                                                         (int*)a.places,
                                                         {int(a.start1), int(a.start2)},
                                                         cutlass::FastDivmod(a.table_rows)},
                                                        stream);
}

}  // namespace int8cuda
