// softmax(Q·Kᵀ + mask)·V in one kernel, in int8 or fp16, on CUTLASS's mma.sync atoms.
//
// A quantized model rounds the probabilities after normalizing them, so a row's maximum and sum
// must be known before the second product. Up to kChunk keys, the row's scores stay in the
// registers of kKeyWarps warps, which exchange those two numbers. Longer rows take two passes over
// K: an online softmax for the two numbers, then the products. Either way no score reaches memory.
#pragma once
#include <cutlass/fast_math.h>

#include <algorithm>
#include <cfloat>

#include "../cuda/mma.cuh"
#include "../cuda/packed.cuh"
#include "../cuda/range.cuh"

namespace int8cuda {

// In the order of problems/attention.py.
struct AttentionOperands {
  const uint8_t *q, *k, *v;
  const float *mask, *scalars;
  void* out;
  float2* range;
  int batch, heads, queries, keys;
  int q_pitch, k_pitch, v_pitch;  // in bytes
  int64_t mask_batch_stride, mask_head_stride;
  int spans, span_rows;  // each head's queries are shared out in spans, one to a block
  cutlass::FastDivmod by_spans, by_heads;
};

__device__ inline float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Scores are kept in units of log 2. Huge masks are only shifted, so that -FLT_MAX stays finite and
// a fully masked row comes out uniform, as in ONNX.
__device__ inline float mask_in_log2(float mask) {
  return fmaf(fmaxf(mask, -1e30f), 0.44269504f, mask);
}

__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

template <class C>
struct Attention {
  using T = typename C::T;
  static constexpr bool kInteger = sizeof(T) == 1;
  using Sum = std::conditional_t<kInteger, uint32_t, float>;
  static constexpr int kThreads = 32 * C::kRowWarps * C::kKeyWarps;
  static constexpr int kChunk = C::kKeys * C::kKeyWarps, kRows = 16 * C::kRowWarps;
  static constexpr int kRowBytes = C::kHeadSize * sizeof(T);
  static constexpr int kPitch = kRowBytes + 16;  // an odd count of 16 bytes: no bank conflicts

  struct Shared {
    uint8_t k[kChunk * kPitch], v[kChunk * kPitch];
    float mask[kChunk];
    uint4 partials[C::kKeyWarps > 1 ? C::kRowWarps * (C::kKeyWarps - 1) * C::kHeadSize * 4 : 1];
    float2 statistics[C::kRowWarps][C::kKeyWarps][16];
    float2 ranges[kThreads / 32];
  };

  using Queries = uint32_t[kRowBytes / 32][4];
  using Scores = float[C::kKeys / 8][4];
  using Outputs = Sum[C::kHeadSize / 8][4];

  const AttentionOperands& p;
  Shared& shared;
  const int lane = threadIdx.x % 32;
  const int row_warp = threadIdx.x / 32 / C::kKeyWarps, key_warp = threadIdx.x / 32 % C::kKeyWarps;
  const float score_scale = p.scalars[0] * 1.44269504f, probability_gain = p.scalars[1];
  const float out_scale = p.scalars[2], out_zero = p.scalars[3];
  int entry, head;
  Range range;

  __device__ static float to_float(Sum sum) {
    if constexpr (kInteger) return float(int(sum));
    return sum;
  }

  __device__ const uint8_t* first_row(const uint8_t* tensor, int rows, int pitch) const {
    return tensor + int64_t(entry) * rows * pitch + head * kRowBytes;
  }

  __device__ const float* mask() const {
    return p.mask + entry * p.mask_batch_stride + head * p.mask_head_stride;
  }

  __device__ void load_rows(uint8_t* to, const uint8_t* tensor, int pitch, int first_key) {
    constexpr int kPieces = kRowBytes / 16;
    constexpr int kRowsPerPass = kThreads / kPieces;
    const int byte = threadIdx.x % kPieces * 16;
    const uint8_t* from = first_row(tensor, p.keys, pitch) + byte;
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
    for (int i = threadIdx.x; i < kChunk; i += kThreads) {
      int key = first_key + i;
      shared.mask[i] = key >= p.keys ? -INFINITY : C::kKeyMask ? mask_in_log2(mask()[key]) : 0.0f;
    }
  }

  // The thread's upper (0) or lower (1) row. Rows past the end repeat the last and are not stored.
  __device__ int clamped(int row, int half) const {
    return min(row + lane / 4 + 8 * half, p.queries - 1);
  }

  __device__ void load_queries(Queries& q, int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto from = reinterpret_cast<const uint32_t*>(first_row(p.q, p.queries, p.q_pitch) +
                                                    int64_t(clamped(row, half)) * p.q_pitch);
#pragma unroll
      for (int i = 0; i < kRowBytes / 16; ++i) q[i / 2][i % 2 * 2 + half] = from[4 * i + lane % 4];
    }
  }

