// softmax(Q·Kᵀ + mask)·V in one kernel, in int8 or fp16, on CUTLASS's mma.sync atoms.
//
// A quantized model rounds the probabilities after normalizing them, so a row's maximum and sum
// must be known before the second product. Up to kChunk keys, the row's scores stay in the
// registers of kKeyWarps warps, which exchange those two numbers. Longer rows stream their keys
// through an online softmax: fp16 in one pass, and int8 in two, the first for those numbers.
// Either way no score reaches memory.
#pragma once
#include "attention_rows.cuh"
#include "grid_terms.cuh"

namespace int8cuda {

template <class C>
struct MmaAttention : AttentionRows<C> {
  using Rows = AttentionRows<C>;
  using Rows::head, Rows::kColumns, Rows::kInteger, Rows::kRowBytes, Rows::lane, Rows::p,
      Rows::quantization;
  using typename Rows::Outputs, typename Rows::Queries, typename Rows::Sum, typename Rows::T;
  static constexpr int kThreads = 32 * C::kRowWarps * C::kKeyWarps;
  static constexpr int kChunk = C::kKeys * C::kKeyWarps, kRows = 16 * C::kRowWarps;
  static constexpr int kPitch = kRowBytes + 16;  // an odd count of 16 bytes: no bank conflicts
  static_assert(C::kOneChunk || C::kKeyWarps == 1, "streaming leaves all keys to one warp");
  static_assert(C::kRowWarps < 16, "each row warp has a barrier of its own");

  using Metadata = typename Rows::template KeyMetadata<kChunk>;

  struct Shared {
    uint8_t k[kChunk * kPitch], v[kChunk * kPitch];
    Metadata metadata[C::kOneChunk ? 1 : 2];
    uint4 partials[C::kKeyWarps > 1 ? C::kRowWarps * (C::kKeyWarps - 1) * kColumns * 4 : 1];
    float2 statistics[C::kRowWarps][C::kKeyWarps][16];
    float2 ranges[kThreads / 32];
  };

  using Grid = WithGridTerms<C, Shared>;

  Shared& shared;
  const int row_warp = threadIdx.x / 32 / C::kKeyWarps, key_warp = threadIdx.x / 32 % C::kKeyWarps;

  template <int kCount = kChunk>
  __device__ void load_rows(uint8_t* to, const uint8_t* tensor, int pitch, int first_key) {
    constexpr int kCopiesPerRow = kRowBytes / C::kAlignment;
    constexpr int kRowsPerPass = kThreads / kCopiesPerRow;
    const int byte = threadIdx.x % kCopiesPerRow * C::kAlignment;
    const bool exists = kRowBytes == Rows::kHeadBytes || byte < Rows::kHeadBytes;
    const uint8_t* from = Rows::first_key(head, tensor, pitch) + (exists ? byte : 0);
#pragma unroll
    for (int pass = 0; pass < ceil_div(kCount, kRowsPerPass); ++pass) {
      const int row = pass * kRowsPerPass + threadIdx.x / kCopiesPerRow;
      if (kThreads % kCopiesPerRow && threadIdx.x >= kRowsPerPass * kCopiesPerRow) break;
      if (kCount % kRowsPerPass && row >= kCount) break;
      // Keys past the end repeat the last one: the mask gives them no weight.
      const unsigned key = min(first_key + row, Rows::keys(head) - 1);
      copy_to_shared<C::kAlignment>(to + row * kPitch + byte,
                                    from + uint64_t(key) * unsigned(pitch), exists);
    }
  }

  template <int kCount = kChunk>
  __device__ void load_keys(uint8_t* to, Metadata& metadata, int first_key) {
    load_rows<kCount>(to, p.k, p.k_pitch, first_key);
#pragma unroll 1
    for (int i = threadIdx.x; i < kCount; i += kThreads)
      Rows::fetch_metadata(metadata, i, head, first_key + i);
    commit_copies();
  }

  template <int kCount = kChunk>
  __device__ void load_values(int first_key) {
    load_rows<kCount>(shared.v, p.v, p.v_pitch, first_key);
    commit_copies();
  }

  template <int kPending, int kCount = kChunk>
  __device__ void await_keys(Metadata& metadata, int first_key) {
    await_own_copies<kPending>();
#pragma unroll 1
    for (int i = threadIdx.x; i < kCount; i += kThreads)
      Rows::convert_metadata(metadata, metadata, i, first_key + i < Rows::keys(head));
    __syncthreads();
  }

