// Launches a kernel that TVM generated.
#pragma once
#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

// kTensors are the members of Arguments that the kernel takes, in its order.
template <auto Kernel, int kBlocks, int kThreadsX, int kThreadsY, int kSharedBytes,
          auto... kTensors>
Status launch_generated(Arguments given, void*, cudaStream_t stream) {
  int resident;
  INT8CUDA_TRY(
      (Launch<Kernel, kThreadsX * kThreadsY, kSharedBytes, kSharedBytes>::prepare(&resident)));
  void* arguments[] = {&(given.*kTensors)...};
  return to_status(cudaLaunchKernel(reinterpret_cast<const void*>(Kernel), dim3(kBlocks),
                                    dim3(kThreadsX, kThreadsY), arguments, kSharedBytes, stream));
}

}  // namespace int8cuda
