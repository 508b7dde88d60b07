// The executor's entry for one of our functions in a Relay module, which TVM's executors call.
// Its commands are text (codegen/relay/launching/commands.py) that names this library's launchers.
#pragma once
#include <cstdio>
#include <map>
#include <mutex>
#include <sstream>
#include <utility>

#include "../../toolchain/cuda/overflow_watch.cuh"
#include "replay.cuh"

namespace int8cuda::region {

struct Place {
  int argument;  // negative for an absent operand
  int64_t offset;
  char* in(const Frame& frame) const {
    return argument < 0 ? nullptr : reinterpret_cast<char*>(frame.symbols[argument]) + offset;
  }
};

struct Command {
  std::string launcher;
  Place workspace;
  std::vector<Place> tensors;
  std::vector<int64_t> sizes;
  Launcher* launch;
};

struct Sample {
  int argument;
  std::vector<int> bytes;
};

template <class T>
std::istream& operator>>(std::istream& text, std::vector<T>& list) {
  size_t count = 0;
  text >> count;
  list.resize(count);
  for (T& each : list) text >> each;
  return text;
}
inline std::istream& operator>>(std::istream& text, Place& x) {
  return text >> x.argument >> x.offset;
}
inline std::istream& operator>>(std::istream& text, Command& x) {
  return text >> x.launcher >> x.workspace >> x.tensors >> x.sizes;
}
inline std::istream& operator>>(std::istream& text, Sample& x) {
  return text >> x.argument >> x.bytes;
}

// TVM's executors keep their tensors in place. So the arguments' addresses serve as the symbols,
// and each set of them that returns gets a graph of its own.
class Region : CommandList {
 public:
  Status read(void* library, const char* source) {
    if (replayer_) return nullptr;
    std::istringstream text(source);
    if (!(text >> symbols >> narrows_ >> kinds_ >> commands_ >> samples_))
      return "the commands of an int8cuda function are damaged";
    for (Command& each : commands_)
      if (!(each.launch = reinterpret_cast<Launcher*>(dlsym(library, each.launcher.c_str()))))
        return "a kernel is missing from the library of an int8cuda function";
    tensors = 0, kinds = kinds_.c_str(), run = run_command;
    replayer_.emplace(static_cast<CommandList&>(*this), kEagerGraphs);
    return nullptr;
  }

  Status call(const Frame& frame) {
    cudaStreamCaptureStatus capturing;
    INT8CUDA_TRY(cudaStreamIsCapturing(frame.stream, &capturing));
    if (capturing) return launch(0, size(), frame);
    const bool is_measured = kinds_.size() > commands_.size();
    INT8CUDA_TRY(is_measured ? write_samples(frame) : watch_faults());
    return size() < kFewestInGraph ? launch(0, size(), frame) : replayer_->run(frame);
  }

 private:
  static constexpr int kFewestInGraph = 8, kEagerGraphs = 16;

  // A function that AutoTVM measures has more kinds than commands, and repeats them.
  static Status run_command(const CommandList& list, int index, const Frame& frame) {
    const auto& commands = static_cast<const Region&>(list).commands_;
    const Command& command = commands[index % commands.size()];
    std::vector<void*> tensors;
    tensors.reserve(command.tensors.size());
    for (const Place& place : command.tensors) tensors.push_back(place.in(frame));
    return command.launch(tensors.data(), command.sizes.data(), command.workspace.in(frame),
                          frame.stream);
  }

  // Once for each set of arguments, so that the copies are not timed.
  Status write_samples(const Frame& frame) {
    if (replayer_->has_graphs_for(frame)) return nullptr;
    for (const Sample& sample : samples_) {
      const std::vector<uint8_t> bytes(sample.bytes.begin(), sample.bytes.end());
      INT8CUDA_TRY(cudaMemcpyAsync(Place{sample.argument}.in(frame), bytes.data(), bytes.size(),
                                   cudaMemcpyHostToDevice, frame.stream));
    }
    return nullptr;
  }

  // TVM's executors have no way to fail a call that has already returned.
  Status watch_faults() {
    if (std::exchange(narrows_, false)) INT8CUDA_TRY(watch_for_overflow());
    const volatile IndexFault* fault = index_fault();
    static bool warned = false;
    if (fault && fault->table_rows && !std::exchange(warned, true))
      fprintf(stderr, "int8cuda: the results of an earlier call are not valid: %s\n",
              fault->table_rows == kOverflow
                  ? "a value was too large for fp16. Use partition_for_int8cuda(float=\"fp32\")."
                  : "an index was outside its table. Check the inputs.");
    return nullptr;
  }

  bool narrows_;  // and the watch for overflow is yet to be set up
  std::string kinds_;
  std::vector<Command> commands_;
  std::vector<Sample> samples_;
  std::optional<Replayer> replayer_;
};

}  // namespace int8cuda::region

INT8CUDA_EXPORT Status int8cuda_run_region(void* library, const char* text, void* const* arguments,
                                           void* stream) {
  using int8cuda::region::Region;
  // Never destroyed, as CUDA may shut down first.
  static auto& regions = *new std::map<std::pair<const char*, int>, Region>;
  static std::mutex mutex;
  int8cuda::Frame frame = {reinterpret_cast<const int64_t*>(arguments)};
  frame.stream = static_cast<cudaStream_t>(stream);
  INT8CUDA_TRY(cudaGetDevice(&frame.device));
  std::lock_guard lock(mutex);
  Region& region = regions[{text, frame.device}];
  INT8CUDA_TRY(region.read(library, text));
  return region.call(frame);
}
