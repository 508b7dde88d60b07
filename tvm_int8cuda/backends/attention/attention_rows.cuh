// What the attention kernels share: the operands, and the arithmetic on the 16 rows that a warp
// holds in its accumulators.
#pragma once
#include <cutlass/fast_math.h>

#include <algorithm>
#include <cfloat>

#include "../include/mma.cuh"
#include "../include/output.cuh"
#include "softmax.cuh"

namespace int8cuda {

struct AttentionOperands {
  const uint8_t *q, *k, *v;
  const float *mask, *outside, *bias, *scalars;
  const int *starts, *places;
  const void* distances;
  void* out;
  float2* range;
  int batch, heads, queries, keys;
  int q_pitch, k_pitch, v_pitch;  // in bytes
  int64_t mask_batch_stride, mask_head_stride;
  int bias_heads, before, after;
  cutlass::FastDivmod by_heads, by_batch, by_group, by_bias_batch;
  Fault* fault = current_fault();

  AttentionOperands(const Arguments& a, int element_bytes)
      : q((uint8_t*)a.q + a.q_offset * element_bytes),
        k((uint8_t*)a.k + a.k_offset * element_bytes),
        v((uint8_t*)a.v + a.v_offset * element_bytes),
        mask((float*)a.mask),
        outside((float*)a.outside),
        bias((float*)a.bias),
        scalars((float*)a.scalars),
        starts((int*)a.starts),
        places((int*)a.places),
        distances(a.distances),
        out(a.out),
        range((float2*)a.range),
        batch(a.batch),
        heads(a.heads),
        queries(a.queries),
        keys(a.keys),
        q_pitch(a.q_width * element_bytes),
        k_pitch(a.k_width * element_bytes),
        v_pitch(a.v_width * element_bytes),
        mask_batch_stride(a.mask_batch_stride),
        mask_head_stride(a.mask_head_stride),
        bias_heads(a.bias_heads),
        before(a.before),
        after(a.after),
        by_heads(heads),
        by_batch(batch),
        by_group(a.group),
        by_bias_batch(a.bias_batch) {}
};

constexpr Status kTooManyKeys = "more keys than this attention kernel was built for";

// One head of one entry of the batch.
struct Head {
  int entry, nth;
  int start, length;  // of its rows, in a ragged batch
};

// The keys from `first` up to `end`.
struct KeyRange {
  int first, end;
};

// A key outside the band is left out if its mask is this far below the row's best score, and
// that score is not masked itself. passes/attention/masks.py proves that no score makes up for it.
constexpr float kNegligible = 7000;

// A quantization and its dequantization, but for the last multiplication by the scale.
struct Rounding {
  float gain, low, high;
  __device__ float operator()(float x) const {
    return round_to_even(fminf(fmaxf(x * gain, low), high));
  }
};

// The scalars past the first four. A part that is absent takes no room.
template <class C>
struct Quantization {
  uint32_t q_zeros, k_zeros, v_zeros;  // each four times over, as an operand of mma
  int zeros_product;                   // over a whole head
  Rounding roundings[C::kRoundings + 1];
  float masked_scale;

