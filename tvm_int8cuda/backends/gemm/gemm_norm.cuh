// The Hopper GEMM with the norm of its rows in the epilogue: see problems/kinds/tailed_gemms.py.
#pragma once
#include "gemm_wgmma.cuh"
#include "row_statistics.cuh"

namespace int8cuda {

template <class C, class T>
struct NormTail {
  static constexpr int kParts = T::kParts, kConcurrentTiles = kParts;
  static constexpr int kVector = C::kVector;
  static constexpr int kRows = C::kTileM / (C::kPingPong ? 1 : C::kConsumers) / 32;
  static_assert(C::Epilogue::kColumnsPerOutput == 1 && !C::kConvolution, "it follows a plain GEMM");
  static constexpr bool kKeepsValues = true, kClustered = T::kClustered;
  using Share = RowShare<kParts, kRows>;
  using Exchange =
      std::conditional_t<kClustered, ClusterExchange<kParts, kRows>, GridExchange<kParts, kRows>>;

  struct Operands {
    const float *gamma, *beta, *scalars;
    void *quantized, *sum;
    Board board;
    bool clears_board;  // for later kernels, in one that has no use for it

    Operands for_first_pass() const {
      Operands first = *this;
      first.board.only_publishes = true;
      return first;
    }
  };

  struct alignas(16) Shared : Exchange::Shared {
    ByColumn<float, C::kTileN> gamma, beta;
  };

  const Product& p;
  const Operands& o;
  const Shared& shared;
  Exchange exchange;
  const float epsilon, zero;
  bool clears_board;

  // All tiles of a block lie in the same columns.
  __device__ NormTail(const Product& p, const Operands& o, Shared& shared, int column)
      : p(p),
        o(o),
        shared(shared),
        exchange(o.board, shared, column / C::kTileN),
        epsilon(o.scalars[0]),
        zero(o.scalars[2]),
        clears_board(kClustered && o.clears_board && threadIdx.x < 128) {
    const float gain = o.scalars[1];
    for (int i = threadIdx.x % 128; i < C::kTileN; i += 128)
      shared.gamma[i] = o.gamma[column + i] * gain, shared.beta[i] = o.beta[column + i] * gain;
  }

  // Subtracts a thread's own mean from its values. `of_quad` is a mean and a sum of squares.
  template <int kVectors>
  __device__ float centre(float (&values)[kVectors][kVector], float2& of_quad) const {
    constexpr int kCount = kVectors * kVector;
    float sums[2] = {}, squares[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i % 2] += values[i / kVector][i % kVector];
    const float own = T::kCentres ? (sums[0] + sums[1]) * (1.0f / kCount) : 0.0f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float& value = values[i / kVector][i % kVector];
      if constexpr (T::kCentres) value -= own;
      squares[i % 2] = fmaf(value, value, squares[i % 2]);
    }
    const float mean = T::kCentres ? quad_sum(own) * 0.25f : 0.0f;
    const float total =
        quad_sum(fmaf((own - mean) * (own - mean), kCount, squares[0] + squares[1]));
    of_quad = {mean, total};
    return own;
  }

  // The row's mean, and the reciprocal of its deviation.
  __device__ float2 merge(const typename Share::Parts& parts) const {
    float mean = 0, squares = 0;
#pragma unroll
    for (const float2& each : parts) mean += each.x;
    mean = T::kCentres ? Share::total(mean) * (1.0f / kParts) : 0.0f;
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      const float off = Share::has_part(i) ? parts[i].x - mean : 0.0f;
      squares += fmaf(off * off, C::kTileN, parts[i].y);
    }
    return {mean, rsqrtf(fmaf(Share::total(squares), 1.0f / (kParts * C::kTileN), epsilon))};
  }

  template <class Writer>
  __device__ void store_sum(const Writer& writer, const typename Writer::Values& values) const {
    Output<typename T::Sum, false> sum(p.fault);
#pragma unroll
    for (int v = 0; v < Writer::kVectors; ++v) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto run = Packed<typename T::Sum, kVector>::from(values[r][v]);
        if (writer.inside(r, v)) sum.store(run, o.sum, writer.index(r, v));
      }
    }
  }

  template <class Writer, class E, class Sums>
  __device__ void write(Writer& writer, E& epilogue, const Sums& sums,
                        const Columns<C::kTileN>& columns) {
    constexpr int kVectors = Writer::kVectors;
    typename Writer::Values values;
    writer.compute(values, epilogue, sums, columns, 0);
    if constexpr (!std::is_void_v<typename T::Sum>) store_sum(writer, values);
    float own[kRows];
    float2 mine;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float2 of_quad;
      own[r] = centre(values[r], of_quad);
      if (r == 0 || r == Share::row()) mine = of_quad;
    }
    typename Share::Parts parts;
    const int row = writer.row(Share::row());
    if (!exchange.exchange(mine, row, row < writer.rows, parts)) return;
    const float2 whole = merge(parts);
    float slope[kRows], offset[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      slope[r] = __shfl_sync(~0u, whole.y, r, 4);
      offset[r] = (own[r] - __shfl_sync(~0u, whole.x, r, 4)) * slope[r];
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int column = Writer::column(v);
      const auto gamma = shared.gamma.template slice<kVector>(column);
      const auto beta = shared.beta.template slice<kVector>(column);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        auto& run = values[r][v];
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          run[i] = fmaf(fmaf(run[i], slope[r], offset[r]), gamma[i], beta[i]);
        using Quantized = Packed<typename T::Quantized, kVector>;
        const auto bytes = T::kOutZero ? Quantized::from(run, zero) : Quantized::from(run);
        bytes.store_if(writer.inside(r, v), o.quantized, writer.index(r, v));
      }
    }
    if (clears_board) o.board.clear(128), clears_board = false;
  }
};

template <int kThreads>
__global__ __launch_bounds__(kThreads) void clear_board_kernel(const Board board) {
  await_inputs();
  board.clear(kThreads);
}

template <class C, class T, int kSharedBytes>
Status gemm_norm(const Arguments& a, void*, Stream stream) {
  const Board board = {static_cast<Board::Entry*>(a.board), (int*)a.tag, int(a.m)};
  if constexpr (!T::kClustered) {
    constexpr int kThreads = 256;
    const int64_t blocks =
        std::min<int64_t>(ceil_div<int64_t>(Board::kMaxParts * a.m, kThreads), 512);
    if (a.opens_board)
      INT8CUDA_TRY((Launch<clear_board_kernel<kThreads>, kThreads>::run(blocks, stream, board)));
  }
  return launch_wgmma<C, NormTail<C, T>, kSharedBytes>(
      a,
      {(float*)a.gamma, (float*)a.beta, (float*)a.norm_scalars, a.quantized, a.sum, board,
       a.opens_board != 0},
      stream);
}

}  // namespace int8cuda
