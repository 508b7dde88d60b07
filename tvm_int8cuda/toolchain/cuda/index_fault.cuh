// Where kernels report an index outside its table, for the host to see without synchronizing.
#pragma once
#include "launch.cuh"

namespace int8cuda {

struct IndexFault {
  int64_t table_rows;  // 0 until there is a fault
  int64_t index;
};

// One for the whole library, in host memory that every GPU can write. Null if there is none to be
// had.
inline IndexFault* index_fault() {
  static IndexFault* fault = [] {
    IndexFault* made = nullptr;
    // The first launch may be inside the caller's graph capture, which forbids allocating.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    if (cudaHostAlloc(&made, sizeof *made, cudaHostAllocPortable | cudaHostAllocMapped) ==
        cudaSuccess)
      *made = {};
    cudaThreadExchangeStreamCaptureMode(&mode);
    return made;
  }();
  return fault;
}

}  // namespace int8cuda
