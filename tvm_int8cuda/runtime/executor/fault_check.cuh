// The last kernel of a call that can fault. If it did, this spoils its outputs and tells the host.
#pragma once
#include <algorithm>
#include <string>

#include "../../toolchain/cuda/launch.cuh"
#include "capture.cuh"

namespace int8cuda {

// An output, and the bits to fill it with: NaN, or an integer type's lowest value.
struct Spoiled {
  void* data;
  int64_t bytes;
  uint64_t pattern;  // repeated to 8 bytes
};

// A call's Fault on the GPU, which is zero between calls, and its copy for the host.
class FaultState {
 public:
  Status create() {
    Owned<cudaStream_t, cudaStreamDestroy> stream;  // any other may be under capture
    INT8CUDA_TRY(cudaStreamCreateWithFlags(&stream.value, cudaStreamNonBlocking));
    INT8CUDA_TRY(cudaHostAlloc(&on_host.value, sizeof(Fault), cudaHostAllocMapped));
    *on_host.value = {};
    INT8CUDA_TRY(cudaMalloc(&on_gpu.value, sizeof(Fault)));
    INT8CUDA_TRY(clear(stream));
    return to_status(cudaStreamSynchronize(stream));
  }

  // After a call that failed to reach its check.
  Status clear(cudaStream_t stream) {
    return to_status(cudaMemsetAsync(on_gpu, 0, sizeof(Fault), stream));
  }

  // Moves the latest fault, if there is one, to `found`.
  bool take(Fault* found) {
    if (const volatile Fault* seen = on_host; !seen->table_rows && !seen->overflow) return false;
    const int64_t rows = __atomic_exchange_n(&on_host.value->table_rows, 0, __ATOMIC_SEQ_CST),
                  overflow = __atomic_exchange_n(&on_host.value->overflow, 0, __ATOMIC_SEQ_CST);
    if (rows || overflow) *found = {overflow, rows, on_host.value->index};
    return rows || overflow;
  }

  Owned<Fault*, cudaFree> on_gpu;
  Owned<Fault*, cudaFreeHost> on_host;
};

// In fault_check_kernel.cuh, so that host code can be compiled as plain C++.
// An overflow counts only if the model `narrows`: uses fp16 in place of wider floats.
Status enqueue_fault_check(const FaultState& state, bool narrows, const Spoiled* outputs, int count,
                           cudaStream_t stream);

// For callers in C and C++. Python's messages are problems/norm.py's and support/errors.py's.
inline std::string describe(const Fault& fault) {
  if (!fault.table_rows)
    return "a value was too large for fp16. Compile or partition with float=\"fp32\".";
  return "an input holds the index " + std::to_string(fault.index) +
         ", but the table that it looks up has " + std::to_string(fault.table_rows) +
         " rows. Check the inputs.";
}

}  // namespace int8cuda
