// The functions of interface.h.
#pragma once
#include "executor.cuh"
#include "tensors.cuh"

namespace int8cuda {

inline thread_local Status last_error = "";

// Runs `work` on a GPU, and gives INT8CUDA_FAILED if it fails or throws.
template <class Work>
Int8CudaOutcome guarded(CUcontext gpu, Work&& work) {
  const Scope scope(gpu);
  Int8CudaOutcome outcome = INT8CUDA_DONE;
  const Status status = attempt([&] { return work(&outcome); });
  return status ? (last_error = status, INT8CUDA_FAILED) : outcome;
}

template <class Check>
Int8CudaStatus checked(Check&& check) {
  const Status status = attempt(check);
  return status ? (last_error = status, INT8CUDA_BAD_ARGUMENT) : INT8CUDA_OK;
}

inline void report(const Fault& fault, Int8CudaRequest* request) {
  last_error = composed(describe(fault));
  request->fault_table_rows = fault.table_rows ? fault.table_rows : -1;
  request->fault_index = fault.index;
}

}  // namespace int8cuda

struct Int8CudaExecutor : int8cuda::Executor {
  using Executor::Executor;
};

Int8CudaOutcome int8cuda_executor_open(void* context, int device, int workspaces,
                                       const void* const* weights, Int8CudaExecutor** opened) {
  const auto gpu = static_cast<CUcontext>(context);
  return int8cuda::guarded(gpu, [&](Int8CudaOutcome*) -> Status {
    auto executor = std::make_unique<Int8CudaExecutor>(int8cuda::kModel, gpu, device, workspaces);
    INT8CUDA_TRY(executor->upload(weights));
    *opened = executor.release();
    return nullptr;
  });
}

void int8cuda_executor_close(Int8CudaExecutor* executor) {
  const int8cuda::Scope scope(executor->gpu);
  delete executor;  // cudaFree waits for the kernels that are under way
}

Int8CudaOutcome int8cuda_executor_run(Int8CudaRequest* request) {
  return int8cuda::guarded(request->executor->gpu, [&](Int8CudaOutcome* outcome) {
    int8cuda::Fault fault = {};
    const Status status = request->executor->call(*request, outcome, &fault);
    if (*outcome == INT8CUDA_FAULT) report(fault, request);
    return status;
  });
}

Int8CudaOutcome int8cuda_executor_take_fault(Int8CudaRequest* request) {
  int8cuda::Fault fault;
  std::optional<int8cuda::Scope> scope;
  if (request->flags & INT8CUDA_WAIT) scope.emplace(request->executor->gpu);
  if (!request->executor->take_fault(scope.has_value(), &fault)) return INT8CUDA_DONE;
  return report(fault, request), INT8CUDA_FAULT;
}

int int8cuda_executor_is_in_a_graph(const Int8CudaExecutor* executor) {
  return executor->is_in_a_graph();
}

Int8CudaOutcome int8cuda_executor_profile(Int8CudaRequest* request,
                                          void (*report)(const char*, double)) {
  return int8cuda::guarded(request->executor->gpu, [&](Int8CudaOutcome*) {
    return request->executor->profile(*request, report);
  });
}

int64_t int8cuda_executor_workspace_bytes(const Int8CudaExecutor* executor) {
  return executor->model.workspace_bytes;
}

Int8CudaStatus int8cuda_executor_sizes(const Int8CudaExecutor* executor, const int64_t* shapes,
                                       int64_t* sizes) {
  return int8cuda::checked([&] { return find_sizes(executor->model, shapes, sizes); });
}

const Int8CudaInfo* int8cuda_executor_tensors(const Int8CudaExecutor* executor, int* inputs,
                                              int* outputs) {
  *inputs = executor->model.inputs, *outputs = executor->model.tensors - *inputs;
  return executor->model.infos;
}

Int8CudaStatus int8cuda_executor_output_shapes(const Int8CudaExecutor* executor,
                                               const Int8CudaTensor* inputs,
                                               Int8CudaTensor* outputs) {
  return int8cuda::checked([&] { return set_output_shapes(executor->model, inputs, outputs); });
}

Int8CudaStatus int8cuda_executor_call(Int8CudaExecutor* executor, const Int8CudaTensor* inputs,
                                      const Int8CudaTensor* outputs, void* stream, int wait) {
  const int64_t tensors = executor->model.tensors;
  std::vector<int64_t> words;
  const Int8CudaStatus refused = int8cuda::checked([&] {
    words.resize(sizeof(Int8CudaRequest) / sizeof(int64_t));
    return describe_call(executor->model, inputs, outputs, &words);
  });
  if (refused) return refused;
  const bool any_on_host =
      std::any_of(words.end() - tensors, words.end(), [](auto n) { return n; });
  const Int8CudaRequest head = {0,
                                0,
                                executor,
                                reinterpret_cast<int64_t>(stream),
                                nullptr,
                                INT8CUDA_OWN_WORKSPACE | (any_on_host ? INT8CUDA_ANY_ON_HOST : 0) |
                                    (wait ? INT8CUDA_WAIT : 0)};
  memcpy(words.data(), &head, sizeof head);
  const Int8CudaOutcome outcome =
      int8cuda_executor_run(reinterpret_cast<Int8CudaRequest*>(words.data()));
  if (outcome == INT8CUDA_FAILED) return INT8CUDA_CUDA_ERROR;
  return outcome == INT8CUDA_FAULT ? INT8CUDA_BAD_VALUE : INT8CUDA_OK;
}

const char* int8cuda_executor_error() { return int8cuda::last_error; }