  template <int kTiles>
  __device__ void score(float (&s)[kTiles][4], const Queries& q, const uint8_t* chunk,
                        const Metadata& metadata, int first_key) {
    const int first = key_warp * 8 * kTiles;
    const uint8_t* keys = chunk + (first + lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 16;
    Sum row_terms[4];
    Rows::find_row_terms(row_terms, q);
#pragma unroll
    for (int j = 0; j < kTiles; j += 2) {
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
        if constexpr (C::kZeroPoints) {
#pragma unroll
          for (int e = 0; e < 4; ++e) sums[t][e] += row_terms[e & 2] - key_terms[t][e];
        }
        const int at = first + 8 * (j + t) + lane % 4 * 2;
        Rows::finish_scores(s[j + t], sums[t], metadata, at, first_key + at);
      }
    }
    if constexpr (Grid::kExist)
      Grid::of_warp(shared).template add_to<8 * kTiles>(s, 1, first_key + first);
  }

  // The factor that turns exp(score - maximum) into a probability, over its quantization scale.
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
        factor[half] = Rows::normalizer(exp2_approx(maximum[half] - top), sum);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) factor[half] = Rows::normalizer(1.0f, factor[half]);
    }
  }

  template <int kTiles>
  __device__ void multiply_values(Outputs& out, const float (&s)[kTiles][4],
                                  const float (&factor)[2]) {
    const uint8_t* values = shared.v + key_warp * 8 * kTiles * kPitch;
    if constexpr (kInteger) {
      Sum zero_terms[4] = {};
#pragma unroll
      for (int j = 0; j < kTiles; j += 4) {
        uint32_t a[4], v[4];
        Rows::pack_weights(a, s, j, factor);
        if constexpr (C::kZeroPoints)
          mma<typename C::P, T>(zero_terms, a, quantization.v_zeros, quantization.v_zeros);
        // ldmatrix transposes pairs of bytes. Splitting them gives the even and the odd columns,
        // with the keys in the very order that the scores were left in.
#pragma unroll
        for (int c = 0; c < kColumns / 16; ++c) {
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
      for (int j = 0; j < kTiles; j += 2) {
        uint32_t a[4], v[4];
        Rows::pack_weights(a, s, j, factor);
#pragma unroll
        for (int c = 0; c < kColumns / 16; ++c) {
          load_matrices<true>(v, values + (8 * j + lane % 16) * kPitch + 32 * c + lane / 16 * 16);
          mma<T, T>(out[2 * c], a, v[0], v[1]);
          mma<T, T>(out[2 * c + 1], a, v[2], v[3]);
        }
      }
    }
  }

  // Adds the key warps' outputs up in the first of them. Returns whether this is that warp.
  __device__ bool reduce(Outputs& out) {
    constexpr int kTiles = kColumns / 8;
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

  // All keys at once, kUsed of them for each warp.
  template <int kUsed>
  __device__ void run_resident(int first, int end) {
    constexpr int kCount = kUsed * C::kKeyWarps;
    Queries q;
    Rows::load_queries(q, head, first + 16 * row_warp);
    load_keys<kCount>(shared.k, shared.metadata[0], 0);
    load_values<kCount>(0);
    await_keys<1, kCount>(shared.metadata[0], 0);
#pragma unroll 1
    for (int block = first; block < end; block += kRows) {
      const int row = block + 16 * row_warp;
      // An early exit makes each shuffle check for divergence, which pays only in a ragged batch.
      if (C::kRagged && block != first && row >= end) break;
      float s[kUsed / 8][4];
      alignas(16) Outputs out = {};
      float maximum[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {}, factor[2];
      Rows::begin_rows(row);
      if constexpr (Grid::kExist) Grid::of_warp(shared).find(q, p.distances, row);
      score(s, q, shared.k, shared.metadata[0], 0);
      if (block + kRows < end) Rows::load_queries(q, head, row + kRows);
      online_softmax<true>(s, maximum, total, factor);
      normalizers(factor, maximum, total);
      if (block == first) await_copies<0>();
      multiply_values(out, s, factor);
      if (C::kKeyWarps == 1 || reduce(out)) Rows::store_fragments(out, row);
    }
  }

  // Each row's maximum and sum. V's buffer is idle, so it double-buffers K.
  __device__ void find_max_and_sum(const Queries& q, KeyRange keys, float (&maximum)[2],
                                   float (&total)[2]) {
    load_keys(shared.k, shared.metadata[0], keys.first);
#pragma unroll 1
    for (int key = keys.first, odd = 0; key < keys.end; key += kChunk, odd ^= 1) {
      await_keys<0>(shared.metadata[odd], key);
      if (key + kChunk < keys.end)
        load_keys(odd ? shared.k : shared.v, shared.metadata[odd ^ 1], key + kChunk);
      float s[C::kKeys / 8][4], rescale[2];
      score(s, q, odd ? shared.v : shared.k, shared.metadata[odd], key);
      online_softmax<false>(s, maximum, total, rescale);
    }
    __syncthreads();
  }

  // A chunk's weights are its scores after `exponentiate`, times `factor`. V arrives during the
  // first product, and the next K during the second.
  template <class Exponentiate>
  __device__ void stream(Outputs& out, const Queries& q, KeyRange keys, const float (&factor)[2],
                         Exponentiate exponentiate) {
    load_keys(shared.k, shared.metadata[0], keys.first);
#pragma unroll 1
    for (int key = keys.first; key < keys.end; key += kChunk) {
      await_keys<0>(shared.metadata[0], key);
      load_values(key);
      float s[C::kKeys / 8][4];
      score(s, q, shared.k, shared.metadata[0], key);
      await_copies<0>();
      if (key + kChunk < keys.end) load_keys(shared.k, shared.metadata[0], key + kChunk);
      exponentiate(s);
      multiply_values(out, s, factor);
    }
  }

  __device__ void run_streaming(int first) {
    const int row = first + 16 * row_warp;
    Queries q;
    Rows::load_queries(q, head, row);
    Rows::begin_rows(row);
    if constexpr (Grid::kExist) Grid::of_warp(shared).find(q, p.distances, row);
    alignas(16) Outputs out = {};
    float maximum[2], total[2], factor[2];
    KeyRange keys = Rows::template band_of<kChunk>(head, first, kRows);
#pragma unroll 1
    while (true) {
      maximum[0] = maximum[1] = -FLT_MAX, total[0] = total[1] = 0;
      if constexpr (Rows::kRoundsWeights) {
        find_max_and_sum(q, keys, maximum, total);
      } else {
        stream(out, q, keys, {1.0f, 1.0f}, [&](auto& s) {
          online_softmax<false>(s, maximum, total, factor);
          Rows::scale_rows(out, factor);
        });
      }
      if (!Rows::needs_all_keys(keys, maximum)) break;
      keys = {0, Rows::keys(head)};
      if constexpr (!Rows::kRoundsWeights) Rows::scale_rows(out, {0.0f, 0.0f});
    }
    normalizers(factor, maximum, total);
    if constexpr (Rows::kRoundsWeights) {
      stream(out, q, keys, factor, [&](auto& s) {
#pragma unroll
        for (auto& tile : s)
#pragma unroll
          for (int e = 0; e < 4; ++e) tile[e] = exp2_approx(tile[e] - maximum[e / 2]);
      });
    } else {
      Rows::scale_rows(out, factor);
    }
    Rows::store_fragments(out, row);
  }

  __device__ void run_span(int first, int end) {
    if (C::kRagged && first >= end) return;
    if constexpr (C::kOneChunk) {
      constexpr int kHalf = ceil_div(C::kKeys, 64) * 32;
      if constexpr (C::kRagged && kHalf < C::kKeys) {
        if (head.length <= kHalf * C::kKeyWarps) return run_resident<kHalf>(first, end);
      }
      run_resident<C::kKeys>(first, end);
    } else {
      run_streaming(first);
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
    kernel.head = kernel.head_at(head);
    kernel.run_span(span * spans.rows, min((span + 1) * spans.rows, kernel.queries(kernel.head)));
  }
  if constexpr (C::kRange)
    kernel.output.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x,
                                                kernel.shared.ranges);
}

template <class C, int kSharedBytes>
Status attention_mma(const Arguments& arguments, void*, Stream stream) {
  using K = MmaAttention<C>;
  using L =
      Launch<attention_mma_kernel<C>, K::kThreads, K::Grid::bytes(K::kThreads / 32), kSharedBytes>;
  const AttentionOperands p(arguments, sizeof(typename C::T));
  if (C::kOneChunk && p.keys > K::kChunk) return kTooManyKeys;
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  const int64_t limit = block_limit(C::kRange), heads = int64_t(p.batch) * p.heads;

  // Long spans share one load of K and V, which costs about 32 rows; short ones fill the GPU.
  int64_t best = INT64_MAX;
  Spans spans;
  const int longest = C::kOneChunk ? p.queries : 1;
  for (int rows = K::kRows; rows < longest + K::kRows; rows += K::kRows) {
    const int count = ceil_div(p.queries, rows);
    int64_t cost = ceil_div(heads * count, std::min<int64_t>(resident, limit)) * (rows + 32);
    if (cost < best) best = cost, spans = {rows, cutlass::FastDivmod(count)};
  }
  const int64_t items = heads * spans.per_head.divisor;
  return L::run(items <= limit ? items : std::min<int64_t>(resident, limit), stream, p, spans);
}

}  // namespace int8cuda
