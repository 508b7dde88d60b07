// softmax(Q·Kᵀ + mask)·V on Hopper, warp-specialized, for fp16 and a mask of the keys at most.
//
// A persistent block takes one item after another: some fragments of 64 queries of one head. TMA
// streams the head's K and V through a ring. The warpgroups take the fragments in turn, across
// items, and wait only for the ring, so one's exponentials overlap with another's products.
#pragma once
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "../gemm/tensor_maps.cuh"
#include "attention_rows.cuh"
#include "grid_terms.cuh"
#include "ring.cuh"
#include "../include/wgmma_fp16.cuh"

namespace int8cuda {

// Each head's queries are shared out in items of this many fragments.
struct Items {
  int fragments, count;
  cutlass::FastDivmod per_head;
};

struct HeadMaps {
  CUtensorMap q, k, v;
};

template <class C>
struct TmaAttention : AttentionRows<C> {
  using Rows = AttentionRows<C>;
  using Rows::head, Rows::kRowBytes, Rows::lane, Rows::p;
  using typename Rows::Outputs, typename Rows::Queries;
  using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
  using Barrier = cutlass::arch::ClusterBarrier;
  using Major = cute::SM90::GMMA::Major;
  using Position = RingPosition<C::kStages>;
  static constexpr int kConsumers = 128 * C::kWarpgroups, kThreads = kConsumers + 128;
  static constexpr int kRegisters = C::kWarpgroups == 3 ? 160 : 112;
  static constexpr int kKeys = C::kKeys, kChunkBytes = kKeys * kRowBytes;
  static constexpr uint64_t kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  // A row's shift follows its maximum only once that is this far ahead, in units of log 2. So most
  // chunks rescale nothing, and fp16 still holds the weights.
  static constexpr float kSlack = 8;
  static_assert(kRowBytes == 64 || kRowBytes == 128, "a head's row is one swizzle");
  static_assert(C::kWarpgroups == 3 || C::kWarpgroups == 4, "the registers are shared out so");
  static_assert(!(Rows::kInteger || C::kFullMask || C::kBand || C::kBias), "it has none of these");

  struct Shared {
    uint8_t k[C::kStages][kChunkBytes], v[C::kStages][kChunkBytes];
    uint8_t q[C::kWarpgroups][64 * kRowBytes];
    float mask[C::kStages][kKeys];  // a thread's four of each 16 are neighbours
    uint64_t full[C::kStages], empty[C::kStages], q_full[C::kWarpgroups], q_empty[C::kWarpgroups];
    float2 ranges[kConsumers / 32];
    int unmasked[C::kStages];  // the first keys, whose mask is 0
  };

  using Grid = WithGridTerms<C, Shared>;

  Shared& shared;
  const Items& items;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the compiler then knows it is uniform

  // Sets `head`, and calls `use` with the first query and the number of fragments.
  template <class Use>
  __device__ void for_each_item(Use use) {
#pragma unroll 1
    for (int index = blockIdx.x; index < items.count; index += gridDim.x) {
      int nth, part;
      items.per_head(nth, part, index);
      // A head's parts differ in cost, so rotate them, to keep the blocks balanced.
      part = items.per_head.rem(part + nth);
      // The last rows come first: the kernel before has left those in L2.
      head = Rows::head_at(p.batch * p.heads - 1 - nth);
      if constexpr (C::kRagged) head.length = __shfl_sync(~0u, head.length, 0);
      const int first = 64 * items.fragments * part, left = Rows::queries(head) - first;
      if (left > 0) use(first, min(ceil_div(left, 64), items.fragments));
    }
  }

  // See map_sequences().
  __device__ void load(const CUtensorMap* map, uint64_t* full, uint8_t* to, int nth, int token,
                       int length, int longest) const {
    cute::SM90_TMA_LOAD_3D::copy(map, full, kHint, to, nth * kRowBytes, longest - length + token,
                                 int(Rows::first_row(head, longest)) + length);
  }

