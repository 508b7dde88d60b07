// How one of the executor's commands calls a function that TVM 0.27 generated.
#pragma once
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <vector>

#include "../../runtime/executor/commands.cuh"

namespace int8cuda {

// A tensor, or a size.
struct PackedArgument {
  PackedArgument(int64_t size) : size(size) {}
  PackedArgument(void* data, DLDataType type, std::initializer_list<int64_t> shape)
      : tensor{data, {}, int(shape.size()), type, const_cast<int64_t*>(shape.begin())} {}

  int64_t size = 0;
  DLTensor tensor = {};
};

using PackedFunction = int32_t(void*, void*, int32_t, void*);

__attribute__((noinline)) inline Status call_tvm(PackedFunction* function, const Frame& frame,
                                                 std::initializer_list<PackedArgument> given) {
  std::vector<PackedArgument> arguments(given);
  std::vector<TVMFFIAny> values(arguments.size());
  for (size_t i = 0; i < values.size(); ++i) {
    DLTensor& tensor = arguments[i].tensor;
    tensor.device = {kDLCUDA, frame.device};
    values[i].type_index = tensor.dtype.bits ? kTVMFFIDLTensorPtr : kTVMFFIInt;
    values[i].v_int64 = tensor.dtype.bits ? reinterpret_cast<int64_t>(&tensor) : arguments[i].size;
  }
  TVMFFIAny result = {};
  TVMFFIStreamHandle before;
  TVMFFIEnvSetStream(kDLCUDA, frame.device, frame.stream, &before);
  const int failed = function(nullptr, values.data(), values.size(), &result);
  TVMFFIEnvSetStream(kDLCUDA, frame.device, before, nullptr);
  if (!failed) return nullptr;
  TVMFFIObjectHandle error;
  TVMFFIErrorMoveFromRaised(&error);
  const TVMFFIByteArray message = TVMFFIErrorGetCellPtr(error)->message;
  const Status status = composed({message.data, message.size});
  TVMFFIObjectDecRef(error);
  return status;
}

}  // namespace int8cuda
