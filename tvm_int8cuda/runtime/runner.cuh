// A model on one GPU: its weights, and the lanes that concurrent calls take.
// runtime/program_session.py is the other side of this interface.
#pragma once
#include <cuda.h>

#include <condition_variable>
#include <mutex>

#include "../toolchain/cuda/overflow_watch.cuh"
#include "lane.cuh"

namespace int8cuda {

// Compiled files hold this layout, so it must never change.
struct Request {
  IndexFault fault;  // an answer
  class Runner* runner;
  int64_t stream;   // kNoStream to run on the lane's own, and wait
  char* workspace;  // given only for a call that its caller captures
  int64_t any_on_host;
  int64_t rest[];  // the symbols; the tensors' addresses; and Tensors::host_bytes if any_on_host
};

constexpr int64_t kNoStream = -1;

enum Outcome { kDone, kFaultInEarlierCall, kFaultInThisCall, kNeedsWorkspace };

// Works on a GPU, whatever the thread had chosen or others are capturing, and leaves no trace.
class Scope {
 public:
  explicit Scope(CUcontext context) {
    INT8CUDA_CALL(driver(), cuCtxPushCurrent_v2)(context);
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

class Runner {
 public:
  Runner(CUcontext context, int device, size_t most_lanes)
      : context(context), device_(device), most_lanes_(most_lanes) {}

  Status upload(const TVMFFIAny* weights, int count, bool narrows) {
    overflows();  // before any call's own flag can stand in for the library's
    if (narrows) INT8CUDA_TRY(watch_for_overflow());
    INT8CUDA_TRY(cudaMalloc(&weights_.value, kProgram.weight_bytes));
    for (int i = 0; i < count; ++i) {
      const DLTensor* tensor = TVMFFITensorGetDLTensorPtr(weights[i].v_obj);
      size_t bytes = ceil_div<int>(tensor->dtype.bits, 8);
      for (int axis = 0; axis < tensor->ndim; ++axis) bytes *= tensor->shape[axis];
      INT8CUDA_TRY(cudaMemcpyAsync(weights_ + kProgram.weight_offsets[i], tensor->data, bytes,
                                   cudaMemcpyHostToDevice, cudaStreamPerThread));
    }
    INT8CUDA_TRY(cudaStreamSynchronize(cudaStreamPerThread));
    return captured_fault_.create();
  }

  Status call(Request& request, Outcome* outcome) {
    const int64_t* addresses = request.rest + kProgram.symbols;
    const Tensors tensors = {
        reinterpret_cast<char* const*>(addresses),
        request.any_on_host ? addresses + kProgram.inputs + kProgram.outputs : nullptr};
    const Frame frame = {request.rest, tensors.addresses,
                         weights_,     request.workspace,
                         device_,      reinterpret_cast<cudaStream_t>(request.stream)};
    unsigned long long id = Lane::kOwnStream;
    if (request.stream != kNoStream) {
      cudaStreamCaptureStatus capturing;
      INT8CUDA_TRY(cudaStreamIsCapturing(frame.stream, &capturing));
      if (capturing != cudaStreamCaptureStatusNone) return call_captured(frame, tensors, outcome);
      INT8CUDA_TRY(cudaStreamGetId(frame.stream, &id));  // a handle may be reused, an id never
    }

    std::unique_lock lock(mutex_);
    Lane* lane;
    bool busy;
    INT8CUDA_TRY(choose(lock, id, &lane, &busy));
    if (id == Lane::kOwnStream) clear_idle_lanes();
    const uint64_t seen = overflows();
    if (take_earlier_fault(lane, seen, &request.fault))
      return *outcome = kFaultInEarlierCall, nullptr;
    lane->unchecked = id != Lane::kOwnStream, lane->overflows = seen;
    lane->held = true, lane->stream_id = id, lane->turn = ++turns_;
    lane->thread = std::this_thread::get_id();
    lock.unlock();
    fault_of_this_call = lane->fault;
    Status status = lane->run(frame, tensors, id, busy);
    if (id == Lane::kOwnStream && !status && overflows() != seen)
      status = find_whose_overflow(lane, frame, tensors);
    if (id == Lane::kOwnStream && lane->fault.take(&request.fault)) *outcome = kFaultInThisCall;
    lock.lock();
    if (request.fault.table_rows == kOverflow) overflows_when_captured_ = overflows();
    lane->held = false;
    released_.notify_all();
    return status;
  }

  // For a caller that has waited for its stream.
  bool take_fault(IndexFault* found) {
    std::lock_guard lock(mutex_);
    return take_earlier_fault(nullptr, overflows(), found);
  }

  const CUcontext context;

 private:
  // The caller may replay its graph at any time, so that graph can share no lane.
  Status call_captured(const Frame& frame, Tensors tensors, Outcome* outcome) {
    if (tensors.host_bytes) return "a call that is captured needs all its inputs on the GPU";
    if (!frame.workspace) return *outcome = kNeedsWorkspace, nullptr;
    if (std::lock_guard lock(mutex_); !std::exchange(captured_, true))
      overflows_when_captured_ = overflows();
    fault_of_this_call = captured_fault_;
    return run_steps(0, strlen(kProgram.kinds), frame);
  }

  // In order of preference: the stream's last lane, an idle one, a new one, and the one that has
  // been `busy` with another stream for longest.
  Status choose(std::unique_lock<std::mutex>& lock, unsigned long long id, Lane** lane,
                bool* busy) {
    const auto find = [&](auto&& suits) {
      const auto found = std::find_if(lanes_.begin(), lanes_.end(), suits);
      return *lane = found == lanes_.end() ? nullptr : &*found;
    };
    for (*busy = false;; released_.wait(lock)) {
      if (id != Lane::kOwnStream && find([&](Lane& each) { return each.stream_id == id; })) {
        if ((*lane)->held) continue;
        return nullptr;
      }
      if (find([](Lane& each) { return !each.held && each.is_idle(); })) return nullptr;
      if (lanes_.size() < most_lanes_) {
        const Status failed = (*lane = &lanes_.emplace_back())->create();
        if (!failed) return nullptr;
        lanes_.pop_back(), cudaGetLastError(), *lane = nullptr;
        if (lanes_.empty()) return failed;
        most_lanes_ = lanes_.size();  // the GPU has no room for more
      }
      for (Lane& each : lanes_)
        if (!each.held && (!*lane || each.turn < (*lane)->turn)) *lane = &each;
      if (*lane) return *busy = true, nullptr;
    }
  }

  // Suspects run again, one at a time. One that never runs clean is at fault.
  static Status find_whose_overflow(Lane* lane, const Frame& frame, Tensors tensors) {
    static std::mutex one_at_a_time;
    std::lock_guard lock(one_at_a_time);
    for (int attempt = 0; attempt < 4; ++attempt) {
      const uint64_t seen = overflows();
      INT8CUDA_TRY(lane->run(frame, tensors, Lane::kOwnStream, false));
      if (overflows() == seen) return nullptr;
    }
    lane->fault.value->table_rows = kOverflow;
    return nullptr;
  }

  // A call that has ended with no overflow seen is not to blame for a later one.
  void clear_idle_lanes() {
    for (Lane& lane : lanes_)
      if (lane.unchecked && !lane.held && lane.is_idle() && lane.overflows == overflows())
        lane.unchecked = false;
  }

  // Another thread's fault is left to that thread, unless it lies in the lane that is needed.
  bool take_earlier_fault(const Lane* needed, uint64_t seen, IndexFault* found) {
    for (Lane& lane : lanes_) {
      const bool ours = &lane == needed || lane.thread == std::this_thread::get_id();
      if (!ours || lane.held) continue;
      if (lane.fault.take(found)) return true;
      if (lane.unchecked && std::exchange(lane.overflows, seen) != seen)
        return *found = {kOverflow}, true;
    }
    if (captured_ && std::exchange(overflows_when_captured_, seen) != seen)
      return *found = {kOverflow}, true;
    return captured_fault_.take(found);
  }

  const int device_;
  size_t most_lanes_;
  DeviceBytes weights_;
  FaultFlag captured_fault_;
  std::list<Lane> lanes_;
  uint64_t turns_ = 0, overflows_when_captured_ = 0;
  bool captured_ = false;
  std::mutex mutex_;
  std::condition_variable released_;
};

// No object that this library makes reaches Python, so it can be unloaded.
inline int answer(Status status, int64_t value, TVMFFIAny* result) {
  if (status) return TVMFFIErrorSetRaisedFromCStr("RuntimeError", status), -1;
  result->type_index = kTVMFFIInt, result->v_int64 = value;
  return 0;
}

}  // namespace int8cuda

#define INT8CUDA_PACKED(name)                                                                 \
  INT8CUDA_EXPORT int __tvm_ffi_int8cuda_##name(void*, const TVMFFIAny* arguments, int count, \
                                                TVMFFIAny* result)

namespace int8cuda {

// (context, device, the most lanes, whether fp16 can overflow, weights on the host...) gives a
// runner.
INT8CUDA_PACKED(open) {
  const auto context = static_cast<CUcontext>(arguments[0].v_ptr);
  const Scope scope(context);
  auto runner = std::make_unique<Runner>(context, arguments[1].v_int64, arguments[2].v_int64);
  const Status status = runner->upload(arguments + 4, count - 4, arguments[3].v_int64);
  return answer(status, status ? 0 : reinterpret_cast<int64_t>(runner.release()), result);
}

// (runner)
INT8CUDA_PACKED(close) {
  const auto* runner = static_cast<Runner*>(arguments[0].v_ptr);
  const Scope scope(runner->context);
  delete runner;  // cudaFree waits for the kernels that are under way
  return 0;
}

// (request) gives an Outcome.
INT8CUDA_PACKED(call) {
  auto& request = *static_cast<Request*>(arguments[0].v_ptr);
  const Scope scope(request.runner->context);
  Outcome outcome = kDone;
  const Status status = request.runner->call(request, &outcome);
  return answer(status, outcome, result);
}

// (request) gives whether there was one.
INT8CUDA_PACKED(take_fault) {
  auto& request = *static_cast<Request*>(arguments[0].v_ptr);
  return answer(nullptr, request.runner->take_fault(&request.fault), result);
}

INT8CUDA_PACKED(workspace_bytes) { return answer(nullptr, kProgram.workspace_bytes, result); }

}  // namespace int8cuda