  __device__ void produce_queries(const HeadMaps& maps) {
    RingPosition<C::kWarpgroups> at(0);
    for_each_item([&](int first, int fragments) {
#pragma unroll 1
      for (int i = 0; i < fragments; ++i, at.advance()) {
        Barrier::wait(&shared.q_empty[at.stage], at.phase ^ 1);
        if (cute::elect_one_sync()) {
          FullBarrier::arrive_and_expect_tx(&shared.q_full[at.stage], 64 * kRowBytes);
          load(&maps.q, &shared.q_full[at.stage], shared.q[at.stage], head.nth, first + 64 * i,
               Rows::queries(head), p.queries);
        }
      }
    });
  }

  __device__ void produce_keys(const HeadMaps& maps) {
    Position at(0);
    for_each_item([&](int, int) {
      const int nth = C::kGrouped ? p.by_group.div(head.nth) : head.nth;
#pragma unroll 1
      for (int key = 0; key < Rows::keys(head); key += kKeys, at.advance()) {
        uint64_t* full = &shared.full[at.stage];
        Barrier::wait(&shared.empty[at.stage], at.phase ^ 1);
        if (cute::elect_one_sync()) {
          FullBarrier::arrive_and_expect_tx(full, 2 * kChunkBytes);
          load(&maps.k, full, shared.k[at.stage], nth, key, Rows::keys(head), p.keys);
          load(&maps.v, full, shared.v[at.stage], nth, key, Rows::keys(head), p.keys);
        }
      }
    });
  }

  __device__ void produce_masks() {
    Position at(0);
    for_each_item([&](int, int) {
#pragma unroll 1
      for (int first = 0; first < Rows::keys(head); first += kKeys, at.advance()) {
        float masks[4];
        int unmasked = Rows::score_scale > 0 ? kKeys : 0;  // else the largest sum is no maximum
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int nth = quad_order(4 * lane + i), key = first + nth;
          masks[i] = key < Rows::keys(head) ? 0.0f : -INFINITY;
          if (C::kKeyMask && key < Rows::keys(head))
            masks[i] = mask_in_log2(p.mask[Rows::mask_index(head) + Rows::place(head, key)]);
          if (masks[i] != 0) unmasked = min(unmasked, nth);
        }
        unmasked = __reduce_min_sync(~0u, unmasked);
        Barrier::wait(&shared.empty[at.stage], at.phase ^ 1);
        if (4 * lane < kKeys)
          Packed<float, 4>::from(masks).store_unwatched(shared.mask[at.stage], 4 * lane);
        if (lane == 0) shared.unmasked[at.stage] = unmasked;
        Barrier::arrive(&shared.full[at.stage]);
      }
    });
  }

  // Leaves exp(score - shift) in `s`.
  template <int kTiles>
  __device__ void exponentiate(float (&s)[kTiles][4], Outputs& out, float (&shift)[2],
                               float (&total)[2], int first_key, int stage) const {
    float scale = Rows::score_scale;
    if constexpr (Grid::kExist)
      Grid::of_warp(shared).template add_to<kKeys>(s, scale, first_key), scale = 1;
    if (shared.unmasked[stage] < 8 * kTiles)
      scale_and_mask(s, scale, shared.mask[stage]), scale = 1;
    float top[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = -INFINITY, odd = even;
#pragma unroll
      for (auto& tile : s) even = fmaxf(even, tile[2 * half]), odd = fmaxf(odd, tile[2 * half + 1]);
      top[half] = fmaxf(even, odd) * scale;
    }
    if (__any_sync(~0u, fmaxf(top[0] - shift[0], top[1] - shift[1]) > kSlack)) {
      float rescale[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float raised = fmaxf(quad_max(top[half]), shift[half]);
        total[half] *= rescale[half] = exp2_approx(shift[half] - raised);
        shift[half] = raised;
      }
      Rows::scale_rows(out, rescale);
    }
    float sums[4] = {total[0], 0, total[1], 0};
#pragma unroll
    for (auto& tile : s)
#pragma unroll
      for (int e = 0; e < 4; ++e)
        sums[e] += tile[e] = exp2_approx(fmaf(tile[e], scale, -shift[e / 2]));
    total[0] = sums[0] + sums[1], total[1] = sums[2] + sums[3];
  }

