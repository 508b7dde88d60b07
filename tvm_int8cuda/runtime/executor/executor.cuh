// A model on one GPU: its weights, and the execution contexts that concurrent calls take.
#pragma once
#include <cuda.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>

#include "../../toolchain/cuda/overflow_watch.cuh"
#include "execution_context.cuh"
#include "interface.h"
#include "timing.cuh"

namespace int8cuda {

// Makes a GPU current, and allows calls that a capture under way would forbid. Undoes both.
class Scope {
 public:
  explicit Scope(CUcontext gpu) {
    INT8CUDA_CALL(driver(), cuCtxPushCurrent_v2)(gpu);
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  ~Scope() {
    fault_of_this_call = nullptr;
    cudaThreadExchangeStreamCaptureMode(&mode_);
    INT8CUDA_CALL(driver(), cuCtxPopCurrent_v2)(nullptr);
  }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// How often an overflow has been seen. All calls share the library's flag for it, so a call is
// under suspicion if this count grows while it runs.
inline uint64_t overflows() {
  static std::mutex mutex;
  static uint64_t count = 0;
  static IndexFault* const flag = index_fault();
  std::lock_guard lock(mutex);
  return count += flag && __atomic_exchange_n(&flag->table_rows, 0, __ATOMIC_SEQ_CST) == kOverflow;
}

class Executor {
 public:
  Executor(const Model& model, CUcontext gpu, int device, size_t most_contexts)
      : model(model), gpu(gpu), device_(device), most_contexts_(most_contexts) {}

  Status upload(const void* const* weights, bool narrows) {
    overflows();  // finds the library's flag, which a call's own would later hide
    if (narrows) INT8CUDA_TRY(watch_for_overflow());
    INT8CUDA_TRY(cudaMalloc(&weights_.value, model.weight_bytes));
    for (int i = 0; i < model.weights; ++i)
      INT8CUDA_TRY(cudaMemcpyAsync(weights_ + model.weight_offsets[i], weights[i],
                                   model.weight_sizes[i], cudaMemcpyHostToDevice,
                                   cudaStreamPerThread));
    INT8CUDA_TRY(cudaStreamSynchronize(cudaStreamPerThread));
    return captured_fault_.create();
  }

  Status call(const Int8CudaRequest& request, Int8CudaOutcome* outcome, IndexFault* fault) {
    const Frame frame = frame_of(request);
    const int64_t* host_bytes = request.rest + model.symbols + model.tensors;
    const Tensors tensors = {frame.tensors, request.any_on_host ? host_bytes : nullptr};
    unsigned long long id = ExecutionContext::kOwnStream;
    if (request.stream != INT8CUDA_NO_STREAM) {
      cudaStreamCaptureStatus capturing;
      INT8CUDA_TRY(cudaStreamIsCapturing(frame.stream, &capturing));
      if (capturing != cudaStreamCaptureStatusNone) return call_captured(frame, tensors, outcome);
      INT8CUDA_TRY(cudaStreamGetId(frame.stream, &id));  // a handle may be reused, an id never
    }

    std::unique_lock lock(mutex_);
    ExecutionContext* context;
    bool busy;
    INT8CUDA_TRY(choose(lock, id, &context, &busy));
    if (id == ExecutionContext::kOwnStream) clear_idle_contexts();
    const uint64_t seen = overflows();
    if (take_earlier_fault(context, seen, fault))
      return *outcome = INT8CUDA_FAULT_IN_EARLIER_CALL, nullptr;
    context->unchecked = id != ExecutionContext::kOwnStream, context->overflows = seen;
    context->held = true, context->stream_id = id, context->turn = ++turns_;
    context->thread = std::this_thread::get_id();
    lock.unlock();
    fault_of_this_call = context->fault;
    Status status = context->run(frame, tensors, id, busy);
    if (id == ExecutionContext::kOwnStream && !status && overflows() != seen)
      status = find_whose_overflow(context, frame, tensors);
    if (id == ExecutionContext::kOwnStream && context->fault.take(fault))
      *outcome = INT8CUDA_FAULT_IN_THIS_CALL;
    lock.lock();
    if (fault->table_rows == kOverflow) overflows_when_captured_ = overflows();
    context->held = false;
    released_.notify_all();
    return status;
  }

  // For a caller that has waited for its stream.
  bool take_fault(IndexFault* found) {
    std::lock_guard lock(mutex_);
    return take_earlier_fault(nullptr, overflows(), found);
  }

  Status profile(const Int8CudaRequest& request, void (*report)(const char*, double)) {
    DeviceBytes workspace;
    INT8CUDA_TRY(cudaMalloc(&workspace.value, model.workspace_bytes));
    Frame frame = frame_of(request);
    frame.workspace = workspace;
    std::map<std::string, double> seconds;
    for (int command = 0; command < model.size(); ++command) {
      const auto launch = [&](cudaStream_t stream) {
        frame.stream = stream;
        return model.run(model, command, frame);
      };
      INT8CUDA_TRY(launch(nullptr));  // this sets the kernel up, which a capture would not allow
      const auto [entry, is_new] = seconds.try_emplace(model.names[command]);
      if (is_new) INT8CUDA_TRY(time_launches(launch, &entry->second));
      report(model.names[command], entry->second);
    }
    INT8CUDA_TRY(cudaStreamSynchronize(nullptr));
    // Repeating a kernel that adds in place may overflow, and no call is to blame for that.
    if (IndexFault* flag = index_fault()) *flag = {};
    return nullptr;
  }

  const Model& model;
  const CUcontext gpu;

 private:
  Frame frame_of(const Int8CudaRequest& request) const {
    const auto* tensors = reinterpret_cast<char* const*>(request.rest + model.symbols);
    const auto stream = reinterpret_cast<cudaStream_t>(request.stream);
    return {request.rest, tensors, weights_, request.workspace, device_, stream};
  }

  // The caller may replay its graph at any time, so that graph needs a workspace of its own.
  Status call_captured(const Frame& frame, Tensors tensors, Int8CudaOutcome* outcome) {
    if (tensors.host_bytes) return "a call that is captured needs all its inputs on the GPU";
    if (!frame.workspace) return *outcome = INT8CUDA_NEEDS_WORKSPACE, nullptr;
    if (std::lock_guard lock(mutex_); !std::exchange(captured_, true))
      overflows_when_captured_ = overflows();
    fault_of_this_call = captured_fault_;
    return model.launch(0, model.size(), frame);
  }

  // In order of preference: the stream's last context, an idle one, a new one, and the one that has
  // been `busy` with another stream for longest.
  Status choose(std::unique_lock<std::mutex>& lock, unsigned long long id,
                ExecutionContext** context, bool* busy) {
    const auto find = [&](auto&& suits) {
      const auto found = std::find_if(contexts_.begin(), contexts_.end(), suits);
      return *context = found == contexts_.end() ? nullptr : &*found;
    };
    for (*busy = false;; released_.wait(lock)) {
      if (id != ExecutionContext::kOwnStream &&
          find([&](ExecutionContext& each) { return each.stream_id == id; })) {
        if ((*context)->held) continue;
        return nullptr;
      }
      if (find([](ExecutionContext& each) { return !each.held && each.is_idle(); })) return nullptr;
      if (contexts_.size() < most_contexts_) {
        const Status failed = (*context = &contexts_.emplace_back(model))->create();
        if (!failed) return nullptr;
        contexts_.pop_back(), cudaGetLastError(), *context = nullptr;
        if (contexts_.empty()) return failed;
        most_contexts_ = contexts_.size();  // the GPU has no room for more
      }
      for (ExecutionContext& each : contexts_)
        if (!each.held && (!*context || each.turn < (*context)->turn)) *context = &each;
      if (*context) return *busy = true, nullptr;
    }
  }

  // Calls that ran during an overflow run again, one at a time. One that overflows each time is at
  // fault.
  static Status find_whose_overflow(ExecutionContext* context, const Frame& frame,
                                    Tensors tensors) {
    static std::mutex one_at_a_time;
    std::lock_guard lock(one_at_a_time);
    for (int attempt = 0; attempt < 4; ++attempt) {
      const uint64_t seen = overflows();
      INT8CUDA_TRY(context->run(frame, tensors, ExecutionContext::kOwnStream, false));
      if (overflows() == seen) return nullptr;
    }
    context->fault.value->table_rows = kOverflow;
    return nullptr;
  }

  // A call that has ended with no overflow seen is not to blame for a later one.
  void clear_idle_contexts() {
    for (ExecutionContext& context : contexts_)
      if (context.unchecked && !context.held && context.is_idle() &&
          context.overflows == overflows())
        context.unchecked = false;
  }

  // Another thread's fault is left to that thread, unless it is in the context that this call
  // needs.
  bool take_earlier_fault(const ExecutionContext* needed, uint64_t seen, IndexFault* found) {
    for (ExecutionContext& context : contexts_) {
      const bool ours = &context == needed || context.thread == std::this_thread::get_id();
      if (!ours || context.held) continue;
      if (context.fault.take(found)) return true;
      if (context.unchecked && std::exchange(context.overflows, seen) != seen)
        return *found = {kOverflow}, true;
    }
    if (captured_ && std::exchange(overflows_when_captured_, seen) != seen)
      return *found = {kOverflow}, true;
    return captured_fault_.take(found);
  }

  const int device_;
  size_t most_contexts_;
  DeviceBytes weights_;
  FaultFlag captured_fault_;
  std::list<ExecutionContext> contexts_;
  uint64_t turns_ = 0, overflows_when_captured_ = 0;
  bool captured_ = false;
  std::mutex mutex_;
  std::condition_variable released_;
};

inline thread_local Status last_error = "";

// Runs `work` on a GPU, and gives INT8CUDA_FAILED if it fails or throws.
template <class Work>
Int8CudaOutcome guarded(CUcontext gpu, Work&& work) {
  const Scope scope(gpu);
  Int8CudaOutcome outcome = INT8CUDA_DONE;
  try {
    if (const Status status = work(&outcome)) last_error = status, outcome = INT8CUDA_FAILED;
  } catch (const std::exception& error) {
    last_error = composed(error.what()), outcome = INT8CUDA_FAILED;
  }
  return outcome;
}

}  // namespace int8cuda

struct Int8CudaExecutor : int8cuda::Executor {
  using Executor::Executor;
};

Int8CudaOutcome int8cuda_executor_open(void* context, int device, int workspaces, int narrows,
                                       const void* const* weights, Int8CudaExecutor** opened) {
  const auto gpu = static_cast<CUcontext>(context);
  return int8cuda::guarded(gpu, [&](Int8CudaOutcome*) -> Status {
    auto executor = std::make_unique<Int8CudaExecutor>(int8cuda::kModel, gpu, device, workspaces);
    INT8CUDA_TRY(executor->upload(weights, narrows));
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
    int8cuda::IndexFault fault = {};
    const Status status = request->executor->call(*request, outcome, &fault);
    request->fault_table_rows = fault.table_rows, request->fault_index = fault.index;
    return status;
  });
}

Int8CudaOutcome int8cuda_executor_take_fault(Int8CudaRequest* request) {
  int8cuda::IndexFault fault;
  if (!request->executor->take_fault(&fault)) return INT8CUDA_DONE;
  request->fault_table_rows = fault.table_rows, request->fault_index = fault.index;
  return INT8CUDA_FAULT_IN_THIS_CALL;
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

const char* int8cuda_executor_error() { return int8cuda::last_error; }
