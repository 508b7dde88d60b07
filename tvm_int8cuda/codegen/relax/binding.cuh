// Makes a packed function of a dispatcher: see codegen/dispatch.py.
#pragma once
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

using Dispatcher = Status(void* const* arguments, const int64_t* symbols, void* stream);

inline Status dispatch(Dispatcher* dispatcher, const TVMFFIAny* values, int count) {
  constexpr int kMostArguments = 24;
  void* arguments[kMostArguments];
  const int64_t* symbols = nullptr;
  int tensors = 0, device = 0, current;
  for (const TVMFFIAny* value = values; value < values + count; ++value) {
    if (value->type_index == kTVMFFIShape) {
      symbols = TVMFFIShapeGetCellPtr(value->v_obj)->data;
      continue;
    }
    if (value->type_index != kTVMFFITensor || tensors == kMostArguments) return "expected tensors";
    const DLTensor* tensor = TVMFFITensorGetDLTensorPtr(value->v_obj);
    if (tensor->device.device_type != kDLCUDA) return "a tensor is not on a CUDA device";
    char* data = static_cast<char*>(tensor->data) + tensor->byte_offset;
    if (reinterpret_cast<uintptr_t>(data) % 16) return "a tensor is not aligned to 16 bytes";
    for (int64_t axis = tensor->ndim - 1, stride = 1; tensor->strides && axis >= 0; --axis) {
      if (tensor->shape[axis] > 1 && tensor->strides[axis] != stride)
        return "a tensor is not contiguous";
      stride *= tensor->shape[axis];
    }
    arguments[tensors++] = data, device = tensor->device.device_id;
  }
  INT8CUDA_TRY(cudaGetDevice(&current));
  INT8CUDA_TRY(cudaSetDevice(device));  // this also gives a new thread its context
  const Status status = dispatcher(arguments, symbols, TVMFFIEnvGetStream(kDLCUDA, device));
  if (current != device) cudaSetDevice(current);
  return status;
}

}  // namespace int8cuda

#define INT8CUDA_BIND(name)                                                                     \
  INT8CUDA_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, int count, TVMFFIAny*) { \
    const Status status = int8cuda::dispatch(name, values, count);                              \
    if (status) TVMFFIErrorSetRaisedFromCStr("RuntimeError", status);                           \
    return status ? -1 : 0;                                                                     \
  }