  // There is code for each multiple of 32 keys, with no branch inside.
  template <int kUsed = kKeys>
  __device__ void attend(Outputs& out, Queries& q, float (&shift)[2], float (&total)[2], int left,
                         int stage) const {
    if constexpr (kUsed > 32) {
      if (left <= kUsed - 32) return attend<kUsed - 32>(out, q, shift, total, left, stage);
    }
    float s[kUsed / 8][4];
    const uint64_t k = smem_descriptor<kRowBytes>(shared.k[stage]);
    fence_operands(q);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kRowBytes / 32; ++i)
      wgmma_fp16<kUsed, Major::K>(s, q[i], k + 2 * i, i > 0, std::make_index_sequence<kUsed / 2>());
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_operands(q), fence_sums(s);

    exponentiate(s, out, shift, total, Rows::keys(head) - left, stage);
    uint32_t weights[kUsed / 16][4];
#pragma unroll
    for (int i = 0; i < kUsed / 16; ++i) Rows::pack_weights(weights[i], s, 2 * i, {1.0f, 1.0f});

    const uint64_t v = smem_descriptor<kRowBytes>(shared.v[stage]);
    fence_operands(weights), fence_sums(out);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kUsed / 16; ++i)
      wgmma_fp16<C::kHeadSize, Major::MN>(out, weights[i], v + i * kRowBytes, true,
                                          std::make_index_sequence<C::kHeadSize / 2>());
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_operands(weights), fence_sums(out);
  }

  __device__ void read_queries(Queries& q, int phase) const {
    FullBarrier::wait(&shared.q_full[warp / 4], phase);
#pragma unroll
    for (int i = 0; i < kRowBytes / 32; ++i)
      load_matrices(q[i], shared.q[warp / 4] + swizzled<kRowBytes>(warp % 4 * 16 + lane % 16,
                                                                   32 * i + lane / 16 * 16));
  }

  __device__ void consume() {
    Position start(0);
    int mine = warp / 4, phase = 0;  // the next fragment, counted from the item's first
    for_each_item([&](int first, int fragments) {
      Position at = start;
      // With no fragment of this item, a warpgroup still releases its stages.
#pragma unroll 1
      for (int key = 0; mine >= fragments && key < Rows::keys(head); key += kKeys, at.advance()) {
        FullBarrier::wait(&shared.full[at.stage], at.phase);
        arrive_for_warp(shared.empty[at.stage]);
      }
#pragma unroll 1
      for (; mine < fragments; mine += C::kWarpgroups, phase ^= 1) {
        Queries q;
        read_queries(q, phase);
        if constexpr (Grid::kExist)
          Grid::of_warp(shared).find(q, p.distances, first + 64 * mine + warp % 4 * 16);
        Outputs out = {};
        float shift[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};
        at = start;
#pragma unroll 1
        for (int key = 0; key < Rows::keys(head); key += kKeys, at.advance()) {
          FullBarrier::wait(&shared.full[at.stage], at.phase);
          attend(out, q, shift, total, Rows::keys(head) - key, at.stage);
          if (key == 0) arrive_for_warp(shared.q_empty[warp / 4]);
          if (mine + C::kWarpgroups >= fragments) arrive_for_warp(shared.empty[at.stage]);
        }
        const int row = first + 64 * mine + warp % 4 * 16;
        float factor[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          // The zeros that TMA gives for queries past the end must not count for the range.
          const bool counts = !C::kRange || row + lane / 4 + 8 * half < Rows::queries(head);
          factor[half] = Rows::normalizer(counts, quad_sum(total[half]));
        }
        Rows::scale_rows(out, factor);
        Rows::store_fragments(out, row);
      }
      mine -= fragments, start = at;
    });
    if constexpr (C::kRange)
      Rows::output.template publish<kConsumers>(p.range, blockIdx.x, gridDim.x, shared.ranges, 1);
  }

  __device__ void initialize() const {
    if (threadIdx.x == 0) {
#pragma unroll
      for (int stage = 0; stage < C::kStages; ++stage) {
        FullBarrier::init(&shared.full[stage], 1 + 32);  // K and V, and each lane's masks
        Barrier::init(&shared.empty[stage], kConsumers / 32);
      }
#pragma unroll
      for (int i = 0; i < C::kWarpgroups; ++i)
        FullBarrier::init(&shared.q_full[i], 1), Barrier::init(&shared.q_empty[i], 4);
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
  }
};

