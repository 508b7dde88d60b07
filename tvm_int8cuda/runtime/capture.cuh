// Recording launches as a CUDA graph.
#pragma once
#include <memory>

#include "../toolchain/cuda/launch.cuh"

namespace int8cuda {

using Graph = std::shared_ptr<CUgraphExec_st>;

// Records what `launch(stream)` enqueues; nothing runs. Other threads may use CUDA meanwhile.
template <class Enqueue>
Status capture(Enqueue&& launch, Graph* result) {
  cudaStream_t stream;
  INT8CUDA_TRY(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_owner(stream,
                                                                          cudaStreamDestroy);
  INT8CUDA_TRY(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  const Status launched = launch(stream);
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(stream, &graph);
  std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph_owner(graph, cudaGraphDestroy);
  INT8CUDA_TRY(launched);
  INT8CUDA_TRY(ended);
  cudaGraphExec_t executable;
  INT8CUDA_TRY(cudaGraphInstantiate(&executable, graph, 0));
  result->reset(executable, cudaGraphExecDestroy);
  return nullptr;
}

}  // namespace int8cuda