  __device__ explicit Quantization(const float* from) {
    if constexpr (C::kZeroPoints) {
      auto repeated = [](float zero) { return uint8_t(int(zero)) * 0x01010101u; };
      q_zeros = repeated(from[0]), k_zeros = repeated(from[1]), v_zeros = repeated(from[2]);
      zeros_product = C::kHeadSize * int(from[0]) * int(from[1]);
      from += 3;
    }
#pragma unroll
    for (int i = 0; i < C::kRoundings + C::kRoundsMasked; ++i, from += 3)
      roundings[i] = {from[0], from[1], from[2]};
    if constexpr (C::kRoundsMasked) masked_scale = *from;
  }
};

template <class C>
struct AttentionRows {
  using T = typename C::T;
  static constexpr bool kInteger = sizeof(T) == 1;
  // Then a row's sum must be known before its probabilities are multiplied by V.
  static constexpr bool kRoundsWeights = sizeof(typename C::P) == 1;
  using Sum = std::conditional_t<kInteger, uint32_t, float>;
  static constexpr int kHeadBytes = C::kHeadSize * sizeof(T);
  // mma takes 32 bytes at a time, so a head is filled up with zeros.
  static constexpr int kRowBytes = ceil_div(kHeadBytes, 32) * 32, kColumns = kRowBytes / sizeof(T);
  static constexpr bool kPlaces = C::kRagged && (C::kKeyMask || C::kFullMask || C::kBias);
  // Rounding after the mask saturates it, which may leave a hidden key some weight.
  static constexpr bool kSkipsKeys = C::kBand && !C::kRoundsMasked;
  static_assert(C::kHeadSize % 8 == 0 && C::kKeys % 32 == 0, "fragments are whole");
  static_assert(C::kKeyMask || !C::kBand, "a band chooses between two masks of the keys");
  static_assert(kInteger || !(C::kZeroPoints || C::kRoundings || C::kRoundsMasked),
                "only bytes have zero points and roundings");

  using Queries = uint32_t[kRowBytes / 32][4];
  using Outputs = Sum[kColumns / 8][4];

  // For N keys, in shared memory: the mask inside and outside the band, and the unpacked position.
  template <int N>
  struct alignas(16) KeyMetadata {
    float mask[N], outside[C::kBand ? N : 4];
    int place[kPlaces ? N : 4];
  };

  const AttentionOperands& p;
  const int lane = threadIdx.x % 32;
  // Scores that are rounded after the mask change to units of log 2 only then.
  const float score_scale = p.scalars[0] * (C::kRoundsMasked ? 1.0f : 1.44269504f);
  const float probability_gain = p.scalars[1];
  const float out_scale = p.scalars[2], out_zero = p.scalars[3];
  const Quantization<C> quantization{p.scalars + 4};
  Head head;
  int query_places[2];  // of the thread's upper and lower row
  Output<typename C::Out, C::kRange> output{p.fault};

  __device__ static float to_float(Sum sum) {
    if constexpr (kInteger) return float(int(sum));
    return sum;
  }

  // In a ragged batch, consecutive indices are different sequences, which balances the blocks.
  __device__ Head head_at(int index) const {
    Head of = {};
    if constexpr (C::kRagged) {
      p.by_batch(of.nth, of.entry, index);
      of.start = p.starts[of.entry], of.length = p.starts[of.entry + 1] - of.start;
    } else {
      p.by_heads(of.entry, of.nth, index);
    }
    return of;
  }

  __device__ int queries(Head of) const { return C::kRagged ? of.length : p.queries; }
  __device__ int keys(Head of) const { return C::kRagged ? of.length : p.keys; }

  // An empty sequence reads a row that is not its own, and uses nothing of it.
  __device__ static int last(int count) { return C::kRagged ? max(count - 1, 0) : count - 1; }

  __device__ static int64_t first_row(Head of, int padded_length) {
    return C::kRagged ? of.start : int64_t(of.entry) * padded_length;
  }

  __device__ const uint8_t* first_query(Head of) const {
    return p.q + first_row(of, p.queries) * p.q_pitch + of.nth * kHeadBytes;
  }

  // In K or V.
  __device__ const uint8_t* first_key(Head of, const uint8_t* tensor, int pitch) const {
    const int nth = C::kGrouped ? p.by_group.div(of.nth) : of.nth;
    return tensor + first_row(of, p.keys) * pitch + nth * kHeadBytes;
  }

  // Where a token was before its batch was packed.
  __device__ int place(Head of, int token) const {
    return kPlaces ? p.places[of.start + token] - of.entry * p.keys : token;
  }

  __device__ int64_t mask_index(Head of) const {
    return of.entry * p.mask_batch_stride + of.nth * p.mask_head_stride;
  }

