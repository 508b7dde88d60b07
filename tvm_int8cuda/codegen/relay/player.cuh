// Runs the text of a playlist (see playlist.py), with the launchers that are in the same library.
#pragma once
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <list>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#include "../../runtime/capture.cuh"
#include "../../toolchain/cuda/overflow.cuh"

namespace int8cuda::player {

using Addresses = std::vector<void*>;

struct Place {
  int argument;  // negative for an absent operand
  int64_t offset;
  void* in(const Addresses& addresses) const {
    return argument < 0 ? nullptr : static_cast<char*>(addresses[argument]) + offset;
  }
};

struct Step {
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
inline std::istream& operator>>(std::istream& text, Step& x) {
  return text >> x.launcher >> x.workspace >> x.tensors >> x.sizes;
}
inline std::istream& operator>>(std::istream& text, Sample& x) {
  return text >> x.argument >> x.bytes;
}

inline std::mutex mutex;
inline bool caller_reads_faults = false;

class Playlist {
 public:
  Status read(void* library, const char* source) {
    if (arguments_) return nullptr;
    std::istringstream text(source);
    int arguments;
    if (!(text >> arguments >> repeats_ >> narrows_ >> steps_ >> samples_))
      return "the playlist of an int8cuda function is damaged";
    for (Step& step : steps_)
      if (!(step.launch = reinterpret_cast<Launcher*>(dlsym(library, step.launcher.c_str()))))
        return "a kernel is missing from the library of an int8cuda function";
    arguments_ = arguments;
    return nullptr;
  }

  Status run(void* const* arguments, cudaStream_t stream) {
    const Addresses addresses(arguments, arguments + arguments_);
    cudaStreamCaptureStatus capturing;
    INT8CUDA_TRY(cudaStreamIsCapturing(stream, &capturing));
    if (capturing) return launch(addresses, stream);
    if (repeats_ == 1) INT8CUDA_TRY(watch_faults());
    if (steps_.size() * repeats_ < kFewestInGraph) return launch(addresses, stream);

    auto known = std::find_if(replays_.begin(), replays_.end(),
                              [&](const Replay& each) { return each.addresses == addresses; });
    if (known == replays_.end()) return run_first(addresses, stream);
    replays_.splice(replays_.begin(), replays_, known);
    if (!known->graph) INT8CUDA_TRY(record(*known));
    return to_status(cudaGraphLaunch(known->graph.get(), stream));
  }

 private:
  static constexpr size_t kFewestInGraph = 8, kMostReplays = 16;

  struct Replay {
    Addresses addresses;
    Graph graph;
  };

  Status launch(const Addresses& addresses, cudaStream_t stream) const {
    Addresses tensors;
    for (int i = 0; i < repeats_; ++i)
      for (const Step& step : steps_) {
        tensors.clear();
        for (const Place& place : step.tensors) tensors.push_back(place.in(addresses));
        INT8CUDA_TRY(
            step.launch(tensors.data(), step.sizes.data(), step.workspace.in(addresses), stream));
      }
    return nullptr;
  }

  Status record(Replay& replay) const {
    return capture([&](cudaStream_t side) { return launch(replay.addresses, side); },
                   &replay.graph);
  }

  // A plain run sets the kernels up, which a capture would not allow.
  Status run_first(const Addresses& addresses, cudaStream_t stream) {
    for (const Sample& sample : samples_) {
      const std::vector<uint8_t> bytes(sample.bytes.begin(), sample.bytes.end());
      INT8CUDA_TRY(cudaMemcpyAsync(addresses[sample.argument], bytes.data(), bytes.size(),
                                   cudaMemcpyHostToDevice, stream));
    }
    INT8CUDA_TRY(launch(addresses, stream));
    replays_.push_front({addresses, nullptr});
    if (replays_.size() <= kMostReplays) return record(replays_.front());
    // This caller's addresses keep changing, so these get a graph only if they come again.
    replays_.pop_back();
    return nullptr;
  }

  // TVM's executors have no way to fail a call that has already returned.
  Status watch_faults() {
    int device;
    INT8CUDA_TRY(cudaGetDevice(&device));
    if (narrows_ && !std::exchange(watching_[device % kMaxDevices], true))
      INT8CUDA_TRY(watch_for_overflow());
    const volatile IndexFault* fault = index_fault();
    static bool warned = false;
    if (!caller_reads_faults && fault && fault->table_rows && !std::exchange(warned, true))
      fprintf(stderr, "int8cuda: the results of an earlier call are not valid: %s\n",
              fault->table_rows == kOverflow
                  ? "a value was too large for fp16. Use partition_for_int8cuda(float=\"fp32\")."
                  : "an index was outside its table. Check the inputs.");
    return nullptr;
  }

  int arguments_ = 0, repeats_ = 1;
  bool narrows_ = false, watching_[kMaxDevices] = {};
  std::vector<Step> steps_;
  std::vector<Sample> samples_;
  std::list<Replay> replays_;  // the last used first
};

}  // namespace int8cuda::player

INT8CUDA_EXPORT Status play(void* library, const char* text, void* const* arguments, void* stream) {
  using namespace int8cuda::player;
  static auto& playlists = *new std::map<const char*, Playlist>;  // CUDA may shut down before us
  std::lock_guard lock(mutex);
  Playlist& playlist = playlists[text];
  INT8CUDA_TRY(playlist.read(library, text));
  return playlist.run(arguments, static_cast<cudaStream_t>(stream));
}

// Where this library's kernels report a bad index or an overflow, for a caller that will look.
INT8CUDA_EXPORT int8cuda::IndexFault* take_over_faults() {
  int8cuda::player::caller_reads_faults = true;
  return int8cuda::index_fault();
}
