// softmax(Q·Kᵀ + mask)·V on Hopper's wgmma, for bytes and a head size of 64.
//
// A block is one warpgroup. It takes 64 queries at a time and holds their scores for all keys, so
// its warps exchange nothing. While it waits for a product or a load, the SM's other blocks run.
#pragma once
#include <utility>

#include "../cuda/wgmma.cuh"
#include "attention_rows.cuh"

namespace int8cuda {

template <class C>
struct WgmmaAttention : AttentionRows<C> {
  using Rows = AttentionRows<C>;
  using Rows::lane, Rows::p, Rows::quantization;
  using typename Rows::Queries, typename Rows::Scores, typename Rows::T;
  using Bytes16 = Packed<T, 16>;
  static constexpr int kThreads = 128, kRows = 64, kChunk = C::kKeys;
  static constexpr int kPanels = C::kKeys / 64, kPanelBytes = 64 * 64;

  struct Shared {
    uint8_t k[kPanels * kPanelBytes];  // a row is a key
    uint8_t v[kPanels * kPanelBytes];  // a row is a column of V, for a panel's 64 keys
    float mask[kChunk];
    int key_terms[C::kZeroPoints ? kChunk : 2];
    float2 ranges[kThreads / 32];
  };

  Shared& shared;

  __device__ static int place(int row, int byte) { return row * 64 + (byte ^ (row / 2 % 4 * 16)); }

  // A quad takes one key. Keys past the end repeat the last one: the mask gives them no weight.
  __device__ Bytes16 fetch(const uint8_t* tensor, int pitch, int key) const {
    const uint8_t* first = Rows::first_row(tensor, p.keys, pitch) + lane % 4 * 16;
    return Bytes16::load(first, uint64_t(unsigned(min(key, p.keys - 1))) * unsigned(pitch));
  }

  __device__ void put_key(int key, const Bytes16& part) {
    part.store(shared.k, place(key, lane % 4 * 16));
    if constexpr (C::kZeroPoints) {
      using Word = std::conditional_t<std::is_signed_v<T>, int, unsigned>;
      Word term = 0;
#pragma unroll
      for (Word word : part.words) term = __dp4a(word, Word(quantization.q_zeros), term);
      term += __shfl_xor_sync(~0u, term, 1), term += __shfl_xor_sync(~0u, term, 2);
      if (lane % 4 == 0) shared.key_terms[key] = term;
    }
  }

  // wgmma reads bytes along the summed axis only, so V is transposed: 16 columns of four keys
  // become word `nth` of 16 rows. These are the rows that leave each lane with 16 neighbouring
  // outputs.
  __device__ void put_values(int nth, const Bytes16 (&keys)[4]) {
    uint8_t* panel = shared.v + nth / 16 * kPanelBytes;
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const int from = pair / 2, pick = pair % 2 ? 0x7362 : 0x5140;
      const uint32_t low = __byte_perm(keys[0].words[from], keys[1].words[from], pick);
      const uint32_t high = __byte_perm(keys[2].words[from], keys[3].words[from], pick);
      auto* to = reinterpret_cast<uint32_t*>(panel + place(8 * pair + lane % 4 * 2, nth % 16 * 4));
      to[0] = __byte_perm(low, high, 0x5410), to[16] = __byte_perm(low, high, 0x7632);
    }
  }

