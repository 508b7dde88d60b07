// A model on one GPU: its weights, and the execution contexts that concurrent calls take.
#pragma once
#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "execution_context.cuh"
#include "interface.h"
#include "timing.cuh"

namespace int8cuda {

// Makes a GPU current, and allows calls that a capture under way would forbid. Undoes both.
class Scope {
 public:
  explicit Scope(CUcontext gpu) {
    INT8CUDA_CALL(driver(), cuCtxPushCurrent_v2)(gpu);
    relaxed_.emplace();
  }
  ~Scope() {
    fault_of_this_call = nullptr;
    relaxed_.reset();
    INT8CUDA_CALL(driver(), cuCtxPopCurrent_v2)(nullptr);
  }

 private:
  std::optional<RelaxedCapture> relaxed_;
};

// Turns what `work` throws into a status.
template <class Work>
Status attempt(Work&& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    return composed(error.what());
  }
}

class Executor {
 public:
  Executor(const Model& model, CUcontext gpu, int device, size_t most_contexts)
      : model(model), gpu(gpu), device_(device), most_contexts_(most_contexts) {}

  Status upload(const void* const* weights) {
    INT8CUDA_TRY(cudaMalloc(&weights_.value, model.weight_bytes));
    for (int i = 0; i < model.weights; ++i)
      INT8CUDA_TRY(cudaMemcpyAsync(weights_ + model.weight_offsets[i], weights[i],
                                   model.weight_sizes[i], cudaMemcpyHostToDevice,
                                   cudaStreamPerThread));
    return to_status(cudaStreamSynchronize(cudaStreamPerThread));
  }

  Status call(const Int8CudaRequest& request, Int8CudaOutcome* outcome, Fault* fault) {
    const Frame frame = frame_of(request);
    const int64_t* host_bytes = request.rest + model.symbols + model.tensors;
    const Tensors tensors = {frame.tensors,
                             request.flags & INT8CUDA_ANY_ON_HOST ? host_bytes : nullptr};
    unsigned long long id = ExecutionContext::kOwnStream;
    if (request.stream != INT8CUDA_NO_STREAM) {
      cudaStreamCaptureStatus capturing;
      INT8CUDA_TRY(cudaStreamIsCapturing(frame.stream, &capturing));
      if (capturing != cudaStreamCaptureStatusNone)
        return call_captured(frame, tensors, request.flags, outcome);
      INT8CUDA_TRY(cudaStreamGetId(frame.stream, &id));  // a handle may be reused, an id never
    }
    const bool waits = id == ExecutionContext::kOwnStream || request.flags & INT8CUDA_WAIT ||
                       model.must_wait || has_output_on_host(tensors);

    std::unique_lock lock(mutex_);
    ExecutionContext* context;
    bool busy;
    INT8CUDA_TRY(choose(lock, id, &context, &busy));
    collect_faults();
    const bool follows_unchecked = std::exchange(context->unchecked, !waits);
    context->held = true, context->stream_id = id, context->turn = ++turns_;
    lock.unlock();
    Fault earlier = {};
    const Status status = attempt([&]() -> Status {
      if (waits && follows_unchecked) {  // or that call's fault would be taken for this one's
        INT8CUDA_TRY(context->wait());
        context->faults.take(&earlier);
      }
      INT8CUDA_TRY(context->run(frame, tensors, id, busy));
      if (waits && id != ExecutionContext::kOwnStream) INT8CUDA_TRY(context->wait());
      if (waits && context->faults.take(fault)) *outcome = INT8CUDA_FAULT;
      return nullptr;
    });
    lock.lock();
    if (earlier.table_rows || earlier.overflow) note(earlier);
    if (*outcome == INT8CUDA_DONE && !unreported_.empty()) *outcome = INT8CUDA_DONE_AFTER_FAULT;
    context->held = false, context->unchecked |= bool(status);
    released_.notify_all();
    return status;
  }

  // That of a call which did not wait.
  bool take_fault(bool waits, Fault* found) {
    std::lock_guard lock(mutex_);
    for (ExecutionContext& context : contexts_)
      if (waits && !context.held) context.wait();
    collect_faults();
    if (unreported_.empty()) return false;
    *found = unreported_.front(), unreported_.pop_front();
    return true;
  }

  bool is_in_a_graph() const {
    std::lock_guard lock(mutex_);
    return std::any_of(captures_.begin(), captures_.end(),
                       [](const Capture& each) { return each.in_a_graph.load(); });
  }

