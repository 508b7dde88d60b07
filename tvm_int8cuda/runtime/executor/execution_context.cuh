// What a call needs besides the weights: a workspace, its graphs, and room for copies.
// One call uses it at a time.
#pragma once
#include <utility>

#include "replay.cuh"

namespace int8cuda {

using DeviceBytes = Owned<char*, cudaFree>;

// Where the caller's inputs and outputs are.
struct Tensors {
  char* const* addresses;
  const int64_t* host_bytes;  // 0 for one on the GPU; null if all are there
};

class ExecutionContext {
 public:
  static constexpr unsigned long long kOwnStream = -1;

  explicit ExecutionContext(const Model& model)
      : model_(model), replay_(model, model.symbols ? 0 : 1) {}

  Status create() {
    INT8CUDA_TRY(cudaMalloc(&workspace_.value, model_.workspace_bytes));
    INT8CUDA_TRY(cudaStreamCreateWithFlags(&stream_.value, cudaStreamNonBlocking));
    INT8CUDA_TRY(cudaEventCreateWithFlags(&done_.value, cudaEventDisableTiming));
    return faults.create();
  }

  bool is_idle() const { return stream_id == kOwnStream || cudaEventQuery(done_) == cudaSuccess; }

  Status wait() { return to_status(cudaEventSynchronize(done_)); }

  // Enqueues a call on the frame's stream. If `id` is kOwnStream, uses its own and waits.
  Status run(Frame frame, Tensors tensors, unsigned long long id, bool follows_another_stream) {
    if (id == kOwnStream) frame.stream = stream_;
    frame.workspace = workspace_, frame.faults = &faults, fault_of_this_call = faults.on_gpu;
    if (follows_another_stream) INT8CUDA_TRY(cudaStreamWaitEvent(frame.stream, done_));
    const Status status = tensors.host_bytes ? run_with_copies(frame, tensors) : replay_.run(frame);
    if (status) faults.clear(frame.stream);
    // Even after a failure, the next call must not overtake what was enqueued.
    const cudaError_t ended = id == kOwnStream ? cudaStreamSynchronize(frame.stream)
                                               : cudaEventRecord(done_, frame.stream);
    return status ? status : to_status(ended);
  }

  FaultState faults;
  // The executor's lock guards these. They describe the latest call.
  bool held = false;
  bool unchecked = false;  // nobody waited for it
  unsigned long long stream_id = kOwnStream;
  uint64_t turn = 0;

 private:
  static constexpr size_t kChunk = 1 << 20, kMostStaged = 16 * kChunk;
  static constexpr size_t kLongCallBytes = 64 << 10;  // of inputs that come from the host

  size_t room_for(int begin, int end) const {
    size_t total = 0;
    for (int i = begin; i < end; ++i)
      total += ceil_div(model_.largest_bytes[i], kAlignment) * kAlignment;
    return total;
  }

  // Those on the host are laid side by side, so that small ones travel in one copy. One chunk
  // travels while the next is put into pinned memory.
  Status send_inputs(Tensors tensors, char** on_device, cudaStream_t stream, size_t* total) {
    static_assert(kChunk % kAlignment == 0, "no gap between two inputs spans a chunk's end");
    size_t staged = 0, sent = 0;
    const auto send = [&] {
      const size_t first = std::exchange(sent, staged);
      return cudaMemcpyAsync(copies_ + first, staging_ + first % kMostStaged, staged - first,
                             cudaMemcpyHostToDevice, stream);
    };
    for (int i = 0; i < model_.inputs; ++i) {
      if (!tensors.host_bytes[i]) continue;
      const size_t first = ceil_div<size_t>(staged, kAlignment) * kAlignment;
      const size_t end = first + tensors.host_bytes[i];
      on_device[i] = copies_ + first;
      for (staged = first; staged < end;) {
        if (staged == sent + kChunk) {
          INT8CUDA_TRY(send());
          if (sent % kMostStaged == 0) INT8CUDA_TRY(cudaStreamSynchronize(stream));
        }
        const size_t bytes = std::min(end, sent + kChunk) - staged;
        memcpy(staging_ + staged % kMostStaged, tensors.addresses[i] + (staged - first), bytes);
        staged += bytes;
      }
    }
    *total = staged;
    return staged > sent ? to_status(send()) : nullptr;
  }

  Status run_with_copies(Frame frame, Tensors tensors) {
    const int inputs = model_.inputs, count = model_.tensors;
    if (!copies_) INT8CUDA_TRY(cudaMalloc(&copies_.value, room_for(0, count)));
    if (!staging_)
      INT8CUDA_TRY(cudaMallocHost(&staging_.value, std::min(room_for(0, inputs), kMostStaged)));
    INT8CUDA_TRY(cudaEventSynchronize(done_));  // an earlier call may still read the staging
    std::vector<char*> on_device(tensors.addresses, tensors.addresses + count);
    size_t sent;
    INT8CUDA_TRY(send_inputs(tensors, on_device.data(), frame.stream, &sent));
    for (int i = inputs; i < count; ++i)
      if (tensors.host_bytes[i]) on_device[i] = copies_ + room_for(0, i);
    frame.tensors = on_device.data();
    INT8CUDA_TRY(replay_.run(frame, sent > kLongCallBytes));
    for (int i = inputs; i < count; ++i) {
      if (!tensors.host_bytes[i]) continue;
      INT8CUDA_TRY(cudaMemcpyAsync(tensors.addresses[i], on_device[i], tensors.host_bytes[i],
                                   cudaMemcpyDeviceToHost, frame.stream));
    }
    return nullptr;
  }

  const Model& model_;
  DeviceBytes workspace_, copies_;
  Owned<char*, cudaFreeHost> staging_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<cudaEvent_t, cudaEventDestroy> done_;
  Replayer replay_;
};

}  // namespace int8cuda
