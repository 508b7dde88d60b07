// softmax(Q·Kᵀ + mask)·V on Hopper's wgmma, for fp16 and any number of keys.
//
// A persistent block takes one item after another: 64 queries of one head for each of its
// warpgroups. Chunks of K and V stream through an online softmax. While one chunk is worked on, the
// next is being fetched, even if it belongs to the next item.
#pragma once
#include "attention_rows.cuh"
#include "../include/wgmma_fp16.cuh"

namespace int8cuda {

template <class C>
struct WgmmaFp16Attention : AttentionRows<C> {
  using Rows = AttentionRows<C>;
  using Rows::head, Rows::kRowBytes, Rows::lane, Rows::p;
  using typename Rows::Outputs, typename Rows::Queries;
  using Major = cute::SM90::GMMA::Major;
  static constexpr int kThreads = 128 * C::kWarpgroups, kRows = 64 * C::kWarpgroups;
  static constexpr int kKeys = C::kKeys;
  // A chunk is panels side by side, whose rows are as long as a swizzle.
  static constexpr int kDepth = kRowBytes % 128 ? 64 : 128, kPanels = kRowBytes / kDepth;
  static constexpr int kPanelBytes = kKeys * kDepth, kQueryPitch = kRowBytes + 16;
  // A ragged batch has code for each multiple of this many keys, with no branch inside.
  static constexpr int kKeyMultiple = C::kRagged ? 32 : kKeys;
  static_assert(!Rows::kInteger && C::kHeadSize % 32 == 0, "a head is whole panels of fp16");
  static_assert(kKeys <= 128, "a thread fetches the metadata of one key at most");

  struct Shared {
    uint8_t k[2][kPanels * kPanelBytes], v[2][kPanels * kPanelBytes];
    uint8_t q[kThreads / 32][16 * kQueryPitch];  // each warp's own
    typename Rows::template KeyMetadata<kKeys> metadata[2];
    float2 ranges[kThreads / 32];
  };

  struct Item {
    int index, first_query;
    Head of;
    KeyRange keys;
  };

  Shared& shared;
  const cutlass::FastDivmod& per_head;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the compiler then knows it is uniform

  __device__ int items() const { return p.batch * p.heads * per_head.divisor; }

  // The block's first item from `index` on that has any queries.
  __device__ Item item_from(int index) const {
    Item item = {index};
#pragma unroll 1
    for (; item.index < items(); item.index += gridDim.x) {
      int nth, part;
      per_head(nth, part, item.index);
      // Where a head's parts differ in cost, rotate them, so that the blocks stay balanced.
      if constexpr (!C::kOneChunk && (C::kRagged || C::kBand)) part = per_head.rem(part + nth);
      // The last rows come first: the kernel before has left those in L2.
      item.of = Rows::head_at(p.batch * p.heads - 1 - nth), item.first_query = part * kRows;
      item.keys = C::kOneChunk ? KeyRange{0, Rows::keys(item.of)}
                               : Rows::template band_of<kKeys>(item.of, item.first_query, kRows);
      if (!C::kRagged || item.first_query < item.of.length) break;
    }
    return item;
  }

  __device__ bool has_rows(const Item& item) const {
    return item.first_query + warp / 4 * 64 < Rows::queries(item.of);
  }

  __device__ int used_keys(Head of, int first_key) const {
    return C::kRagged ? min(ceil_div(of.length - first_key, kKeyMultiple) * kKeyMultiple, kKeys)
                      : kKeys;
  }

  // Keys past the end repeat the last one: the mask gives them no weight.
  __device__ void fetch_chunk(Head of, int first_key, int stage) {
    constexpr int kCopiesPerRow = kDepth / 16, kRowsPerPass = kThreads / kCopiesPerRow;
    const int first = threadIdx.x / kCopiesPerRow, byte = threadIdx.x % kCopiesPerRow * 16;
    const int at = swizzled<kDepth>(first, byte);
    const uint8_t* k = Rows::first_key(of, p.k, p.k_pitch) + byte;
    const uint8_t* v = Rows::first_key(of, p.v, p.v_pitch) + byte;
    const int used = used_keys(of, first_key);
#pragma unroll
    for (int row = 0; row < kKeys; row += kRowsPerPass) {
      if ((C::kRagged || kKeys % kRowsPerPass) && first + row >= used) break;
      const uint64_t key = unsigned(min(first_key + first + row, Rows::keys(of) - 1));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int to = at + row * kDepth + panel * kPanelBytes;
        copy_to_shared<16>(shared.k[stage] + to, k + key * unsigned(p.k_pitch) + panel * kDepth,
                           true);
        copy_to_shared<16>(shared.v[stage] + to, v + key * unsigned(p.v_pitch) + panel * kDepth,
                           true);
      }
    }
    if (threadIdx.x < kKeys)
      Rows::fetch_metadata(shared.metadata[stage], threadIdx.x, of, first_key + threadIdx.x);
  }

  __device__ void fetch_item(const Item& item, int stage) {
    constexpr int kCopiesPerRow = kRowBytes / 16;
    fetch_chunk(item.of, item.keys.first, stage);
    if (!has_rows(item)) return;
    const uint8_t* q = Rows::first_query(item.of);
#pragma unroll
    for (int i = 0; i < kCopiesPerRow / 2; ++i) {
      const int row = (32 * i + lane) / kCopiesPerRow, byte = (32 * i + lane) % kCopiesPerRow * 16;
      const uint64_t query =
          unsigned(min(item.first_query + 16 * warp + row, Rows::queries(item.of) - 1));
      copy_to_shared<16>(shared.q[warp] + row * kQueryPitch + byte,
                         q + query * unsigned(p.q_pitch) + byte, true);
    }
  }

