// Finding a padded batch's real tokens, and moving their rows: see problems/kinds/row_moves.py.
#pragma once
#include <algorithm>

#include "../../toolchain/cuda/launch.cuh"
#include "../include/packed.cuh"

namespace int8cuda {

constexpr int kPlaceWarps = 32;

__device__ inline int count_in_warp(int own) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, own);
#else
  return warp_sum(own);
#endif
}

// One sequence's mask, read by a warp. Entry is an unsigned type of the same width. kOne and
// kLargest are the bits of 1 and of `largest_value`, which are in the order of their values.
template <class Entry, bool kFloat, int kLeading, int kTrailing, uint64_t kOne, uint64_t kLargest>
struct Sequence {
  using Bits = Entry;
  static constexpr int kAhead = 4;  // loads that a lane has under way
  const Bits* mask;
  int length, count = 0;
  bool whole = false;

  __device__ static bool is_real(Bits entry) { return Bits(entry << kFloat) != 0; }  // not -0.0

  // Calls `use` with each position and its entry, by all lanes. Those past the end repeat the last.
  template <class Use>
  __device__ void for_each(Use use) const {
#pragma unroll 1
    for (int first = 0; first < length; first += 32 * kAhead) {
      const int at = first + threadIdx.x % 32;
      Bits entries[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) entries[i] = mask[min(at + 32 * i, length - 1)];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) use(at + 32 * i, entries[i]);
    }
  }

  __device__ Sequence(const Bits* masks, int nth, int length)
      : mask(masks + int64_t(nth) * length), length(length) {
    for_each([&](int at, Bits entry) {
      const bool is_odd = kLargest && Bits(entry - kOne) > Bits(kLargest - kOne);
      const bool is_read = (at < kLeading) | (at >= length - kTrailing);
      count += (at < length) & is_real(entry);
      whole |= (at < length) & (is_real(entry) ? is_odd : is_read);
    });
    whole = __any_sync(~0u, whole);
    count = whole ? length : count_in_warp(count);
  }
};

// A block places a run of sequences. It counts all the others too, so no block waits for another.
template <class S>
__global__ __launch_bounds__(32 *
                             kPlaceWarps) void place_tokens_kernel(const typename S::Bits* masks,
                                                                   int* starts, int* places,
                                                                   int* live, int batch, int length,
                                                                   int rounds) {
  __shared__ int before[kPlaceWarps], all[kPlaceWarps], counts[kPlaceWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first = blockIdx.x * rounds * kPlaceWarps;
  auto sum = [&](const int* values, int end) {
    return count_in_warp(lane < end ? values[lane] : 0);
  };
  await_inputs();
  int earlier = 0, total = 0;
#pragma unroll 1
  for (int nth = warp; nth < batch; nth += kPlaceWarps) {
    const int count = S(masks, nth, length).count;
    total += count, earlier += nth < first ? count : 0;
  }
  if (lane == 0) before[warp] = earlier, all[warp] = total;
  __syncthreads();
  earlier = sum(before, kPlaceWarps), total = sum(all, kPlaceWarps);
  if (blockIdx.x == 0 && threadIdx.x == 0) *live = starts[batch] = total;

#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const int nth = first + round * kPlaceWarps + warp;
    const S sequence(masks, nth, nth < batch ? length : 0);
    if (round) __syncthreads();
    if (lane == 0) counts[warp] = sequence.count;
    __syncthreads();
    int kept = earlier + sum(counts, warp);
    earlier += sum(counts, kPlaceWarps);
    if (lane == 0 && nth < batch) starts[nth] = kept;
    sequence.for_each([&](int at, typename S::Bits entry) {
      const unsigned flags =
          __ballot_sync(~0u, at < length && (sequence.whole | S::is_real(entry)));
      const int row = nth * length + at, rank = kept + __popc(flags & ((1u << lane) - 1));
      if (at < length) places[flags >> lane & 1 ? rank : total + row - rank] = row;
      kept += __popc(flags);
    });
  }
}

template <class S, class A>
Status place_tokens(const A& a, void*, Stream stream) {
  const int blocks = std::min<int64_t>(ceil_div<int64_t>(a.batch, kPlaceWarps), 16);
  const int rounds = ceil_div<int>(a.batch, std::max(blocks, 1) * kPlaceWarps);
  return Launch<place_tokens_kernel<S>, 32 * kPlaceWarps>::run(
      blocks, stream, (const typename S::Bits*)a.mask, (int*)a.starts, (int*)a.places, (int*)a.live,
      int(a.batch), int(a.length), rounds);
}

// A warp takes a row, kVectorBytes bytes a lane at a time.
template <int kVectorBytes, int kWarps, bool kUnpacks>
__global__ __launch_bounds__(32 * kWarps) void move_rows_kernel(const void* x, void* out,
                                                                const int* places, const int* live,
                                                                int rows, int row_bytes) {
  using Vector = Packed<uint8_t, kVectorBytes>;
  await_inputs();
  const int64_t row = int64_t(blockIdx.x) * kWarps + threadIdx.x / 32;
  const bool is_live = row < *live;
  if (row >= rows || !(is_live || kUnpacks)) return;
  const int64_t packed = row * row_bytes, placed = int64_t(places[row]) * row_bytes;
#pragma unroll 4
  for (int at = threadIdx.x % 32 * kVectorBytes; at < row_bytes; at += 32 * kVectorBytes) {
    const Vector vector = is_live ? Vector::load(x, (kUnpacks ? packed : placed) + at) : Vector{};
    vector.store_unwatched(out, (kUnpacks ? placed : packed) + at);
  }
}

template <int kVectorBytes, int kWarps, bool kUnpacks, class A>
Status move_rows(const A& a, void*, Stream stream) {
  return Launch<move_rows_kernel<kVectorBytes, kWarps, kUnpacks>, 32 * kWarps>::run(
      ceil_div<int64_t>(a.rows, kWarps), stream, (const void*)a.x, a.out, (const int*)a.places,
      (const int*)a.live, int(a.rows), int(a.row_bytes));
}

}  // namespace int8cuda
