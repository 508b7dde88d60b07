// The host's side of overflow.cuh.
#pragma once
#include "index_fault.cuh"

namespace int8cuda {

constexpr int64_t kOverflow = -1;  // in place of a fault's table rows

// Each translation unit is a CUDA module of its own, so each has its own pointer to be set.
struct OverflowWatch {
  cudaError_t (*report_to)(IndexFault*);
  const OverflowWatch* next;
};
inline const OverflowWatch* overflow_watches = nullptr;

// From now on, all kernels of this library on the current GPU report to index_fault().
inline Status watch_for_overflow() {
  if (!index_fault()) return "out of pinned host memory";
  for (const OverflowWatch* watch = overflow_watches; watch; watch = watch->next)
    INT8CUDA_TRY(watch->report_to(index_fault()));
  return to_status(cudaStreamSynchronize(nullptr));
}

}  // namespace int8cuda
