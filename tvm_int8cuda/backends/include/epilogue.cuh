// What happens to an accumulator before it reaches memory. problems/epilogue.py defines it.
#pragma once
#include <algorithm>
#include <utility>

#include "gelu.cuh"
#include "output.cuh"
#include "product.cuh"
#include "row_scales.cuh"

namespace int8cuda {

// A step is a generated struct, with kOperand and apply(): see problems/steps.py.
enum class Operand { none, bias, gain, residual, table };

// (shifted - kRounder) * x in one instruction. x loses two bits, so that its multiple is exact.
__device__ inline float scaled_whole(float shifted, float x) {
  x = __uint_as_float(__float_as_uint(x) + 2 & ~3u);
  return fmaf(shifted, x, -kRounder * x);
}

// Rounds and saturates each value to a byte, and adds kRounder. dp4a picks the byte and adds.
template <class Byte, int N>
__device__ void round_to_bytes(float (&v)[N]) {
  using Word = std::conditional_t<std::is_signed_v<Byte>, int, unsigned>;
  const auto bytes = Packed<Byte, N>::from(v);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    v[i] = __int_as_float(
        __dp4a(Word(bytes.words[i / 4]), Word(1 << i % 4 * 8), Word(__float_as_int(kRounder))));
  }
}

// A value for each of N columns. Lanes that read runs of 16 would meet in the same banks of shared
// memory, so neighbouring groups of four change places in every other 32.
template <class T, int N>
struct ByColumn {
  T values[N];

  __device__ static int flip(unsigned column) { return N > 32 && N % 8 == 0 ? column / 8 & 4 : 0; }
  __device__ T& operator[](unsigned column) { return values[column ^ flip(column)]; }
  __device__ T operator[](unsigned column) const { return values[column ^ flip(column)]; }

  // `first` is a multiple of M.
  template <int M>
  __device__ ByColumn<T, M> slice(unsigned first) const {
    constexpr int kPiece = std::min(M, 4);
    ByColumn<T, M> out;
#pragma unroll
    for (int i = 0; i < M; i += kPiece) {
      const T* from = M <= 4 ? values + (first ^ flip(first))
                             : values + first + (i % 8 ? -flip(first) : flip(first)) + i;
      const auto piece = Packed<T, kPiece>::load(from, 0);
      memcpy(out.values + i, piece.words, sizeof piece.words);
    }
    return out;
  }
};

// What is constant down each of N columns.
template <int N>
struct alignas(N >= 4 ? 16 : 4 * N) Columns {
  ByColumn<float, N> scale, bias, gain;
  ByColumn<int, N> offset, zero;

  template <int M>
  __device__ Columns<M> slice(int first) const {
    return {scale.template slice<M>(first), bias.template slice<M>(first),
            gain.template slice<M>(first), offset.template slice<M>(first),
            zero.template slice<M>(first)};
  }
};

// Safe before await_inputs(): it only warms the cache.
__device__ inline void prefetch_column(const Product& p, int column) {
  if (column >= p.n) return;
  if (p.scale) prefetch_to_l2(p.scale + column);
  if (p.bias) prefetch_to_l2(p.bias + column);
  if (p.gain) prefetch_to_l2(p.gain + column);
  if (p.offset) prefetch_to_l2(p.offset + column);
  if (p.b_sums) prefetch_to_l2(p.b_sums + column);
}

// What is constant along a row.
struct RowTerms {
  int sum;
  float scale;
};

// T has the fields of problems/epilogue.py.
template <class T, class... Steps>
struct Epilogue {
  using Out = typename T::Out;
  using Residual = typename T::Residual;
  static constexpr bool kOffset = T::kOffset, kRowTerm = T::kRowTerm, kOutZero = T::kOutZero;
  static constexpr bool kRange = T::kRange, kTable = T::kTable, kRagged = T::kRagged;
  static constexpr bool kGroupScales = T::kGroupScales, kOutScales = T::kOutScales;
  static constexpr bool kFloatSums = T::kFloatSums;  // the sums come as the bits of floats
  static constexpr int kColumnsPerOutput = T::kColumnsPerOutput;  // two with a gate
  static constexpr bool kMixedResidual = T::kMixedResidual;       // fragment_writer.cuh adds it
  static constexpr bool kResidual =
      (kMixedResidual || ... || (Steps::kOperand == Operand::residual));
  static constexpr bool kCopy = !std::is_void_v<typename T::Copy>;
  static constexpr int kResidualFirst = T::kResidualFirst, kResidualWidth = T::kResidualWidth;
  static constexpr bool kGain = ((Steps::kOperand == Operand::gain) || ...);
  static constexpr bool kLateBias = ((Steps::kOperand == Operand::bias) || ...);
  // The steps are GELU, and perhaps a gain for each column, and folded_gelu() does both.
  static constexpr bool kFoldsGelu = T::kFoldsGelu;
  static constexpr bool kFoldsZero = kFoldsGelu && kOutZero && !(kTable || kCopy || kRange);
  static constexpr float kColumnFactor = kFoldsGelu ? 1 / kGeluUnit : 1;  // on scales and biases
  static constexpr int kScalars = 2 * sizeof...(Steps) + 1;

