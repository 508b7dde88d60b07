// The time of a kernel, free of the host's launch cost.
#pragma once
#include <algorithm>

#include "capture.cuh"

namespace int8cuda {

// The median over replays of a graph of back-to-back launches, divided by their number.
template <class Enqueue>
Status time_launches(Enqueue&& launch, double* seconds) {
  constexpr int kLaunches = 20, kReplays = 11;
  Graph graph;
  INT8CUDA_TRY(capture(
      [&](cudaStream_t stream) -> Status {
        for (int i = 0; i < kLaunches; ++i) INT8CUDA_TRY(launch(stream));
        return nullptr;
      },
      &graph));
  Owned<cudaEvent_t, cudaEventDestroy> events[kReplays + 1];
  for (auto& event : events) INT8CUDA_TRY(cudaEventCreate(&event.value));
  for (auto& event : events) {
    INT8CUDA_TRY(cudaGraphLaunch(graph.get(), nullptr));
    INT8CUDA_TRY(cudaEventRecord(event, nullptr));
  }
  INT8CUDA_TRY(cudaStreamSynchronize(nullptr));
  float milliseconds[kReplays];
  for (int i = 0; i < kReplays; ++i)
    INT8CUDA_TRY(cudaEventElapsedTime(&milliseconds[i], events[i], events[i + 1]));
  std::sort(milliseconds, milliseconds + kReplays);
  *seconds = milliseconds[kReplays / 2] * 1e-3 / kLaunches;
  return nullptr;
}

}  // namespace int8cuda
