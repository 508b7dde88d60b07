// The kernel of fault_check.cuh. One block will do, as it has work only after a fault.
#pragma once
#include "fault_check.cuh"

namespace int8cuda {

constexpr int kCheckThreads = 256, kCheckedOutputs = 8;

struct FaultCheck {
  Fault *on_gpu, *on_host;
  bool narrows, is_last;
  Spoiled outputs[kCheckedOutputs];
};

static __global__ __launch_bounds__(kCheckThreads) void fault_check_kernel(
    const __grid_constant__ FaultCheck p) {
  await_inputs();
  const Fault fault = *p.on_gpu;
  if (!fault.table_rows && !(fault.overflow && p.narrows)) return;
  for (const Spoiled& output : p.outputs) {
    const int64_t words = output.bytes / 8;
    for (int64_t i = threadIdx.x; i < words; i += kCheckThreads)
      static_cast<uint64_t*>(output.data)[i] = output.pattern;
    if (const int64_t i = 8 * words + threadIdx.x; i < output.bytes)
      static_cast<uint8_t*>(output.data)[i] = output.pattern >> 8 * threadIdx.x;
  }
  __syncthreads();
  if (threadIdx.x || !p.is_last) return;
  *p.on_gpu = {};
  volatile Fault* report = p.on_host;
  if (fault.table_rows) {
    report->index = fault.index;
    __threadfence_system();
    report->table_rows = fault.table_rows;
  } else {
    report->overflow = 1;
  }
}

Status enqueue_fault_check(const FaultState& state, bool narrows, const Spoiled* outputs, int count,
                           cudaStream_t stream) {
  for (int first = 0; first < count; first += kCheckedOutputs) {
    FaultCheck check = {state.on_gpu, state.on_host, narrows, count - first <= kCheckedOutputs};
    std::copy_n(outputs + first, std::min(count - first, kCheckedOutputs), check.outputs);
    INT8CUDA_TRY((Launch<fault_check_kernel, kCheckThreads>::run(1, stream, check)));
  }
  return nullptr;
}

}  // namespace int8cuda
