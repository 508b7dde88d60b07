// A model as a list of steps over planned memory. codegen/relax/program.py writes one.
#pragma once
#include <tvm/ffi/c_api.h>

#include <initializer_list>
#include <vector>

#include "../toolchain/cuda/library.cuh"

namespace int8cuda {

// All that one call's steps depend on.
struct Frame {
  const int64_t* symbols;
  char* const* tensors;  // the inputs, then the outputs
  char *weights, *workspace;
  int device;
  cudaStream_t stream;
};

enum StepKind : char {
  kOuter = 'o',     // it touches an input or an output, whose address changes from call to call
  kRecorded = 'r',  // all its launches go through `enqueue`
  kOpaque = 'c',    // a library launches it, which only a stream capture can see
  kOpaqueOuter = 'x',
};

struct Program {
  int symbols, inputs, outputs;
  size_t weight_bytes, workspace_bytes;
  const size_t* weight_offsets;
  const size_t* largest_bytes;  // of each input and output
  const char* kinds;            // a StepKind for each step
  Status (*run_step)(int step, const Frame&);
};

extern const Program kProgram;

constexpr size_t kAlignment = 512;  // ALIGNMENT in codegen/relax/program.py

constexpr int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b && a < 0 != b < 0); }
constexpr int64_t floor_modulo(int64_t a, int64_t b) { return a - floor_divide(a, b) * b; }

// Calls a dispatcher: see codegen/dispatch.py.
template <class Dispatcher>
__attribute__((noinline)) Status call_ours(Dispatcher* dispatcher, const Frame& frame,
                                           std::initializer_list<int64_t> symbols,
                                           std::initializer_list<void*> tensors) {
  return dispatcher(tensors.begin(), symbols.begin(), frame.stream);
}

// A tensor, or a size.
struct PackedArgument {
  PackedArgument(int64_t size) : size(size) {}
  PackedArgument(void* data, DLDataType type, std::initializer_list<int64_t> shape)
      : tensor{data, {}, int(shape.size()), type, const_cast<int64_t*>(shape.begin())} {}

  int64_t size = 0;
  DLTensor tensor = {};
};

using PackedFunction = int32_t(void*, void*, int32_t, void*);

// Calls a function that TVM generated. It launches on TVM's stream.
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
  if (!function(nullptr, values.data(), values.size(), &result)) return nullptr;
  TVMFFIObjectHandle error;
  TVMFFIErrorMoveFromRaised(&error);
  const TVMFFIByteArray message = TVMFFIErrorGetCellPtr(error)->message;
  const Status status = composed({message.data, message.size});
  TVMFFIObjectDecRef(error);
  return status;
}

}  // namespace int8cuda
