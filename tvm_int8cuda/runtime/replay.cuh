// Launching a program over one workspace, as cheaply as each shape allows.
//
// A shape that keeps returning gets graphs of its own. All others share a few graphs, whose
// arguments are set anew for each call. Those are short pieces, so that the GPU works on one while
// the host sets up the next.
#pragma once
#include <tvm/ffi/extra/c_env_api.h>

#include <array>
#include <list>
#include <optional>

#include "launch_graph.cuh"
#include "program.cuh"

namespace int8cuda {

inline Status run_steps(int begin, int end, const Frame& frame) {
  TVMFFIStreamHandle before;
  TVMFFIEnvSetStream(kDLCUDA, frame.device, frame.stream, &before);
  Status status = nullptr;
  for (int step = begin; step < end && !status; ++step) status = kProgram.run_step(step, frame);
  TVMFFIEnvSetStream(kDLCUDA, frame.device, before, nullptr);
  return status;
}

// Consecutive steps whose launches can all be recorded, as a graph that follows each call's sizes
// and tensors.
class Piece {
 public:
  static constexpr size_t kMostForms = 32;

  Piece(int begin, int end) : begin_(begin), end_(end) {}

  Status point_at(const Frame& frame) {
    const bool same_sizes = is_set_ && std::equal(sizes_.begin(), sizes_.end(), frame.symbols);
    if (same_sizes && std::equal(tensors_.begin(), tensors_.end(), frame.tensors)) return nullptr;
    is_set_ = false;
    INT8CUDA_TRY(same_sizes ? set_outer_nodes(frame) : set_all_nodes(frame));
    sizes_.assign(frame.symbols, frame.symbols + kProgram.symbols);
    tensors_.assign(frame.tensors, frame.tensors + kProgram.inputs + kProgram.outputs);
    is_set_ = true;
    return nullptr;
  }

  const Graph& graph() const { return graphs_.front().executable(); }

 private:
  Status set_all_nodes(const Frame& frame) {
    outer_nodes_.clear();
    INT8CUDA_TRY(recording_.record([&]() -> Status {
      for (int step = begin_; step < end_; ++step) {
        size_t node = recording_.forms().size();
        INT8CUDA_TRY(kProgram.run_step(step, frame));
        while (kProgram.kinds[step] == kOuter && node < recording_.forms().size())
          outer_nodes_.push_back(node++);
      }
      return nullptr;
    }));
    const auto found = std::find_if(graphs_.begin(), graphs_.end(),
                                    [&](const auto& each) { return each.fits(recording_); });
    if (found != graphs_.end()) {
      graphs_.splice(graphs_.begin(), graphs_, found);
      return found->retarget(recording_);
    }
    LaunchGraph graph;
    INT8CUDA_TRY(graph.build(recording_));
    graphs_.push_front(std::move(graph));
    if (graphs_.size() > kMostForms) graphs_.pop_back();
    return nullptr;
  }

  Status set_outer_nodes(const Frame& frame) {
    INT8CUDA_TRY(recording_.record([&]() -> Status {
      for (int step = begin_; step < end_; ++step)
        if (kProgram.kinds[step] == kOuter) INT8CUDA_TRY(kProgram.run_step(step, frame));
      return nullptr;
    }));
    if (!graphs_.front().fits(recording_, outer_nodes_)) return set_all_nodes(frame);
    return graphs_.front().retarget(recording_, outer_nodes_.data());
  }

  int begin_, end_;
  Recording recording_;
  std::list<LaunchGraph> graphs_;  // by the kernels that sizes pick; the last one used is first
  bool is_set_ = false;            // the first graph, for the sizes and tensors below
  std::vector<int64_t> sizes_;
  std::vector<char*> tensors_;
  std::vector<size_t> outer_nodes_;
};

class Replayer {
 public:
  static constexpr int kWindow = 256, kFrequent = 4;  // calls, and those of one shape among them
  static constexpr size_t kMostShapes = kWindow / kFrequent;
  static constexpr int kShortestGraph = 3;

