// Non-maximum suppression. A block takes one class of one image. It sorts a round of the best
// boxes that are left, and then decides on 32 at a time, a lane for each.
#pragma once
#include "best.cuh"

namespace int8cuda {

constexpr int kRoundBoxes = 512, kNearBoxes = 512;

// As low corner (x, y) and high corner (z, w). One with a NaN becomes a point, which meets none.
template <bool kCentred>
__device__ float4 corners(const float* box) {
  const float a = box[0], b = box[1], c = box[2], d = box[3];
  const float half_c = __fmul_rn(c, 0.5f), half_d = __fmul_rn(d, 0.5f);
  if (isnan(a) || isnan(b) || isnan(c) || isnan(d)) return {};
  return kCentred ? float4{a - half_c, b - half_d, a + half_c, b + half_d}
                  : float4{fminf(a, c), fminf(b, d), fmaxf(a, c), fmaxf(b, d)};
}

// Each step is rounded by itself, so that a box on the threshold goes the reference's way.
__device__ inline bool overlaps(float4 a, float4 b, float most) {
  const float wide = fminf(a.z, b.z) - fmaxf(a.x, b.x), high = fminf(a.w, b.w) - fmaxf(a.y, b.y);
  if (!(wide > 0 && high > 0)) return false;
  const float shared = __fmul_rn(wide, high);
  const float both = __fmul_rn(a.z - a.x, a.w - a.y) + __fmul_rn(b.z - b.x, b.w - b.y);
  return __fdiv_rn(shared, both - shared) > most;
}

template <bool kCentred, int kThreads>
__global__ __launch_bounds__(kThreads) void suppress_kernel(const float* boxes, const float* scores,
                                                            const float* thresholds, int* out,
                                                            int classes, int length, int most) {
  constexpr int kWarps = kThreads / 32;
  __shared__ Selection selection;
  __shared__ uint64_t best[kRoundBoxes];
  __shared__ float4 candidates[kRoundBoxes], near_kept[kNearBoxes];
  __shared__ unsigned beaten_by[32], beaten_before[kWarps], winners;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  boxes += int64_t(blockIdx.x / classes) * length * 4;
  scores += int64_t(blockIdx.x) * length;
  out += int64_t(blockIdx.x) * most;
  await_inputs();

  const float most_overlap = thresholds[0], least_score = thresholds[1];
  const Keys<uint32_t> keys(length);
  uint64_t last = ~uint64_t(0);
  const auto key_at = [&](int i) {
    const float score = scores[i];
    const uint64_t key = keys.of(ordered<Number::kFloat>(__float_as_uint(score)), i);
    return isnan(score) || score <= least_score || key >= last ? uint64_t(0) : key;
  };
  int kept = 0;
  for (int count = kRoundBoxes; count == kRoundBoxes && kept < most;) {
    count = find_best<kThreads>(key_at, length, keys.bits(), kRoundBoxes, best, selection);
    last = best[max(count - 1, 0)];
    for (int i = threadIdx.x; i < count; i += kThreads)
      candidates[i] = corners<kCentred>(boxes + 4 * int64_t(keys.place(best[i])));
    __syncthreads();
    for (int first = 0; first < count && kept < most; first += 32) {
      const int lanes = min(count - first, 32);
      const float4 own = candidates[first + min(lane, lanes - 1)];
      bool is_beaten = lane >= lanes;
      for (int i = warp; i < kept; i += kWarps) {
        const float4 other =
            i < kNearBoxes ? near_kept[i] : corners<kCentred>(boxes + 4 * int64_t(out[i]));
        is_beaten |= overlaps(own, other, most_overlap);
      }
      const unsigned beaten = __ballot_sync(~0u, is_beaten);
      if (lane == 0) beaten_before[warp] = beaten;
      for (int i = warp; i < lanes; i += kWarps) {
        const bool loses = lane > i && overlaps(own, candidates[first + i], most_overlap);
        const unsigned losers = __ballot_sync(~0u, loses);
        if (lane == 0) beaten_by[i] = losers;
      }
      __syncthreads();
      if (warp == 0) {
        unsigned alive = ~0u;
#pragma unroll
        for (int i = 0; i < kWarps; ++i) alive &= ~beaten_before[i];
#pragma unroll
        for (int i = 0; i < 32; ++i) alive &= alive >> i & 1 ? ~beaten_by[i] : ~0u;
        const int place = kept + __popc(alive & ((1u << lane) - 1));
        if (alive >> lane & 1 && place < most) {
          out[place] = keys.place(best[first + lane]);
          if (place < kNearBoxes) near_kept[place] = own;
        }
        if (lane == 0) winners = alive;
      }
      __syncthreads();
      kept += __popc(winners);
    }
  }
  for (int i = kept + threadIdx.x; i < most; i += kThreads) out[i] = -1;
}

template <bool kCentred, int kThreads>
Status suppress(const Arguments& a, void*, Stream stream) {
  return Launch<suppress_kernel<kCentred, kThreads>, kThreads>::run(
      a.images * a.classes, stream, (const float*)a.boxes, (const float*)a.scores,
      (const float*)a.thresholds, (int*)a.out, int(a.classes), int(a.length), int(a.most));
}

}  // namespace int8cuda
