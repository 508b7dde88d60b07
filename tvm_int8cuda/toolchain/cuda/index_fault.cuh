// Where kernels report an index outside its table, for the host to see without synchronizing.
#pragma once
#include "launch.cuh"

namespace int8cuda {

struct IndexFault {
  int64_t table_rows;  // 0 until there is a fault
  int64_t index;
};

// Set while a thread launches a call that has one of its own.
inline thread_local IndexFault* fault_of_this_call = nullptr;

// The call's own, or else the library's. It is in host memory that every GPU can write, and null if
// there is none to be had.
inline IndexFault* index_fault() {
  if (fault_of_this_call) return fault_of_this_call;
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