  static_assert(!std::is_same_v<Out, int32_t> || !(sizeof...(Steps) || kOutZero || kRange),
                "int32 sums are stored as they are");
  static_assert(!kTable || (sizeof(Out) == 1 && !kRange), "a table holds bytes");
  static_assert(!kFloatSums || !(kOffset || kRowTerm), "zero points correct integer sums");
  static_assert(!kCopy || !kOutScales, "a copy is stored by finish()");
  static_assert(kColumnsPerOutput == 1 || !kResidual, "a gated product has no residual");
  static_assert(!kOutScales || (std::is_same_v<Out, int8_t> && !(kOutZero || kRange || kTable)),
                "scaled groups are plain int8");

  float scalars[kScalars];
  float copy_scalars[3];
  const uint8_t* table;
  Output<Out, kRange> output;

  __device__ explicit Epilogue(const Product& p) : table(p.table), output(p.fault) {
    if constexpr (kCopy) {
#pragma unroll
      for (int i = 0; i < 3; ++i) copy_scalars[i] = p.copy_scalars[i];
    }
    if constexpr (sizeof...(Steps) > 0 || kOutZero) {
#pragma unroll
      for (int i = 0; i < kScalars; ++i) scalars[i] = p.scalars[i];
    }
  }

  template <int N>
  __device__ static void gather(Columns<N>& columns, int i, const Product& p, int entry,
                                int column) {
    const bool inside = column < p.n;
    float scale = inside && p.scale ? p.scale[column] : 1.0f;
    float bias = inside && p.bias ? p.bias[column] : 0.0f;
    float gain = inside && p.gain ? p.gain[column] : 1.0f;
    int offset = inside && p.offset ? p.offset[column] : 0;
    const int zero = inside && p.b_zero ? p.b_zero[column] : 0;
    if (inside && p.a_params) {
      scale *= p.a_params[0];
      offset -= int(p.a_params[1]) * (p.b_sums[p.b_row(entry) + column] - p.k * zero);
    }
    if constexpr (kFoldsGelu && kGain) gain *= kGeluUnit / 2 * p.scalars[0] * p.scalars[2];
    columns.scale[i] = scale * kColumnFactor, columns.bias[i] = bias * kColumnFactor;
    columns.gain[i] = gain, columns.offset[i] = offset, columns.zero[i] = zero;
  }

  // Only after await_inputs().
  __device__ static int rows(const Product& p) { return kRagged ? min(*p.live, p.m) : p.m; }

  __device__ static RowTerms row_terms(const Product& p, int entry, int row) {
    const int at = p.a_row(entry) + row;
    return {kRowTerm && row < p.m ? p.a_sums[at] : 0,
            T::kRowScales && row < p.m ? p.a_scales[at] : 1.0f};
  }

  // v[i] belongs to column `first` + i * kColumnsPerOutput.
  template <class Step, int M, int N>
  __device__ void step(float (&v)[M], float x, float y, const Columns<N>& columns, int first,
                       const Packed<Residual, N>& other) const {
    constexpr bool kPrecise = std::is_same_v<Out, float>;
    if constexpr (!std::is_void_v<typename Step::Byte>) round_to_bytes<typename Step::Byte>(v);
#pragma unroll
    for (int i = 0; i < M; ++i) {
      const int column = first + i * kColumnsPerOutput;
      float operand = 0;
      if constexpr (Step::kOperand == Operand::bias) operand = columns.bias[column];
      if constexpr (Step::kOperand == Operand::gain) operand = columns.gain[column];
      if constexpr (Step::kOperand == Operand::residual) operand = other.get(i, y);
      if constexpr (Step::kOperand == Operand::table)
        operand = __ldg(table + __float_as_uint(__fadd_rn(v[i], kRounder)) % 256) - y;
      v[i] = Step::template apply<kPrecise>(v[i], x, y, operand);
    }
  }

  template <int kFrom, int kTo, int M, class... Operands>
  __device__ void run_steps(float (&v)[M], const Operands&... operands) const {
    [[maybe_unused]] int at = 0;
    (((kFrom <= at && at < kTo ? step<Steps>(v, scalars[2 * at], scalars[2 * at + 1], operands...)
                               : void()),
      ++at),
     ...);
  }