  // Waits for what was fetched, and for every warp to be done with the other stage.
  __device__ void await_chunk(int first_key, int stage) {
    commit_copies();
    await_own_copies<0>();
    auto& metadata = shared.metadata[stage];
    if (threadIdx.x < kKeys)
      Rows::convert_metadata(metadata, metadata, threadIdx.x,
                             first_key + threadIdx.x < Rows::keys(head));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }

  __device__ void read_queries(Queries& q) const {
#pragma unroll
    for (int i = 0; i < kRowBytes / 32; ++i)
      load_matrices(q[i], shared.q[warp] + lane % 16 * kQueryPitch + 32 * i + lane / 16 * 16);
    __syncwarp();
  }

  template <int kUsed = kKeyMultiple>
  __device__ void attend(Outputs& out, Queries& q, float (&maximum)[2], float (&total)[2],
                         int first_key, int stage) {
    if constexpr (kUsed < kKeys) {
      if (head.length - first_key > kUsed)
        return attend<kUsed + kKeyMultiple>(out, q, maximum, total, first_key, stage);
    }
    float s[kUsed / 8][4], rescale[2];
    const uint64_t k = smem_descriptor<kDepth>(shared.k[stage]);
    fence_operands(q), fence_sums(s);
    cute::warpgroup_arrive();
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += 32)
      wgmma_fp16<kUsed, Major::K>(s, q[byte / 32],
                                  k + (byte / kDepth * kPanelBytes + byte % kDepth) / 16, byte > 0,
                                  std::make_index_sequence<kUsed / 2>());
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_operands(q), fence_sums(s);

#pragma unroll
    for (int j = 0; j < kUsed / 8; ++j) {
      const int at = 8 * j + lane % 4 * 2;
      Rows::finish_scores(s[j], s[j], shared.metadata[stage], at, first_key + at);
    }
    online_softmax<C::kOneChunk>(s, maximum, total, rescale);
    if constexpr (!C::kOneChunk) Rows::scale_rows(out, rescale);
    uint32_t weights[kUsed / 16][4];
#pragma unroll
    for (int i = 0; i < kUsed / 16; ++i) Rows::pack_weights(weights[i], s, 2 * i, {1.0f, 1.0f});

    const uint64_t v = smem_descriptor<kDepth>(shared.v[stage]);
    fence_operands(weights), fence_sums(out);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kUsed / 16; ++i)
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        wgmma_fp16<kDepth / 2, Major::MN>(
            out + panel * kDepth / 16, weights[i], v + panel * kPanelBytes / 16 + i * kDepth,
            i > 0 || !C::kOneChunk, std::make_index_sequence<kDepth / 4>());
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_operands(weights), fence_sums(out);
  }

  __device__ void run() {
    await_inputs();
    Item item = item_from(blockIdx.x);
    if (item.index < items()) fetch_item(item, 0);
#pragma unroll 1
    for (int stage = 0; item.index < items();) {
      const int row = item.first_query + 16 * warp;
      head = item.of;
      Rows::begin_rows(row);
      Outputs out = {};
      float maximum[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};
      const Item next = item_from(item.index + gridDim.x);
      int key = item.keys.first;
#pragma unroll 1
      do {
        await_chunk(key, stage);
        Queries q;
        read_queries(q);
        if (!C::kOneChunk && key + kKeys < item.keys.end) {
          fetch_chunk(head, key + kKeys, stage ^ 1);
        } else if (next.index < items()) {
          fetch_item(next, stage ^ 1);
        }
        if (has_rows(item)) attend(out, q, maximum, total, key, stage);
        stage ^= 1, key += kKeys;
      } while (!C::kOneChunk && key < item.keys.end);

      if (!has_rows(item)) maximum[0] = maximum[1] = FLT_MAX;
      if (!C::kOneChunk && Rows::needs_all_keys(item.keys, maximum)) {
        // The next item's copies must land before this one's take their place.
        commit_copies(), await_own_copies<0>();
        item.keys = {0, Rows::keys(head)};
        fetch_item(item, stage);
        continue;
      }
      if (has_rows(item)) {
        Rows::scale_rows(out, {Rows::normalizer(1.0f, quad_sum(total[0])),
                               Rows::normalizer(1.0f, quad_sum(total[1]))});
        Rows::store_fragments(out, row);
      }
      item = next;
    }
  }
};

template <class C>
__global__
__launch_bounds__(WgmmaFp16Attention<C>::kThreads, C::kOccupancy) void attention_wgmma_fp16_kernel(
    const __grid_constant__ AttentionOperands p,
    const __grid_constant__ cutlass::FastDivmod per_head) {
  using K = WgmmaFp16Attention<C>;
  extern __shared__ __align__(1024) uint8_t memory[];
  K kernel{{p}, *reinterpret_cast<typename K::Shared*>(memory), per_head};
  kernel.run();
  if constexpr (C::kRange)
    kernel.output.template publish<K::kThreads>(p.range, blockIdx.x, gridDim.x,
                                                kernel.shared.ranges);
}

template <class C, int kSharedBytes>
Status attention_wgmma_fp16(const Arguments& arguments, void*, Stream stream) {
  using K = WgmmaFp16Attention<C>;
  using L =
      Launch<attention_wgmma_fp16_kernel<C>, K::kThreads, sizeof(typename K::Shared), kSharedBytes>;
  const AttentionOperands p(arguments, 2);
  if (C::kOneChunk && p.keys > C::kKeys) return kTooManyKeys;
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));
  const int per_head = ceil_div(p.queries, K::kRows);
  const int64_t items = int64_t(p.batch) * p.heads * per_head;
  return L::run(std::min<int64_t>({items, resident, block_limit(C::kRange)}), stream, p,
                cutlass::FastDivmod(per_head));
}

}  // namespace int8cuda