  __device__ void load_keys_and_values() {
    constexpr int kPasses = ceil_div(kChunk, kThreads);
    const int quad = threadIdx.x / 4;
    Bytes16 k[kChunk / 32], v[kPasses][4];
    float masks[kPasses];
#pragma unroll
    for (int i = 0; i < kChunk / 32; ++i) k[i] = fetch(p.k, p.k_pitch, 32 * i + quad);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int first = kThreads * pass + quad / 4 * 16 + quad % 4 * 2;  // in pack_weights' order
#pragma unroll
      for (int i = 0; i < 4; ++i) v[pass][i] = fetch(p.v, p.v_pitch, first + i / 2 * 8 + i % 2);
      masks[pass] = Rows::key_mask(kThreads * pass + threadIdx.x);
    }
#pragma unroll
    for (int i = 0; i < kChunk / 32; ++i) put_key(32 * i + quad, k[i]);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kChunk % kThreads && kThreads * pass + threadIdx.x >= kChunk) break;
      put_values(32 * pass + quad, v[pass]);
      shared.mask[kThreads * pass + threadIdx.x] = masks[pass];
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }

  template <class Atom, size_t... I>
  __device__ static void multiply(uint32_t (&sums)[32], const uint32_t (&a)[4], uint64_t b,
                                  bool accumulate, std::index_sequence<I...>) {
    Atom::fma(a[0], a[1], a[2], a[3], b, sums[I]..., cute::SM90::GMMA::ScaleOut(accumulate));
  }

  // Keeps the compiler from moving register accesses across the asynchronous products.
  template <int M, int N>
  __device__ static void pin(uint32_t (&registers)[M][N]) {
#pragma unroll
    for (auto& row : registers)
#pragma unroll
      for (uint32_t& each : row) cute::warpgroup_fence_operand(each);
  }

  // Each of `a` meets 32 bytes of the panels: the same ones of every panel if there are as many
  // sums as panels, and otherwise all of them in turn.
  template <class Atom, int kSums, int kSteps>
  __device__ static void product(uint32_t (&sums)[kSums][32], uint32_t (&a)[kSteps][4],
                                 const uint8_t* panels) {
    const uint64_t b = describe_tile<64>(panels);
    pin(a), pin(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        multiply<Atom>(sums[i], a[step], b + ((i + step / 2) * kPanelBytes + step % 2 * 32) / 16,
                       step > 0, std::make_index_sequence<32>());
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin(a), pin(sums);
  }

  __device__ void score(Scores& s, Queries& q, int row) {
    uint32_t row_terms[4], sums[kPanels][32];
    Rows::find_row_terms(row_terms, q);
    product<typename C::ScoreAtom>(sums, q, shared.k);
#pragma unroll
    for (int j = 0; j < kChunk / 8; ++j) {
      const int key = 8 * j + lane % 4 * 2;
      const auto masks = Packed<float, 2>::load(shared.mask, key);
      const auto key_terms =
          C::kZeroPoints ? Packed<int, 2>::load(shared.key_terms, key) : Packed<int, 2>{};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const uint32_t sum = sums[j / 8][j % 8 * 4 + e] + row_terms[e & 2] - key_terms.words[e % 2];
        s[j][e] =
            Rows::finished_score(sum, masks.get(e % 2), Rows::clamped(row, e / 2), key + e % 2);
      }
    }
  }

  __device__ void weigh_values(const Scores& s, const float (&factor)[2], int row) {
    uint32_t weights[kChunk / 32][4], zero_terms[4] = {}, out[1][32];
#pragma unroll
    for (int i = 0; i < kChunk / 32; ++i) {
      Rows::pack_weights(weights[i], s, 4 * i, factor);
      if constexpr (C::kZeroPoints)
        mma<typename C::P, T>(zero_terms, weights[i], quantization.v_zeros, quantization.v_zeros);
    }
    product<typename C::ValueAtom>(out, weights, shared.v);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = row + lane / 4 + 8 * half;
      uint32_t run[16];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        run[i] = out[0][i / 2 * 4 + 2 * half + i % 2] - zero_terms[2 * half];
      const auto finished = Rows::finished_outputs(run);
      if (query < p.queries) finished.store(p.out, Rows::out_index(query) + lane % 4 * 16);
    }
  }

  __device__ void run_span(int first, int end) {
    const int warp_row = threadIdx.x / 32 * 16;
    Queries q;
    Rows::load_queries(q, first + warp_row);
    load_keys_and_values();
#pragma unroll 1
    for (int block = first; block < end; block += kRows) {
      const int row = block + warp_row;
      Scores s;
      float maximum[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};
      score(s, q, row);
      if (block + kRows < end) Rows::load_queries(q, row + kRows);
      Rows::absorb(s, maximum, total);
      const float factor[2] = {Rows::share(1.0f, quad_sum(total[0])),
                               Rows::share(1.0f, quad_sum(total[1]))};
      weigh_values(s, factor, row);
    }
  }
};

}  // namespace int8cuda