  __device__ void score(Scores& s, const Queries& q, int row, int first_key) {
    const int first = key_warp * C::kKeys;
    const uint8_t* keys =
        shared.k + (first + lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 16;
#pragma unroll
    for (int j = 0; j < C::kKeys / 8; j += 2) {
      Sum sums[2][4] = {};
#pragma unroll
      for (int i = 0; i < kRowBytes / 32; ++i) {
        uint32_t k[4];
        load_matrices(k, keys + 8 * j * kPitch + 32 * i);
        mma<T, T>(sums[0], q[i], k[0], k[1]);
        mma<T, T>(sums[1], q[i], k[2], k[3]);
      }
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        const int key = first + 8 * (j + t) + lane % 4 * 2;
        const float2 pair = *reinterpret_cast<const float2*>(shared.mask + key);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          float added = e % 2 ? pair.y : pair.x;
          if constexpr (C::kFullMask) {
            added += mask_in_log2(mask()[int64_t(clamped(row, e / 2)) * p.keys +
                                         min(first_key + key + e % 2, p.keys - 1)]);
          }
          s[j + t][e] = fmaf(to_float(sums[t][e]), score_scale, added);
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

  __device__ float share(float part, float total) const {
    return C::kEmptyRowsZero && total == 0 ? 0.0f : __fdividef(probability_gain * part, total);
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
        factor[half] = share(exp2_approx(maximum[half] - top), sum);
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) factor[half] = share(1.0f, factor[half]);
    }
  }

  __device__ void weigh_values(Outputs& out, const Scores& s, const float (&factor)[2]) {
    const uint8_t* values = shared.v + key_warp * C::kKeys * kPitch;
    auto weight = [&](int tile, int half, int i) { return s[tile][2 * half + i] * factor[half]; };
    if constexpr (kInteger) {
#pragma unroll
      for (int j = 0; j < C::kKeys / 8; j += 4) {
        uint32_t a[4], v[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          int tile = j + i / 2 * 2, half = i % 2;
          a[i] = pack_bytes<typename C::P>(weight(tile, half, 0), weight(tile, half, 1),
                                           weight(tile + 1, half, 0), weight(tile + 1, half, 1));
        }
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
    } else {
#pragma unroll
      for (int j = 0; j < C::kKeys / 8; j += 2) {
        uint32_t a[4], v[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          a[i] = pack_halves(weight(j + i / 2, i % 2, 0), weight(j + i / 2, i % 2, 1));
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
      const int64_t first = ((int64_t(entry) * p.queries + query) * p.heads + head) * C::kHeadSize;
      Out runs[kRuns];
#pragma unroll
      for (int c = 0; c < kRuns; ++c) {
        float v[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          v[i] = out_scale *
                 to_float(kInteger ? out[2 * c + i % 2][2 * half + i / 2] : out[c][2 * half + i]);
        }
        if constexpr (C::kRange) range.add(v);  // a repeated row changes no extreme
        runs[c] = C::kOutZero ? Out::from(v, out_zero) : Out::from(v);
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
    load_queries(q, first + 16 * row_warp);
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
        if (block + kRows < end) load_queries(q, row + kRows);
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
        if (block + kRows < end) load_queries(q, row + kRows);
      }
      if (C::kKeyWarps == 1 || reduce(out)) store(out, row);
    }
  }
};

template <class C>
__global__ __launch_bounds__(Attention<C>::kThreads, C::kOccupancy) void attention_kernel(
    const __grid_constant__ AttentionOperands p) {
  using K = Attention<C>;
  extern __shared__ __align__(1024) uint8_t memory[];
  K kernel{p, *reinterpret_cast<typename K::Shared*>(memory)};
  await_inputs();
  for (int item = blockIdx.x; item < p.batch * p.heads * p.spans; item += gridDim.x) {
    if (item != blockIdx.x) __syncthreads();
    int whole_head, span;
    p.by_spans(whole_head, span, item);
    p.by_heads(kernel.entry, kernel.head, whole_head);
    kernel.run_span(span * p.span_rows, min((span + 1) * p.span_rows, p.queries));
  }
  if constexpr (C::kRange)
    kernel.range.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x,
                                               kernel.shared.ranges);
}

template <class C>
Status attention(void* const* t, const int64_t* s, void*, cudaStream_t stream) {
  using K = Attention<C>;
  using L = Launch<attention_kernel<C>, K::kThreads, sizeof(typename K::Shared)>;
  constexpr int kSize = sizeof(typename C::T);
  AttentionOperands p{(uint8_t*)t[0] + s[7] * kSize,
                      (uint8_t*)t[1] + s[8] * kSize,
                      (uint8_t*)t[2] + s[9] * kSize,
                      (float*)t[3],
                      (float*)t[4],
                      t[5],
                      (float2*)t[6],
                      int(s[0]),
                      int(s[1]),
                      int(s[2]),
                      int(s[3]),
                      int(s[4] * kSize),
                      int(s[5] * kSize),
                      int(s[6] * kSize),
                      s[10],
                      s[11]};
  if (C::kOneChunk && p.keys > K::kChunk)
    return "more keys than this attention kernel was built for";
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  const int64_t limit = block_limit(C::kRange), heads = int64_t(p.batch) * p.heads;

  // Long spans share one load of K and V, which costs about 32 rows; short ones fill the GPU.
  int64_t best = INT64_MAX;
  for (int rows = K::kRows; rows < p.queries + K::kRows; rows += K::kRows) {
    const int spans = ceil_div(p.queries, rows);
    int64_t cost = ceil_div(heads * spans, std::min<int64_t>(resident, limit)) * (rows + 32);
    if (cost < best) best = cost, p.spans = spans, p.span_rows = rows;
  }
  p.by_spans = cutlass::FastDivmod(p.spans), p.by_heads = cutlass::FastDivmod(p.heads);
  const int64_t items = heads * p.spans;
  return L::run(items <= limit ? items : std::min<int64_t>(resident, limit), stream, p);
}

}  // namespace int8cuda
