// softmax(Q·Kᵀ + mask)·V in one kernel, in int8 or fp16, on CUTLASS's mma.sync atoms.
//
// A quantized model rounds the probabilities after normalizing them, so a row's maximum and sum
// must be known before the second product. Up to kChunk keys, the row's scores stay in the
// registers of kKeyWarps warps, which exchange those two numbers. Longer rows take two passes over
// K: an online softmax for the two numbers, then the products. Either way no score reaches memory.
#pragma once
#include "attention_rows.cuh"

namespace int8cuda {

template <class C>
struct MmaAttention : AttentionRows<C> {
  using Rows = AttentionRows<C>;
  using Rows::head, Rows::kInteger, Rows::kRowBytes, Rows::lane, Rows::p, Rows::quantization;
  using typename Rows::Outputs, typename Rows::Queries, typename Rows::Scores, typename Rows::Sum,
      typename Rows::T;
  static constexpr int kThreads = 32 * C::kRowWarps * C::kKeyWarps;
  static constexpr int kChunk = C::kKeys * C::kKeyWarps, kRows = 16 * C::kRowWarps;
  static constexpr int kPitch = kRowBytes + 16;  // an odd count of 16 bytes: no bank conflicts
  static_assert(C::kOneChunk || C::kKeyWarps == 1, "two passes leave all keys to one warp");
  static_assert(C::kRowWarps < 16, "each row warp has a barrier of its own");

  struct Shared {
    uint8_t k[kChunk * kPitch], v[kChunk * kPitch];
    float mask[kChunk];
    uint4 partials[C::kKeyWarps > 1 ? C::kRowWarps * (C::kKeyWarps - 1) * C::kHeadSize * 4 : 1];
    float2 statistics[C::kRowWarps][C::kKeyWarps][16];
    float2 ranges[kThreads / 32];
  };

  Shared& shared;
  const int row_warp = threadIdx.x / 32 / C::kKeyWarps, key_warp = threadIdx.x / 32 % C::kKeyWarps;

