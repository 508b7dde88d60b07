// What the executor runs: a list of commands, each of which launches one or a few kernels.
#pragma once
#include <algorithm>
#include <cstring>
#include <initializer_list>

#include "../../toolchain/cuda/library.cuh"
#include "../c/int8cuda.h"
#include "fault_check.cuh"

namespace int8cuda {

// All that one call's commands depend on.
struct Frame {
  const int64_t* symbols;
  char* const* tensors;  // the inputs, then the outputs
  char *weights, *workspace;
  int device;
  cudaStream_t stream;
  const FaultState* faults;
};

// A command is recordable if all its launches go through `enqueue`, and else only a stream capture
// can see them. It is outer if it touches Frame::tensors, which change from call to call.
enum CommandKind : char {
  kRecordable = 'r',
  kRecordableOuter = 'o',
  kOpaque = 'c',
  kOpaqueOuter = 'x',
};

struct CommandList {
  int symbols, tensors;
  const char* kinds;  // a CommandKind for each command, and then a zero
  Status (*run)(const CommandList&, int command, const Frame&);

  int size() const { return strlen(kinds); }

  Status launch(int begin, int end, const Frame& frame) const {
    for (int command = begin; command < end; ++command) INT8CUDA_TRY(run(*this, command, frame));
    return nullptr;
  }
};

struct SymbolRule {
  int64_t least, multiple;
};

// A whole model over planned memory. codegen/model_source.py writes one into each compiled file.
struct Model : CommandList {
  int inputs, weights;
  bool must_wait;  // it can fault, and an output has no NaN to show that
  size_t weight_bytes, workspace_bytes;
  const size_t *weight_offsets, *weight_sizes;
  const size_t* largest_bytes;  // of each input and output
  const char* const* names;     // of each command
  const Int8CudaInfo* infos;    // of each input and output
  const int* input_symbols;     // for each axis of each input; -1 if it is fixed
  const SymbolRule* symbol_rules;
  void (*output_sizes)(const Frame&, int64_t* sizes);
};

extern const Model kModel;

constexpr size_t kAlignment = 512;  // ALIGNMENT in codegen/model_source.py

// The rest is for the generated commands.

constexpr int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b && a < 0 != b < 0); }
constexpr int64_t floor_modulo(int64_t a, int64_t b) { return a - floor_divide(a, b) * b; }

inline Status check_faults(const Frame& frame, bool narrows,
                           std::initializer_list<Spoiled> outputs) {
  return enqueue_fault_check(*frame.faults, narrows, outputs.begin(), outputs.size(), frame.stream);
}

template <class Function, class... Rest>
__attribute__((noinline)) Status call_ours(Function* function, std::initializer_list<void*> tensors,
                                           std::initializer_list<int64_t> sizes, Rest... rest) {
  return function(tensors.begin(), sizes.begin(), rest...);
}

}  // namespace int8cuda