template <class C>
__global__ __launch_bounds__(TmaAttention<C>::kThreads, 1) void attention_tma_kernel(
    const __grid_constant__ HeadMaps maps, const __grid_constant__ AttentionOperands p,
    const __grid_constant__ Items items) {
  using K = TmaAttention<C>;
  extern __shared__ __align__(1024) uint8_t memory[];
  K kernel{{p}, *reinterpret_cast<typename K::Shared*>(memory), items};
  if (threadIdx.x == K::kConsumers)
    for (const CUtensorMap* map : {&maps.q, &maps.k, &maps.v}) cute::prefetch_tma_descriptor(map);
  kernel.initialize();
  if (kernel.warp >= K::kConsumers / 32) {
    cutlass::arch::warpgroup_reg_dealloc<32>();
    await_inputs();
    if (kernel.warp % 4 == 0) kernel.produce_keys(maps);
    if (kernel.warp % 4 == 1) kernel.produce_queries(maps);
    if (kernel.warp % 4 == 2) kernel.produce_masks();
  } else {
    cutlass::arch::warpgroup_reg_alloc<K::kRegisters>();
    await_inputs();
    kernel.consume();
  }
}

// Token t of the sequence that ends before row e lies at (longest - length + t, e). So TMA gives
// zeros past a sequence's end, in a ragged batch too, whatever follows it in memory.
template <int kRowBytes>
Status map_sequences(CUtensorMap* map, const uint8_t* data, cuuint64_t heads, cuuint64_t pitch,
                     cuuint64_t batch, cuuint64_t longest, cuuint32_t tokens) {
  const cuuint64_t extents[] = {heads * kRowBytes, longest, batch * longest + 1};
  const cuuint64_t strides[] = {pitch, pitch};
  const cuuint32_t box[] = {kRowBytes, tokens, 1};
  return encode_tiled<kRowBytes>(map, data - longest * pitch, 3, extents, strides, box);
}

template <class C, int kSharedBytes>
Status attention_tma(const Arguments& arguments, void*, Stream stream) {
  using K = TmaAttention<C>;
  using L = Launch<attention_tma_kernel<C>, K::kThreads, K::Grid::bytes(K::kConsumers / 32),
                   kSharedBytes>;
  const AttentionOperands p(arguments, 2);
  int resident;
  INT8CUDA_TRY(L::prepare(&resident));

  // A warpgroup can take several fragments of an item only if the ring holds all of its keys.
  const int all = ceil_div(p.queries, 64), heads = p.batch * p.heads;
  const int most = p.keys <= C::kStages * C::kKeys ? all : std::min(all, C::kWarpgroups);
  Items items = {};
  float best = INFINITY;
  for (int fragments = most; fragments > 0; --fragments) {
    const int parts = ceil_div(all, fragments), rounds = ceil_div(heads * parts, resident);
    // Fetching K and V takes as long as about two fragments' work, and hides behind it.
    const float cost = rounds * (std::max(float(all) / parts, 2.0f) + 0.3f) + 0.01f * fragments;
    if (cost < best) best = cost, items = {fragments, heads * parts, cutlass::FastDivmod(parts)};
  }

  HeadMaps maps;
  const auto map = map_sequences<K::kRowBytes>;
  const int key_heads = p.heads / p.by_group.divisor;
  INT8CUDA_TRY(map(&maps.q, p.q, p.heads, p.q_pitch, p.batch, p.queries, 64));
  INT8CUDA_TRY(map(&maps.k, p.k, key_heads, p.k_pitch, p.batch, p.keys, C::kKeys));
  INT8CUDA_TRY(map(&maps.v, p.v, key_heads, p.v_pitch, p.batch, p.keys, C::kKeys));
  return L::run(std::min(items.count, resident), stream, maps, p, items);
}

}  // namespace int8cuda