  __device__ int64_t out_index(int query) const {
    return ((first_row(head, p.queries) + query) * p.heads + head.nth) * C::kHeadSize;
  }

  __device__ static float in_score_units(float mask) {
    return C::kRoundsMasked ? mask : mask_in_log2(mask);
  }

  // Starts the copies for one key's metadata. When they are done, this thread calls
  // convert_metadata().
  template <int N>
  __device__ void fetch_metadata(KeyMetadata<N>& to, int at, Head of, int key) const {
    const bool exists = key < keys(of);
    const int column = exists ? place(of, key) : 0;
    if constexpr (kPlaces) to.place[at] = column;
    auto copy = [&](float* into, const float* from) {
      copy_to_shared<4>((uint8_t*)into, (const uint8_t*)(from + mask_index(of) + column), true);
    };
    if (C::kKeyMask && exists) copy(to.mask + at, p.mask);
    if (C::kBand && exists) copy(to.outside + at, p.outside);
  }

  template <int N>
  __device__ void convert_metadata(KeyMetadata<N>& to, const KeyMetadata<N>& from, int at,
                                   bool exists) const {
    to.mask[at] = !exists ? -INFINITY : C::kKeyMask ? in_score_units(from.mask[at]) : 0.0f;
    if constexpr (C::kBand) to.outside[at] = exists ? in_score_units(from.outside[at]) : -INFINITY;
    if constexpr (kPlaces) to.place[at] = from.place[at];
  }

  // The keys that the band of these queries touches, from the start of a chunk. Packing only
  // brings tokens closer, so it holds for a ragged batch too.
  template <int kChunk>
  __device__ KeyRange band_of(Head of, int first, int count) const {
    if constexpr (!kSkipsKeys) return {0, keys(of)};
    const int lowest = min(max(first - p.before, 0), last(keys(of)));
    return {lowest / kChunk * kChunk, min(first + count + p.after, keys(of))};
  }

  // The most that the mask adds to a key outside the band. Each warp finds it by itself.
  __device__ float max_outside_mask() const {
    float top = -INFINITY;
#pragma unroll 4
    for (int key = lane; key < p.keys; key += 32)
      top = fmaxf(top, p.outside[mask_index(head) + key]);
#pragma unroll
    for (int delta = 16; delta; delta /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, delta));
    return in_score_units(top);
  }

  // A row whose whole band is masked gives weight to the keys outside it. All threads call this.
  __device__ bool needs_all_keys(KeyRange seen, const float (&maximum)[2]) const {
    if (!kSkipsKeys || (seen.first == 0 && seen.end == keys(head))) return false;
    const float outside = max_outside_mask();
    const float enough = fmaxf(outside + kNegligible, 0.5f * outside);
    return __syncthreads_or(!(fminf(maximum[0], maximum[1]) > enough));
  }

  // The thread's upper (0) or lower (1) row. Rows past the end repeat the last and are not stored.
  __device__ int clamped(Head of, int row, int half) const {
    return min(row + lane / 4 + 8 * half, last(queries(of)));
  }

