// Lists the places of true flags. With several tiles, a first launch counts each tile's.
#pragma once
#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

constexpr int kFlagThreads = 1024, kFlagsPerThread = 8, kFlagTile = kFlagThreads * kFlagsPerThread;

__device__ inline int warp_total(int x) {
  for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

// The sums of `own`, which is the same in a whole warp, over the warps before this one and over
// all.
__device__ inline int2 sums_over_warps(int own) {
  __shared__ int each[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  __syncthreads();
  if (lane == 0) each[warp] = own;
  __syncthreads();
  return {warp_total(lane < warp ? each[lane] : 0), warp_total(each[lane])};
}

template <bool kOnlyCounts, bool kOneTile>
__global__ __launch_bounds__(kFlagThreads) void nonzero_kernel(const uint8_t* flags, int* out,
                                                               int* counts, int length) {
  const int lane = threadIdx.x % 32;
  const int first = blockIdx.x * kFlagTile + threadIdx.x / 32 * 32 * kFlagsPerThread + lane;
  await_inputs();
  unsigned ballots[kFlagsPerThread];
  int in_warp = 0;
#pragma unroll
  for (int i = 0; i < kFlagsPerThread; ++i) {
    ballots[i] = __ballot_sync(~0u, first + 32 * i < length && flags[first + 32 * i]);
    in_warp += __popc(ballots[i]);
  }
  const int2 in_tile = sums_over_warps(in_warp);
  if constexpr (kOnlyCounts) {
    if (threadIdx.x == 0) counts[blockIdx.x] = in_tile.y;
  } else {
    int before = in_tile.x, total = in_tile.y;
    if constexpr (!kOneTile) {
      int earlier = 0, all = 0;
      for (unsigned tile = threadIdx.x; tile < gridDim.x; tile += kFlagThreads)
        all += counts[tile], earlier += tile < blockIdx.x ? counts[tile] : 0;
      before += sums_over_warps(warp_total(earlier)).y;
      total = sums_over_warps(warp_total(all)).y;
    }
#pragma unroll
    for (int i = 0; i < kFlagsPerThread; ++i) {
      const int at = first + 32 * i, rank = before + __popc(ballots[i] & ((1u << lane) - 1));
      if (at < length) out[ballots[i] >> lane & 1 ? rank : total + (at - rank)] = at;
      before += __popc(ballots[i]);
    }
    if (first == 0) out[length] = total;
  }
}

template <int kMostTiles, int kTile>
Status nonzero(const Arguments& a, void* workspace, Stream stream) {
  static_assert(kTile == kFlagTile, "the workspace has a count for each tile");
  const int64_t tiles = a.length ? ceil_div<int64_t>(a.length, kFlagTile) : 1;
  const auto* flags = (const uint8_t*)a.flags;
  if constexpr (kMostTiles > 1) {
    INT8CUDA_TRY((Launch<nonzero_kernel<true, false>, kFlagThreads>::run(
        tiles, stream, flags, (int*)a.out, (int*)workspace, int(a.length))));
  }
  return Launch<nonzero_kernel<false, kMostTiles == 1>, kFlagThreads>::run(
      tiles, stream, flags, (int*)a.out, (int*)workspace, int(a.length));
}

}  // namespace int8cuda