  Replayer() {
    // The first steps are launched one by one, which starts the GPU soonest.
    constexpr int kLengths[] = {3, 4, 8, 8, 16};
    const char* kinds = kProgram.kinds;
    for (int begin = 0, end; kinds[begin]; begin = end) {
      const int length = kLengths[std::min(shared_.size(), std::size(kLengths) - 1)];
      end = begin + std::clamp<int>(strspn(kinds + begin, kRecordable), 1, length);
      Part& part = shared_.emplace_back(Part{begin, end});
      if (begin && end - begin >= kShortestGraph && kProgram.symbols)
        part.piece.emplace(begin, end);
    }
  }

  Status run(const Frame& frame) {
    sizes_.assign(frame.symbols, frame.symbols + kProgram.symbols);
    const auto known = std::find_if(frequent_.begin(), frequent_.end(),
                                    [&](const Shape& each) { return each.sizes == sizes_; });
    if (known != frequent_.end()) {
      frequent_.splice(frequent_.begin(), frequent_, known);
      return run_parts(known->parts, frame);
    }
    INT8CUDA_TRY(run_parts(shared_, frame));
    // After the launches: the GPU has work meanwhile, and libraries have set themselves up.
    return is_frequent() ? build_own_graphs(frame) : nullptr;
  }

 private:
  static constexpr char kRecordable[] = {kOuter, kRecorded, 0}, kInner[] = {kOpaque, kRecorded, 0};

  // With neither kind of graph, its steps are launched one by one.
  struct Part {
    int begin, end;
    std::optional<Piece> piece;
    Graph captured;
  };
  struct Shape {
    std::vector<int64_t> sizes;
    std::vector<Part> parts;
  };

  static Status run_parts(std::vector<Part>& parts, const Frame& frame) {
    for (Part& part : parts) {
      if (part.piece) INT8CUDA_TRY(part.piece->point_at(frame));
      if (const Graph& graph = part.piece ? part.piece->graph() : part.captured) {
        INT8CUDA_TRY(cudaGraphLaunch(graph.get(), frame.stream));
      } else {
        INT8CUDA_TRY(run_steps(part.begin, part.end, frame));
      }
    }
    return nullptr;
  }

  bool is_frequent() {
    size_t hash = 1;
    for (int64_t size : sizes_) hash = hash * 0x9e3779b97f4a7c15 + size;
    recent_[calls_++ % kWindow] = hash;
    return sizes_.empty() || std::count(recent_.begin(), recent_.end(), hash) >= kFrequent;
  }

  // One graph, unless libraries launch some of the steps.
  Status build_own_graphs(const Frame& frame) {
    Shape shape = {sizes_};
    const char* kinds = kProgram.kinds;
    for (int begin = 0, end; kinds[begin]; begin = end) {
      const int recordable = strspn(kinds + begin, kRecordable),
                inner = strspn(kinds + begin, kInner);
      end = begin + std::max({recordable, inner, 1});
      Part& part = shape.parts.emplace_back(Part{begin, end});
      if (end - begin < kShortestGraph) continue;
      if (recordable >= inner) {
        INT8CUDA_TRY(part.piece.emplace(begin, end).point_at(frame));
        continue;
      }
      const auto launch = [&](cudaStream_t side) {
        Frame aside = frame;
        aside.stream = side;
        return run_steps(begin, end, aside);
      };
      // Another thread's wait can spoil a capture. The shape then tries again at its next call.
      if (capture(launch, &part.captured)) return cudaGetLastError(), nullptr;
    }
    frequent_.push_front(std::move(shape));
    if (frequent_.size() > kMostShapes) frequent_.pop_back();
    return nullptr;
  }

  std::vector<Part> shared_;
  std::list<Shape> frequent_;  // the most recently used first
  std::array<size_t, kWindow> recent_ = {};
  size_t calls_ = 0;
  std::vector<int64_t> sizes_;
};

}  // namespace int8cuda