  __device__ void load_rows(uint8_t* to, const uint8_t* tensor, int pitch, int first_key) {
    constexpr int kPieces = kRowBytes / 16;
    constexpr int kRowsPerPass = kThreads / kPieces;
    const int byte = threadIdx.x % kPieces * 16;
    const uint8_t* from = Rows::first_row(head, tensor, p.keys, pitch) + byte;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kChunk, kRowsPerPass); ++pass) {
      const int row = pass * kRowsPerPass + threadIdx.x / kPieces;
      if (kThreads % kPieces && threadIdx.x >= kRowsPerPass * kPieces) break;
      if (kChunk % kRowsPerPass && row >= kChunk) break;
      // Keys past the end repeat the last one: the mask gives them no weight.
      const unsigned key = min(first_key + row, p.keys - 1);
      copy_to_shared<16>(to + row * kPitch + byte, from + uint64_t(key) * unsigned(pitch), true);
    }
    commit_copies();
  }

  __device__ void load_chunk(int first_key, bool with_values) {
    load_rows(shared.k, p.k, p.k_pitch, first_key);
    if (with_values) load_rows(shared.v, p.v, p.v_pitch, first_key);
#pragma unroll 1
    for (int i = threadIdx.x; i < kChunk; i += kThreads)
      shared.mask[i] = Rows::key_mask(first_key + i, Rows::mask(head));
  }

  __device__ void score(Scores& s, const Queries& q, int row, int first_key) {
    const int first = key_warp * C::kKeys;
    const uint8_t* keys =
        shared.k + (first + lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 16;
    Sum row_terms[4];
    Rows::find_row_terms(row_terms, q);
#pragma unroll
    for (int j = 0; j < C::kKeys / 8; j += 2) {
      Sum sums[2][4] = {}, key_terms[2][4] = {};
#pragma unroll
      for (int i = 0; i < kRowBytes / 32; ++i) {
        uint32_t k[4];
        load_matrices(k, keys + 8 * j * kPitch + 32 * i);
        mma<T, T>(sums[0], q[i], k[0], k[1]);
        mma<T, T>(sums[1], q[i], k[2], k[3]);
        if constexpr (C::kZeroPoints) {
          const uint32_t z = quantization.q_zeros;
          mma<T, T>(key_terms[0], {z, z, z, z}, k[0], k[1]);
          mma<T, T>(key_terms[1], {z, z, z, z}, k[2], k[3]);
        }
      }
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        const int key = first + 8 * (j + t) + lane % 4 * 2;
        const float2 pair = *reinterpret_cast<const float2*>(shared.mask + key);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          if constexpr (C::kZeroPoints) sums[t][e] += row_terms[e & 2] - key_terms[t][e];
          s[j + t][e] = Rows::finished_score(sums[t][e], e % 2 ? pair.y : pair.x,
                                             Rows::clamped(row, e / 2), first_key + key + e % 2);
        }
      }
    }
  }

  // One step of the online softmax. Leaves exp(score - new maximum) in `s`.
  __device__ static void absorb(Scores& s, float (&maximum)[2], float (&total)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = maximum[half], odd = even;
#pragma unroll
      for (auto& tile : s) even = fmaxf(even, tile[2 * half]), odd = fmaxf(odd, tile[2 * half + 1]);
      const float top = quad_max(fmaxf(even, odd));
      even = C::kOneChunk ? 0.0f : total[half] * exp2_approx(maximum[half] - top), odd = 0;
#pragma unroll
      for (auto& tile : s) {
        even += tile[2 * half] = exp2_approx(tile[2 * half] - top);
        odd += tile[2 * half + 1] = exp2_approx(tile[2 * half + 1] - top);
      }
      maximum[half] = top, total[half] = even + odd;
    }
  }

  // The factor that turns exp(score - maximum) into a probability, in steps of its quantization.
  __device__ void normalizers(float (&factor)[2], const float (&maximum)[2],
                              const float (&total)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) factor[half] = quad_sum(total[half]);
    if constexpr (C::kKeyWarps > 1) {
      auto& statistics = shared.statistics[row_warp];
      if (lane % 4 == 0) {
        statistics[key_warp][lane / 4] = {maximum[0], factor[0]};
        statistics[key_warp][lane / 4 + 8] = {maximum[1], factor[1]};
      }
      sync_group(1 + row_warp, 32 * C::kKeyWarps);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float top = -FLT_MAX, sum = 0;
#pragma unroll
        for (auto& warp : statistics) top = fmaxf(top, warp[lane / 4 + 8 * half].x);
#pragma unroll
        for (auto& warp : statistics) {
          float2 theirs = warp[lane / 4 + 8 * half];
          sum = fmaf(theirs.y, exp2_approx(theirs.x - top), sum);
        }
        factor[half] = Rows::share(exp2_approx(maximum[half] - top), sum);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) factor[half] = Rows::share(1.0f, factor[half]);
    }
  }

  __device__ void weigh_values(Outputs& out, const Scores& s, const float (&factor)[2]) {
    const uint8_t* values = shared.v + key_warp * C::kKeys * kPitch;
    if constexpr (kInteger) {
      Sum zero_terms[4] = {};
#pragma unroll
      for (int j = 0; j < C::kKeys / 8; j += 4) {
        uint32_t a[4], v[4];
        Rows::pack_weights(a, s, j, factor);
        if constexpr (C::kZeroPoints)
          mma<typename C::P, T>(zero_terms, a, quantization.v_zeros, quantization.v_zeros);
        // ldmatrix transposes pairs of bytes. Splitting them gives the even and the odd columns,
        // with the keys in the very order that the scores were left in.
#pragma unroll
        for (int c = 0; c < C::kHeadSize / 16; ++c) {
          load_matrices<true>(v, values + (8 * j + lane) * kPitch + 16 * c);
          mma<typename C::P, T>(out[2 * c], a, __byte_perm(v[0], v[1], 0x6420),
                                __byte_perm(v[2], v[3], 0x6420));
          mma<typename C::P, T>(out[2 * c + 1], a, __byte_perm(v[0], v[1], 0x7531),
                                __byte_perm(v[2], v[3], 0x7531));
        }
      }
#pragma unroll
      for (auto& tile : out)
#pragma unroll
        for (int e = 0; e < 4; ++e) tile[e] -= zero_terms[e];
    } else {
#pragma unroll
      for (int j = 0; j < C::kKeys / 8; j += 2) {
        uint32_t a[4], v[4];
        Rows::pack_weights(a, s, j, factor);
#pragma unroll
        for (int c = 0; c < C::kHeadSize / 16; ++c) {
          load_matrices<true>(v, values + (8 * j + lane % 16) * kPitch + 32 * c + lane / 16 * 16);
          mma<T, T>(out[2 * c], a, v[0], v[1]);
          mma<T, T>(out[2 * c + 1], a, v[2], v[3]);
        }
      }
    }
  }

  // Adds the key warps' outputs up in the first of them. Returns whether this is that warp.
  __device__ bool reduce(Outputs& out) {
    constexpr int kTiles = C::kHeadSize / 8;
    uint4* partials = shared.partials + row_warp * (C::kKeyWarps - 1) * kTiles * 32 + lane;
    if (key_warp > 0) {
#pragma unroll
      for (int t = 0; t < kTiles; ++t)
        partials[((key_warp - 1) * kTiles + t) * 32] = reinterpret_cast<uint4&>(out[t]);
    }
    sync_group(1 + row_warp, 32 * C::kKeyWarps);
    if (key_warp > 0) return false;
#pragma unroll
    for (int i = 0; i < (C::kKeyWarps - 1) * kTiles; ++i) {
      uint4 part = partials[i * 32];
#pragma unroll
      for (int e = 0; e < 4; ++e) out[i % kTiles][e] += reinterpret_cast<Sum*>(&part)[e];
    }
    return true;
  }

  __device__ void store(const Outputs& out, int row) {
    constexpr int kRun = kInteger ? 4 : 2, kRuns = C::kHeadSize / 4 / kRun;
    using Out = Packed<typename C::Out, kRun>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = row + lane / 4 + 8 * half;
      const int64_t first = Rows::out_index(query);
      Out runs[kRuns];
#pragma unroll
      for (int c = 0; c < kRuns; ++c) {
        Sum run[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          run[i] = kInteger ? out[2 * c + i % 2][2 * half + i / 2] : out[c][2 * half + i];
        runs[c] = Rows::finished_outputs(run);
      }
      if constexpr (Out::kBytes == 4) {
        // Neighbours trade words, so that four lanes write a whole 32-byte sector at once.
        const bool odd = lane % 2;
#pragma unroll
        for (int c = 0; c < kRuns; c += 2) {
          const uint32_t left = runs[c].words[0], right = runs[c + 1].words[0];
          const uint32_t traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
          const Packed<typename C::Out, 2 * kRun> pair = {odd ? traded : left,
                                                          odd ? right : traded};
          if (query < p.queries) pair.store(p.out, first + (4 * (c + odd) + (lane & 2)) * kRun);
        }
      } else if (query < p.queries) {
#pragma unroll
        for (int c = 0; c < kRuns; ++c) runs[c].store(p.out, first + (4 * c + lane % 4) * kRun);
      }
    }
  }

  __device__ void run_span(int first, int end) {
    Queries q;
    Rows::load_queries(q, head, first + 16 * row_warp);
    if constexpr (C::kOneChunk) load_chunk(0, true);
    if constexpr (C::kOneChunk) await_copies<1>();
#pragma unroll 1
    for (int block = first; block < end; block += kRows) {
      const int row = block + 16 * row_warp;
      Scores s;
      alignas(16) Outputs out = {};
      float maximum[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {}, factor[2];
      if constexpr (C::kOneChunk) {
        score(s, q, row, 0);
        if (block + kRows < end) Rows::load_queries(q, head, row + kRows);
        absorb(s, maximum, total);
        normalizers(factor, maximum, total);
        if (block == first) await_copies<0>();
        weigh_values(out, s, factor);
      } else {
#pragma unroll 1
        for (int key = 0; key < p.keys; key += kChunk) {
          __syncthreads();
          load_chunk(key, false);
          await_copies<0>();
          score(s, q, row, key);
          absorb(s, maximum, total);
        }
        normalizers(factor, maximum, total);
#pragma unroll 1
        for (int key = 0; key < p.keys; key += kChunk) {
          __syncthreads();
          load_chunk(key, true);
          await_copies<0>();
          score(s, q, row, key);
#pragma unroll
          for (auto& tile : s)
#pragma unroll
            for (int e = 0; e < 4; ++e) tile[e] = exp2_approx(tile[e] - maximum[e / 2]);
          weigh_values(out, s, factor);
        }
        if (block + kRows < end) Rows::load_queries(q, head, row + kRows);
      }
      if (C::kKeyWarps == 1 || reduce(out)) store(out, row);
    }
  }
};

