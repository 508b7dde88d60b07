// The harness as a packed function, for TVM's RPC server to call.
#pragma once
#include <tvm/ffi/c_api.h>

#include <vector>

#include "../toolchain/cuda/launch.cuh"

extern "C" Status int8cuda_measure(Launcher* launcher, int64_t count, void* const* host,
                                   const int64_t* bytes, const int64_t* sizes,
                                   int64_t workspace_bytes, double* seconds);

// Takes the workspace's size, then host tensors: byte counts, sizes, and one for each slot.
inline int measure_packed(Launcher* launcher, const TVMFFIAny* values, int count,
                          TVMFFIAny* result) {
  std::vector<void*> data;
  for (const TVMFFIAny* value = values + 1; value < values + count; ++value) {
    data.push_back((value->type_index == kTVMFFITensor ? TVMFFITensorGetDLTensorPtr(value->v_obj)
                                                       : static_cast<DLTensor*>(value->v_ptr))
                       ->data);
  }
  const Status status = int8cuda_measure(launcher, count - 3, &data[2], (int64_t*)data[0],
                                         (int64_t*)data[1], values[0].v_int64, &result->v_float64);
  if (status) return TVMFFIErrorSetRaisedFromCStr("RuntimeError", status), -1;
  result->type_index = kTVMFFIFloat;
  return 0;
}

#define INT8CUDA_REMOTE(launcher)                                                  \
  extern "C" Launcher launcher;                                                    \
  INT8CUDA_EXPORT int __tvm_ffi_measure(void*, const TVMFFIAny* values, int count, \
                                        TVMFFIAny* result) {                       \
    return measure_packed(launcher, values, count, result);                        \
  }