  Status profile(const Int8CudaRequest& request, void (*report)(const char*, double)) {
    DeviceBytes workspace;
    INT8CUDA_TRY(cudaMalloc(&workspace.value, model.workspace_bytes));
    Frame frame = frame_of(request);
    FaultState faults;
    INT8CUDA_TRY(faults.create());
    frame.workspace = workspace, frame.faults = &faults, fault_of_this_call = faults.on_gpu;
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
    return to_status(cudaStreamSynchronize(nullptr));
  }

  const Model& model;
  const CUcontext gpu;

 private:
  static constexpr size_t kMostUnreported = 16;

  // A call in a caller's CUDA graph. CUDA clears the flag when the last copy of that graph is gone.
  struct Capture {
    FaultState faults;
    DeviceBytes workspace;  // if the caller gives none
    std::atomic<bool> in_a_graph = false;
  };

  bool has_output_on_host(Tensors tensors) const {
    const int64_t* bytes = tensors.host_bytes;
    return bytes &&
           std::any_of(bytes + model.inputs, bytes + model.tensors, [](auto n) { return n; });
  }

  Frame frame_of(const Int8CudaRequest& request) const {
    const auto* tensors = reinterpret_cast<char* const*>(request.rest + model.symbols);
    const auto stream = reinterpret_cast<cudaStream_t>(request.stream);
    return {request.rest, tensors, weights_, request.workspace, device_, stream};
  }

  // The caller may replay its graph at any time, so that graph needs a workspace of its own.
  Status call_captured(Frame frame, Tensors tensors, int64_t flags, Int8CudaOutcome* outcome) {
    if (tensors.host_bytes) return "a call that is captured needs all its inputs on the GPU";
    if (!frame.workspace && !(flags & INT8CUDA_OWN_WORKSPACE))
      return *outcome = INT8CUDA_NEEDS_WORKSPACE, nullptr;
    std::lock_guard lock(mutex_);
    collect_faults();
    auto capture = std::find_if(captures_.begin(), captures_.end(),
                                [](const Capture& each) { return !each.in_a_graph; });
    if (capture == captures_.end()) {
      std::list<Capture> made(1);
      INT8CUDA_TRY(made.front().faults.create());
      capture = made.begin(), captures_.splice(captures_.end(), made);
    }
    if (!frame.workspace && !capture->workspace)
      INT8CUDA_TRY(cudaMalloc(&capture->workspace.value, model.workspace_bytes));
    if (!frame.workspace) frame.workspace = capture->workspace;
    INT8CUDA_TRY(flag_while_graph_lives(frame.stream, &capture->in_a_graph));
    frame.faults = &capture->faults, fault_of_this_call = capture->faults.on_gpu;
    *outcome = INT8CUDA_CAPTURED;
    return model.launch(0, model.size(), frame);
  }

  static Status flag_while_graph_lives(cudaStream_t stream, std::atomic<bool>* flag) {
    cudaStreamCaptureStatus capturing;
    cudaGraph_t graph;
    cudaUserObject_t object;
    const auto clear = [](void* flag) { *static_cast<std::atomic<bool>*>(flag) = false; };
    INT8CUDA_TRY(cudaStreamGetCaptureInfo(stream, &capturing, nullptr, &graph));
    INT8CUDA_TRY(cudaUserObjectCreate(&object, flag, +clear, 1, cudaUserObjectNoDestructorSync));
    *flag = true;
    return to_status(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  }

  // In order of preference: the stream's last context, an idle one, a new one, and the one that has
  // been `busy` with another stream for longest.
  Status choose(std::unique_lock<std::mutex>& lock, unsigned long long id,
                ExecutionContext** context, bool* busy) {
    const auto find = [&](auto&& suits) {
      const auto found = std::find_if(contexts_.begin(), contexts_.end(), suits);
      return *context = found == contexts_.end() ? nullptr : &*found;
    };
    // With a timeout, as plain wait() would need the libstdc++ of GCC 12.
    for (*busy = false;; released_.wait_for(lock, std::chrono::hours(1))) {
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

  // A call that holds its context takes its own fault.
  void collect_faults() {
    Fault found;
    for (ExecutionContext& context : contexts_)
      if (!context.held && context.faults.take(&found)) note(found);
    for (Capture& capture : captures_)
      if (capture.faults.take(&found)) note(found);
  }

  void note(const Fault& fault) {
    if (unreported_.size() < kMostUnreported) unreported_.push_back(fault);
  }

  const int device_;
  size_t most_contexts_;
  DeviceBytes weights_;
  std::list<ExecutionContext> contexts_;
  std::list<Capture> captures_;
  std::deque<Fault> unreported_;
  uint64_t turns_ = 0;
  mutable std::mutex mutex_;
  std::condition_variable released_;
};

}  // namespace int8cuda
