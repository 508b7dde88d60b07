// Launches a kernel that TVM generated.
#pragma once
#include "../cuda/launch.cuh"

namespace int8cuda {

// kSlots are the places of the kernel's parameters among the launcher's tensors.
template <auto Kernel, int kBlocks, int kThreadsX, int kThreadsY, int kSharedBytes, int... kSlots>
Status launch_generated(void* const* tensors, const int64_t*, void*, cudaStream_t stream) {
  int resident;
  INT8CUDA_TRY((Launch<Kernel, kThreadsX * kThreadsY, kSharedBytes>::prepare(&resident)));
  void* arguments[] = {const_cast<void**>(tensors) + kSlots...};
  return to_status(cudaLaunchKernel(reinterpret_cast<const void*>(Kernel), dim3(kBlocks),
                                    dim3(kThreadsX, kThreadsY), arguments, kSharedBytes, stream));
}

}  // namespace int8cuda