  __device__ void begin_rows(int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) query_places[half] = place(head, clamped(head, row, half));
  }

  __device__ void load_queries(Queries& q, Head of, int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto from = reinterpret_cast<const uint32_t*>(first_query(of) +
                                                    int64_t(clamped(of, row, half)) * p.q_pitch);
#pragma unroll
      for (int i = 0; i < kRowBytes / 16; ++i) {
        const bool exists = 16 * (i + 1) <= kHeadBytes || 16 * i + lane % 4 * 4 < kHeadBytes;
        q[i / 2][i % 2 * 2 + half] = exists ? from[4 * i + lane % 4] : 0;
      }
    }
  }

  // (q - zq)·(k - zk) = q·k + (zq·zk - q·zk) - zq·k. This is the middle term, laid out like sums.
  __device__ void find_row_terms(Sum (&terms)[4], const Queries& q) const {
#pragma unroll
    for (Sum& term : terms) term = 0;
    if constexpr (C::kZeroPoints) {
#pragma unroll
      for (auto& part : q) mma<T, T>(terms, part, quantization.k_zeros, quantization.k_zeros);
#pragma unroll
      for (Sum& term : terms) term = quantization.zeros_product - term;
    }
  }

  // Adds the entries of a matrix [queries, keys] for the thread's two rows and two columns.
  __device__ void add_dense(float (&added)[4], const float* matrix, const int (&columns)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* row = matrix + int64_t(query_places[half]) * p.keys;
      if constexpr (C::kEvenKeys && !kPlaces) {
        const auto pair = Packed<float, 2>::load(row, min(columns[0], p.keys - 2));
#pragma unroll
        for (int i = 0; i < 2; ++i) added[2 * half + i] += in_score_units(pair.get(i));
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          added[2 * half + i] += in_score_units(row[min(columns[i], p.keys - 1)]);
      }
    }
  }

  // From sums to scores, for the thread's two rows and its keys `key` and `key + 1`, whose metadata
  // begins `at`.
  template <int N>
  __device__ void finish_scores(float (&s)[4], const Sum (&sums)[4], const KeyMetadata<N>& metadata,
                                int at, int key) const {
    const auto masks = Packed<float, 2>::load(metadata.mask, at);
    float added[4] = {masks.get(0), masks.get(1), masks.get(0), masks.get(1)};
    int columns[2] = {key, key + 1};
    if constexpr (kPlaces) {
      const auto places = Packed<int, 2>::load(metadata.place, at);
      columns[0] = places.words[0], columns[1] = places.words[1];
    }
    if constexpr (C::kBand) {
      const auto outside = Packed<float, 2>::load(metadata.outside, at);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const unsigned into_band = columns[e % 2] - (query_places[e / 2] - p.before);
        if (into_band > unsigned(p.before + p.after)) added[e] = outside.get(e % 2);
      }
    }
    if constexpr (C::kFullMask) add_dense(added, p.mask + mask_index(head), columns);
    if constexpr (C::kBias) {
      int repeats, entry;
      p.by_bias_batch(repeats, entry, head.entry);
      const int64_t matrix = entry * p.bias_heads + (p.bias_heads > 1 ? head.nth : 0);
      add_dense(added, p.bias + matrix * p.queries * p.keys, columns);
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) s[e] = finished_score(sums[e], added[e], key + e % 2);
  }

  __device__ float finished_score(Sum sum, float added, int key) const {
    float x = to_float(sum);
#pragma unroll
    for (int i = 0; i < C::kRoundings; ++i) x = quantization.roundings[i](x);
    if constexpr (!C::kRoundsMasked) return fmaf(x, score_scale, added);
    x = quantization.roundings[C::kRoundings](__fadd_rn(__fmul_rn(x, score_scale), added));
    // Saturating has made a finite score of the -inf that hides keys past the end.
    return key < keys(head) ? mask_in_log2(x * quantization.masked_scale) : -INFINITY;
  }

  __device__ static void scale_rows(float (&out)[kColumns / 8][4], const float (&factor)[2]) {
#pragma unroll
    for (auto& tile : out)
#pragma unroll
      for (int e = 0; e < 4; ++e) tile[e] *= factor[e / 2];
  }

  __device__ float normalizer(float part, float total) const {
    return C::kEmptyRowsZero && total == 0 ? 0.0f : __fdividef(probability_gain * part, total);
  }

  // The probabilities of the 32 bytes of keys from tile `first` on, as the left operand of a
  // product. As bytes, each 16 keys are in the order 0 1 8 9, 2 3 10 11, 4 5 12 13, 6 7 14 15.
  template <int kTiles>
  __device__ static void pack_weights(uint32_t (&a)[4], const float (&s)[kTiles][4], int first,
                                      const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto weight = [&](int tile, int e) { return s[first + tile][i % 2 * 2 + e] * factor[i % 2]; };
      if constexpr (kInteger) {
        a[i] = pack_bytes<typename C::P>(weight(i & 2, 0), weight(i & 2, 1), weight(i | 1, 0),
                                         weight(i | 1, 1));
      } else if constexpr (kRoundsWeights) {
        const Rounding rounded = {1, 0, std::is_signed_v<typename C::P> ? 127 : 255};
        a[i] = pack_half2(rounded(weight(i / 2, 0)), rounded(weight(i / 2, 1)));
      } else {
        a[i] = pack_half2(weight(i / 2, 0), weight(i / 2, 1));
      }
    }
  }

  template <int N>
  __device__ Packed<typename C::Out, N> finished_outputs(const Sum (&sums)[N]) {
    using Out = Packed<typename C::Out, N>;
    float v[N];
#pragma unroll
    for (int i = 0; i < N; ++i) v[i] = out_scale * to_float(sums[i]);
    if constexpr (C::kRange) output.add(v);  // a repeated row changes no extreme
    return C::kOutZero ? Out::from(v, out_zero) : Out::from(v);
  }

  // Of four tiles' sums in fp32, as bytes. A quad trades them, so that lane i has all of tile i.
  __device__ Packed<typename C::Out, 8> traded_bytes(const Sum (*tiles)[4], int half) {
    const bool odd = lane & 1, upper = lane & 2;
    uint32_t words[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Sum *near = tiles[i] + 2 * half, *far = tiles[i + 2] + 2 * half;
      words[i] = finished_outputs({near[0], near[1], far[0], far[1]}).words[0];
    }
    const uint32_t given = __shfl_xor_sync(~0u, odd ? words[0] : words[1], 1);
    const uint32_t left = odd ? given : words[0], right = odd ? words[1] : given;
    const uint32_t near = __byte_perm(left, right, 0x5410), far = __byte_perm(left, right, 0x7632);
    const uint32_t other = __shfl_xor_sync(~0u, upper ? near : far, 2);
    return {upper ? other : near, upper ? far : other};
  }

  // In int8, neighbouring tiles hold the even and the odd ones of 16 columns.
  __device__ void store_fragments(const Outputs& out, int row) {
    constexpr int kRun = kInteger ? 4 : 2, kRuns = kColumns / 4 / kRun;
    using Out = Packed<typename C::Out, kRun>;
    auto exists = [](int column) { return kColumns == C::kHeadSize || column < C::kHeadSize; };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = row + lane / 4 + 8 * half;
      const int64_t first = out_index(query);
      if constexpr (Out::kBytes == 2 && C::kHeadSize % 32 == 0) {
#pragma unroll
        for (int c = 0; c < kRuns; c += 4) {
          const auto bytes = traded_bytes(out + c, half);
          if (query < queries(head)) output.store(bytes, p.out, first + 8 * (c + lane % 4));
        }
        continue;
      }
      Out runs[kRuns];
#pragma unroll
      for (int c = 0; c < kRuns; ++c) {
        Sum run[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          run[i] = kInteger ? out[2 * c + i % 2][2 * half + i / 2] : out[c][2 * half + i];
#pragma unroll
        for (Sum& sum : run) sum = exists((4 * c + lane % 4) * kRun) ? sum : 0;
        runs[c] = finished_outputs(run);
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
          const int column = (4 * (c + odd) + (lane & 2)) * kRun;
          if (query < queries(head) && exists(column)) output.store(pair, p.out, first + column);
        }
      } else if (query < queries(head)) {
#pragma unroll
        for (int c = 0; c < kRuns; ++c) {
          const int column = (4 * c + lane % 4) * kRun;
          if (exists(column)) output.store(runs[c], p.out, first + column);
        }
      }
    }
  }
};

}  // namespace int8cuda
