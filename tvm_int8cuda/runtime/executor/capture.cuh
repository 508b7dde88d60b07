// Recording launches as a CUDA graph.
#pragma once
#include <memory>

#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

template <class T, auto kRelease>
struct Owned {
  Owned() = default;
  Owned(const Owned&) = delete;
  ~Owned() {
    if (value) kRelease(value);
  }
  operator T() const { return value; }

  T value = nullptr;
};

// Allows this thread the calls, such as allocating, that a capture under way would forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

using Graph = std::shared_ptr<CUgraphExec_st>;

// Records what `launch(stream)` enqueues; nothing runs. Other threads may use CUDA meanwhile.
template <class Enqueue>
Status capture(Enqueue&& launch, Graph* result) {
  Owned<cudaStream_t, cudaStreamDestroy> stream;
  INT8CUDA_TRY(cudaStreamCreateWithFlags(&stream.value, cudaStreamNonBlocking));
  INT8CUDA_TRY(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  const Status launched = launch(stream.value);
  Owned<cudaGraph_t, cudaGraphDestroy> graph;
  const cudaError_t ended = cudaStreamEndCapture(stream, &graph.value);
  INT8CUDA_TRY(launched);
  INT8CUDA_TRY(ended);
  cudaGraphExec_t executable;
  INT8CUDA_TRY(cudaGraphInstantiate(&executable, graph.value, 0));
  result->reset(executable, cudaGraphExecDestroy);
  return nullptr;
}

}  // namespace int8cuda
