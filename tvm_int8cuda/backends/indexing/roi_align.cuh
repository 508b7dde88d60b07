// RoiAlign in NHWC. A thread takes kVector channels of one bin.
#pragma once
#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

constexpr int kRoiThreads = 256;

struct RoiSizes {
  int images, height, width, channels, rows, columns;
  int64_t items;
};

struct Tap {
  int pixel[2];
  float weight[2];
};

// One bin's samples along one axis. Each step is rounded by itself, as the reference's is.
template <int kSamples, bool kWidens>
struct Samples {
  float start, size, count, first = 0;
  int made, extent;

  __device__ Samples(float from, float to, int bin, int bins, int extent) : extent(extent) {
    size = __fdiv_rn(kWidens && to - from < 1 ? 1 : to - from, bins);
    start = from + __fmul_rn(bin, size);
    count = kSamples ? kSamples : ceilf(size);
    // A region may be far larger than the image. Only the samples near that are made.
    const int most = kSamples ? kSamples : 2 * extent + 8;
    if (count > most) {
      const float outside = floorf(__fdiv_rn(-1 - start, __fdiv_rn(size, count))) - 1;
      first = fmaxf(fminf(outside, count - most), 0);
    }
    made = fminf(fmaxf(count, 0), most);
  }

  __device__ Tap operator[](int i) const {
    float at = start + __fdiv_rn(__fmul_rn(first + i + 0.5f, size), count);
    if (!(at >= -1 && at <= extent)) return {};
    at = fminf(fmaxf(at, 0), extent - 1);
    const int low = min(int(at), extent - 1);
    return {{low, min(low + 1, extent - 1)}, {1 - (at - low), at - low}};
  }
};

template <int kVector, int kSamples, bool kTakesMax, bool kWidens>
__global__ __launch_bounds__(kRoiThreads) void roi_align_kernel(const float* x,
                                                                const float* regions,
                                                                const int* owners, float* out,
                                                                RoiSizes p) {
  struct alignas(4 * kVector) Channels {
    float values[kVector];
  };
  const int64_t item = int64_t(blockIdx.x) * kRoiThreads + threadIdx.x;
  await_inputs();
  if (item >= p.items) return;
  const int vectors = p.channels / kVector;
  const int64_t bin = item / vectors, line = bin / p.columns, region = line / p.rows;
  const float* box = regions + 4 * region;
  const Samples<kSamples, kWidens> ys(box[1], box[3], line % p.rows, p.rows, p.height),
      xs(box[0], box[2], bin % p.columns, p.columns, p.width);
  const int64_t owner = min(max(owners[region], 0), p.images - 1);
  const Channels* image =
      reinterpret_cast<const Channels*>(x) + owner * p.height * p.width * vectors + item % vectors;

  const bool is_empty = !ys.made || !xs.made;
  Channels result;
  for (float& value : result.values) value = kTakesMax && !is_empty ? -INFINITY : 0;
  for (int i = 0; i < ys.made; ++i) {
    const Tap down = ys[i];
    for (int j = 0; j < xs.made; ++j) {
      const Tap across = xs[j];
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const float weight = down.weight[corner / 2] * across.weight[corner % 2];
        const int64_t pixel = int64_t(down.pixel[corner / 2]) * p.width + across.pixel[corner % 2];
        const Channels read = weight ? image[pixel * vectors] : Channels{};
#pragma unroll
        for (int c = 0; c < kVector; ++c) {
          const float term = weight * read.values[c], so_far = result.values[c];
          result.values[c] = !kTakesMax                      ? so_far + term
                             : term > so_far || term != term ? term
                                                             : so_far;
        }
      }
    }
  }
  if (!kTakesMax && !is_empty)
    for (float& value : result.values) value /= ys.count * xs.count;
  reinterpret_cast<Channels*>(out)[item] = result;
}

template <int kVector, int kSamples, bool kTakesMax, bool kWidens>
Status roi_align(const Arguments& a, void*, Stream stream) {
  const RoiSizes p = {int(a.images),
                      int(a.height),
                      int(a.width),
                      int(a.channels),
                      int(a.rows),
                      int(a.columns),
                      a.count * a.rows * a.columns * (a.channels / kVector)};
  return Launch<roi_align_kernel<kVector, kSamples, kTakesMax, kWidens>, kRoiThreads>::run(
      ceil_div<int64_t>(p.items, kRoiThreads), stream, (const float*)a.x, (const float*)a.regions,
      (const int*)a.owners, (float*)a.out, p);
}

}  // namespace int8cuda
