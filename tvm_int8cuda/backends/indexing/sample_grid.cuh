// Bilinear sampling. A thread takes kVector channels of one point, and a warp 32 points. So reads
// of channels-last pixels use whole sectors, and writes of channels-first results are contiguous.
#pragma once
#include <cuda_fp16.h>

#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

constexpr int kSampleThreads = 256;

struct SampleSizes {
  unsigned pixels, groups, channels, points, start, height, width, items;
};

struct Neighbours {
  int pixel[2];
  float weight[2];
};

// Those outside the image have the weight 0. A NaN position gives NaN weights, on pixel 0.
template <bool kAligned, bool kBorder>
__device__ Neighbours neighbours(float position, int extent) {
  float at = __fmul_rn(position + 1, 0.5f * (extent - kAligned)) - (kAligned ? 0 : 0.5f);
  const float least = kBorder ? 0 : -1, most = kBorder ? extent - 1 : extent;
  at = at < least ? least : at > most ? most : at;
  const float low = floorf(at), part = at - low;
  Neighbours found;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool inside = low + i >= 0 && low + i < extent;
    found.pixel[i] = inside ? int(low + i) : 0;
    found.weight[i] = (i ? part : 1 - part) * inside;
  }
  return found;
}

template <class In, int kVector, bool kAligned, bool kBorder>
__global__ __launch_bounds__(kSampleThreads) void sample_grid_kernel(const In* x, const float* grid,
                                                                     float* out, SampleSizes p) {
  struct alignas(sizeof(In) * kVector < 16 ? sizeof(In) * kVector : 16) Channels {
    In values[kVector];
  };
  const unsigned item = blockIdx.x * kSampleThreads + threadIdx.x;
  await_inputs();
  if (item >= p.items) return;
  const unsigned vectors = p.channels / kVector, point = item % p.points, line = item / p.points;
  const unsigned map = line / vectors, channel = line % vectors * kVector;
  const float* position = grid + 2 * (int64_t(map) * p.points + point);
  const Neighbours across = neighbours<kAligned, kBorder>(position[0], p.width),
                   down = neighbours<kAligned, kBorder>(position[1], p.height);
  const int64_t first = int64_t(map / p.groups) * p.pixels + p.start;
  float total[kVector] = {};
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const float weight = down.weight[corner / 2] * across.weight[corner % 2];
    const int64_t pixel = first + down.pixel[corner / 2] * p.width + across.pixel[corner % 2];
    const Channels read = *reinterpret_cast<const Channels*>(
        x + (pixel * p.groups + map % p.groups) * p.channels + channel);
#pragma unroll
    for (int c = 0; c < kVector; ++c) total[c] += weight != 0 ? weight * float(read.values[c]) : 0;
  }
#pragma unroll
  for (int c = 0; c < kVector; ++c)
    out[(int64_t(line) * kVector + c) * p.points + point] = total[c];
}

template <class In, int kVector, bool kAligned, bool kBorder>
Status sample_grid(const Arguments& a, void*, Stream stream) {
  const int64_t items = a.images * a.groups * (a.channels / kVector) * a.points;
  const SampleSizes p = {unsigned(a.pixels), unsigned(a.groups), unsigned(a.channels),
                         unsigned(a.points), unsigned(a.start),  unsigned(a.height),
                         unsigned(a.width),  unsigned(items)};
  return Launch<sample_grid_kernel<In, kVector, kAligned, kBorder>, kSampleThreads>::run(
      ceil_div<int64_t>(items, kSampleThreads), stream, (const In*)a.x, (const float*)a.grid,
      (float*)a.out, p);
}

}  // namespace int8cuda
