// Where a call's kernels report what makes its results invalid. Each gets the address as an
// operand.
#pragma once
#include <cuda_runtime.h>

#include <cstdint>

namespace int8cuda {

struct Fault {
  int64_t overflow;           // not 0 if a value was too large for fp16
  int64_t table_rows, index;  // an index outside its table; no rows if there was none

  __device__ void report_index(int64_t rows, int64_t wrong) { table_rows = rows, index = wrong; }
};

// Set while a thread launches a call: see runtime/executor/fault_check.cuh.
inline thread_local Fault* fault_of_this_call = nullptr;

// The call's own. Kernels that are launched alone, as the tuner does, share one that nobody reads.
// That one is in host memory that every GPU can write, and null if there is none to be had.
inline Fault* current_fault() {
  if (fault_of_this_call) return fault_of_this_call;
  static Fault* unread = [] {
    Fault* made = nullptr;
    // The first launch may be inside the caller's graph capture, which forbids allocating.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaHostAlloc(&made, sizeof *made, cudaHostAllocPortable | cudaHostAllocMapped);
    cudaThreadExchangeStreamCaptureMode(&mode);
    return made;
  }();
  return unread;
}

}  // namespace int8cuda
