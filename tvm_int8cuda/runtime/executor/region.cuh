// The executor's entry for one of our functions in a Relay module, which TVM's executors call.
// Its commands are text (codegen/relay/launching/commands.py) that names this library's launchers.
#pragma once
#include <cstdio>
#include <map>
#include <mutex>
#include <sstream>
#include <utility>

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

struct Output {
  int argument;
  Spoiled spoiled;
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
inline std::istream& operator>>(std::istream& text, Output& x) {
  return text >> x.argument >> x.spoiled.bytes >> x.spoiled.pattern;
}

// TVM's executors keep their tensors in place. So the arguments' addresses serve as the symbols,
// and each set of them that returns gets a graph of its own. The last symbol is the FaultState's.
class Region : CommandList {
 public:
  Status read(void* library, const char* source) {
    if (replayer_) return nullptr;
    std::istringstream text(source);
    if (!(text >> arguments_ >> narrows_ >> waits_ >> kinds_ >> commands_ >> samples_ >> outputs_))
      return "the commands of an int8cuda function are damaged";
    for (Command& each : commands_)
      if (!(each.launch = reinterpret_cast<Launcher*>(dlsym(library, each.launcher.c_str()))))
        return "a kernel is missing from the library of an int8cuda function";
    is_measured_ = kinds_.size() > commands_.size();
    if (!outputs_.empty()) kinds_ += kRecordable;
    symbols = arguments_ + 1, tensors = 0, kinds = kinds_.c_str(), run = run_command;
    replayer_.emplace(static_cast<CommandList&>(*this), kEagerGraphs);
    return nullptr;
  }

  // Unlocks before it waits.
  Status call(void* const* arguments, Frame frame, std::unique_lock<std::mutex>& lock) {
    cudaStreamCaptureStatus capturing;
    INT8CUDA_TRY(cudaStreamIsCapturing(frame.stream, &capturing));
    FaultState* faults = nullptr;
    if (!outputs_.empty()) INT8CUDA_TRY(faults_for(frame.stream, capturing, &faults));
    std::vector<void*> symbols(arguments, arguments + arguments_);
    symbols.push_back(faults);
    frame.symbols = reinterpret_cast<const int64_t*>(symbols.data()), frame.faults = faults;
    if (is_measured_ && !capturing) INT8CUDA_TRY(write_samples(frame));

    fault_of_this_call = faults ? faults->on_gpu.value : nullptr;
    const bool is_direct = capturing || size() < kFewestInGraph;
    const Status status = is_direct ? launch(0, size(), frame) : replayer_->run(frame);
    fault_of_this_call = nullptr;
    if (status && faults && !capturing) faults->clear(frame.stream);
    if (status || !faults || !waits_ || capturing) return status;
    lock.unlock();
    INT8CUDA_TRY(cudaStreamSynchronize(frame.stream));
    Fault fault;
    return faults->take(&fault) ? composed("int8cuda: " + describe(fault)) : nullptr;
  }

 private:
  static constexpr int kFewestInGraph = 8, kEagerGraphs = 16;

  // A function that AutoTVM measures has more kinds than commands, and repeats them.
  static Status run_command(const CommandList& list, int index, const Frame& frame) {
    const Region& region = static_cast<const Region&>(list);
    if (!region.outputs_.empty() && index == region.commands_.size()) return region.check(frame);
    const Command& command = region.commands_[index % region.commands_.size()];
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

  Status check(const Frame& frame) const {
    std::vector<Spoiled> spoiled;
    for (const Output& output : outputs_)
      spoiled.emplace_back(output.spoiled).data = Place{output.argument}.in(frame);
    return enqueue_fault_check(*frame.faults, narrows_, spoiled.data(), spoiled.size(),
                               frame.stream);
  }

  // Calls that cannot overlap share one: a thread's if they wait, and else a stream's. A caller's
  // graph may be replayed at any time, so it gets a new one.
  Status faults_for(cudaStream_t stream, bool capturing, FaultState** found) {
    Fault fault;
    for (auto& [owner, state] : faults_)
      if (!(waits_ && owner.second == 0) && state->take(&fault))
        fprintf(stderr, "int8cuda: an earlier call gave NaN, as %s\n", describe(fault).c_str());
    thread_local char thread;
    const Owner owner = {waits_ ? static_cast<void*>(&thread) : stream,
                         capturing ? ++captures_ : 0};
    if (!faults_.count(owner)) {
      auto made = std::make_unique<FaultState>();
      const RelaxedCapture relaxed;
      INT8CUDA_TRY(made->create());
      faults_[owner] = std::move(made);
    }
    *found = faults_[owner].get();
    return nullptr;
  }

  using Owner = std::pair<void*, int>;
  int arguments_, captures_ = 0;
  bool narrows_, is_measured_;
  bool waits_;  // and raises a fault, as NaN would not reach the module's outputs
  std::map<Owner, std::unique_ptr<FaultState>> faults_;
  std::vector<Output> outputs_;  // none if it cannot fault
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
  int8cuda::Frame frame = {};
  frame.stream = static_cast<cudaStream_t>(stream);
  INT8CUDA_TRY(cudaGetDevice(&frame.device));
  std::unique_lock lock(mutex);
  Region& region = regions[{text, frame.device}];
  INT8CUDA_TRY(region.read(library, text));
  return region.call(arguments, frame, lock);
}