  // The table is two cache lines, so L1 serves it as fast as shared memory would.
  template <int N>
  __device__ static Packed<Out, N> looked_up(const uint8_t* table, const float (&v)[N],
                                             float zero) {
    Packed<Out, N> out = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float clipped = fminf(fmaxf(v[i], -zero), 255 - zero);
      const uint32_t index =
          __float_as_uint(__fadd_rn(clipped, kRounder)) - __float_as_uint(kRounder - zero);
      out.words[i / 4] += uint32_t(__ldg(table + index)) << i % 4 * 8;
    }
    return out;
  }

  template <int N>
  __device__ static int corrected(unsigned sum, const Columns<N>& columns, int i, RowTerms row) {
    if constexpr (kOffset) sum += columns.offset[i];
    if constexpr (kRowTerm) sum -= unsigned(columns.zero[i]) * row.sum;
    return sum;
  }

  template <int N>
  __device__ static float scaled(int sum, const Columns<N>& columns, int i, RowTerms row) {
    float v = kFloatSums ? __int_as_float(sum) : float(corrected(sum, columns, i, row));
    if constexpr (T::kRowScales) v *= row.scale;
    return kLateBias ? v * columns.scale[i] : fmaf(v, columns.scale[i], columns.bias[i]);
  }

  // One that has been scaled already, so that a mixed residual could be added.
  template <int N>
  __device__ static float scaled(float mixed, const Columns<N>&, int, RowTerms) {
    return mixed;
  }

  // The outputs of N neighbours in a row, after the last step. See kFoldsZero.
  template <int N, class Sum>
  __device__ void compute(float (&v)[N / kColumnsPerOutput], const Sum (&sums)[N],
                          const Columns<N>& columns, RowTerms row,
                          const Packed<Residual, N>& other) const {
#pragma unroll
    for (int i = 0; i < N; i += kColumnsPerOutput)
      v[i / kColumnsPerOutput] = scaled(sums[i], columns, i, row);
    if constexpr (kFoldsGelu) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float gain = kGain ? columns.gain[i] : kGeluUnit / 2 * scalars[0];
        v[i] = folded_gelu(v[i], gain, kFoldsZero ? scalars[kScalars - 1] : 0.0f);
      }
      return;
    }
    if constexpr (kColumnsPerOutput == 2) {
      float odd[N / 2];
#pragma unroll
      for (int i = 1; i < N; i += 2) odd[i / 2] = scaled(sums[i], columns, i, row);
      run_steps<0, T::kFirstOddStep>(v, columns, 0, other);
      run_steps<T::kFirstOddStep, T::kFirstPairStep>(odd, columns, 1, other);
#pragma unroll
      for (int i = 0; i < N / 2; ++i) v[i] *= odd[i];
    }
    run_steps<T::kFirstPairStep, sizeof...(Steps)>(v, columns, 0, other);
  }

  template <int N>
  __device__ auto copied(const float (&v)[N], const Packed<Out, N>& out) const {
    using Copy = Packed<typename T::Copy, N>;
    float scaled[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
      scaled[i] = (T::kCopyOfBytes ? out.get(i, copy_scalars[1]) : v[i]) * copy_scalars[0];
    return T::kCopyZero ? Copy::from(scaled, copy_scalars[2]) : Copy::from(scaled);
  }

  // Finishes N neighbours in a row, and stores them at `index` if they are `inside` the output.
  template <int N, class Sum>
  __device__ void finish(const Product& p, int64_t index, bool inside, const Sum (&sums)[N],
                         const Columns<N>& columns, RowTerms row,
                         const Packed<Residual, N>& other) {
    static_assert(!kOutScales, "a scale needs a whole group: see fragment_writer.cuh");
    using Stored = Packed<Out, N / kColumnsPerOutput>;
    Stored out;
    if constexpr (std::is_same_v<Out, int32_t>) {
#pragma unroll
      for (int i = 0; i < N; ++i) out.words[i] = corrected(sums[i], columns, i, row);
    } else {
      float v[N / kColumnsPerOutput];
      compute(v, sums, columns, row, other);
      if constexpr (kTable) {
        out = looked_up(p.table, v, kOutZero ? scalars[kScalars - 1] : 0.0f);
      } else if constexpr (kOutZero && !kFoldsZero) {
        out = Stored::from(v, scalars[kScalars - 1]);
      } else {
        out = Stored::from(v);
      }
      if constexpr (kCopy) {
        const auto copy = copied(v, out);
        if (inside) copy.store(p.copy, index, p.fault);
      }
      if constexpr (kRange) {
        if (inside) output.add(v);
      }
    }
    if (inside) output.store(out, p.out, index);
  }
};

}  // namespace int8cuda
