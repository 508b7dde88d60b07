// How one of the executor's commands calls a function that TVM 0.19 generated.
// Not every build of that TVM ships its headers, so the little that is needed is declared here.
#pragma once
#include <utility>
#include <vector>

#include "../../../runtime/executor/commands.cuh"

extern "C" {
int TVMSetStream(int device_type, int device, void* stream);
int TVMFuncGetGlobal(const char* name, void** function);
int TVMFuncCall(void* function, void* values, int* codes, int count, void* result, int* code);
const char* TVMGetLastError();
void* TVMBackendAllocWorkspace(int device_type, int device, uint64_t bytes, int code, int bits);
int TVMBackendFreeWorkspace(int device_type, int device, void* memory);

// Generated functions get their scratch memory through these pointers.
__attribute__((
    weak, visibility("default"))) decltype(&TVMBackendAllocWorkspace) __TVMBackendAllocWorkspace;
__attribute__((weak,
               visibility("default"))) decltype(&TVMBackendFreeWorkspace) __TVMBackendFreeWorkspace;
}

namespace int8cuda {

constexpr int kDLCUDA = 2, kTVMDLTensorHandle = 7;

struct DLDataType {
  uint8_t code, bits;
  uint16_t lanes;
};

struct DLTensor {
  DLTensor(void* data, DLDataType type, std::initializer_list<int64_t> shape)
      : data(data), rank(shape.size()), type(type), shape(shape.begin()) {}

  void* data;
  int32_t device_type = kDLCUDA, device = 0, rank;
  DLDataType type;
  const int64_t *shape, *strides = nullptr;
  uint64_t byte_offset = 0;
};

// TVM's own scratch memory belongs to a thread, so it is safe neither in a CUDA graph nor on two
// streams. While a command runs, its scratch is this stack in the call's workspace.
struct Scratch {
  char *top, *end;
};
inline thread_local Scratch* scratch = nullptr;

inline void* take_scratch(int device_type, int device, uint64_t bytes, int code, int bits) {
  if (!scratch || device_type != kDLCUDA)
    return TVMBackendAllocWorkspace(device_type, device, bytes, code, bits);
  if (scratch->top + bytes > scratch->end) return nullptr;
  return std::exchange(scratch->top, scratch->top + ceil_div(bytes, kAlignment) * kAlignment);
}

inline int return_scratch(int device_type, int device, void* memory) {
  if (!scratch || device_type != kDLCUDA)
    return TVMBackendFreeWorkspace(device_type, device, memory);
  scratch->top = static_cast<char*>(memory);
  return 0;
}

inline void* tvm_stream() {
  static void* const getter = [] {
    void* found;
    return TVMFuncGetGlobal("runtime.get_cuda_stream", &found), found;
  }();
  void* stream = nullptr;
  int code;
  return TVMFuncCall(getter, nullptr, nullptr, 0, &stream, &code), stream;
}

using PackedFunction = int(void* values, int* codes, int count, void* result, int* code, void*);

__attribute__((noinline)) inline Status call_tvm(PackedFunction* function, const Frame& frame,
                                                 std::vector<DLTensor> tensors, char* memory,
                                                 size_t scratch_bytes) {
  std::vector<DLTensor*> values;
  for (DLTensor& tensor : tensors) tensor.device = frame.device, values.push_back(&tensor);
  std::vector<int> codes(values.size(), kTVMDLTensorHandle);
  // Each time, as TVM sets them back whenever it loads this file.
  __TVMBackendAllocWorkspace = take_scratch, __TVMBackendFreeWorkspace = return_scratch;
  Scratch stack = {memory, memory + scratch_bytes};
  void *before = tvm_stream(), *result;
  int code;
  scratch = &stack;
  TVMSetStream(kDLCUDA, frame.device, frame.stream);
  const int failed = function(values.data(), codes.data(), values.size(), &result, &code, nullptr);
  TVMSetStream(kDLCUDA, frame.device, before);
  scratch = nullptr;
  return failed ? composed(TVMGetLastError()) : nullptr;
}

}  // namespace int8cuda