// Each head's queries are shared out in spans, one to a block.
struct Spans {
  int rows;
  cutlass::FastDivmod per_head;
};

template <class C>
__global__ __launch_bounds__(MmaAttention<C>::kThreads, C::kOccupancy) void attention_mma_kernel(
    const __grid_constant__ AttentionOperands p, Spans spans) {
  using K = MmaAttention<C>;
  extern __shared__ __align__(1024) uint8_t memory[];
  K kernel{{p}, *reinterpret_cast<typename K::Shared*>(memory)};
  await_inputs();
  for (int item = blockIdx.x; item < p.batch * p.heads * spans.per_head.divisor;
       item += gridDim.x) {
    if (item != blockIdx.x) __syncthreads();
    int head, span;
    spans.per_head(head, span, item);
    kernel.head = Head(p, head);
    kernel.run_span(span * spans.rows, min((span + 1) * spans.rows, p.queries));
  }
  if constexpr (C::kRange)
    kernel.range.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x,
                                               kernel.shared.ranges);
}

template <class C>
Status attention_mma(const Arguments& arguments, void*, cudaStream_t stream) {
  using K = MmaAttention<C>;
  using L = Launch<attention_mma_kernel<C>, K::kThreads, sizeof(typename K::Shared)>;
  const AttentionOperands p(arguments, sizeof(typename C::T));
  if (C::kOneChunk && p.keys > K::kChunk) return kTooManyKeys;
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  const int64_t limit = block_limit(C::kRange), heads = int64_t(p.batch) * p.heads;

  // Long spans share one load of K and V, which costs about 32 rows; short ones fill the GPU.
  int64_t best = INT64_MAX;
  Spans spans;
  for (int rows = K::kRows; rows < p.queries + K::kRows; rows += K::kRows) {
    const int count = ceil_div(p.queries, rows);
    int64_t cost = ceil_div(heads * count, std::min<int64_t>(resident, limit)) * (rows + 32);
    if (cost < best) best = cost, spans = {rows, cutlass::FastDivmod(count)};
  }
  const int64_t items = heads * spans.per_head.divisor;
  return L::run(items <= limit ? items : std::min<int64_t>(resident, limit), stream, p, spans);
}

}  // namespace int8cuda
