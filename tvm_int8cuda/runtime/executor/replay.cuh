// Launching a command list over one workspace, as cheaply as each shape allows.
//
// A shape that keeps returning gets graphs of its own. All others share a few graphs, whose
// arguments are set anew for each call. Those are short, so that the GPU works on one while the
// host sets up the next.
#pragma once
#include <array>
#include <list>
#include <optional>

#include "commands.cuh"
#include "launch_graph.cuh"

namespace int8cuda {

// Consecutive recordable commands, as a graph that follows each call's sizes and tensors.
class RecordedGraph {
 public:
  static constexpr size_t kMostGraphs = 32;

  RecordedGraph(const CommandList& list, int begin, int end)
      : list_(list), begin_(begin), end_(end) {}

  Status point_at(const Frame& frame) {
    const bool same_sizes = is_set_ && std::equal(sizes_.begin(), sizes_.end(), frame.symbols);
    if (same_sizes && std::equal(tensors_.begin(), tensors_.end(), frame.tensors)) return nullptr;
    is_set_ = false;
    INT8CUDA_TRY(same_sizes ? set_outer_nodes(frame) : set_all_nodes(frame));
    sizes_.assign(frame.symbols, frame.symbols + list_.symbols);
    tensors_.assign(frame.tensors, frame.tensors + list_.tensors);
    is_set_ = true;
    return nullptr;
  }

  const Graph& graph() const { return graphs_.front().executable(); }

 private:
  Status set_all_nodes(const Frame& frame) {
    outer_nodes_.clear();
    INT8CUDA_TRY(recording_.record([&]() -> Status {
      for (int command = begin_; command < end_; ++command) {
        size_t node = recording_.keys().size();
        INT8CUDA_TRY(list_.run(list_, command, frame));
        while (list_.kinds[command] == kRecordableOuter && node < recording_.keys().size())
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
    if (graphs_.size() > kMostGraphs) graphs_.pop_back();
    return nullptr;
  }

  Status set_outer_nodes(const Frame& frame) {
    INT8CUDA_TRY(recording_.record([&]() -> Status {
      for (int command = begin_; command < end_; ++command)
        if (list_.kinds[command] == kRecordableOuter)
          INT8CUDA_TRY(list_.run(list_, command, frame));
      return nullptr;
    }));
    if (!graphs_.front().fits(recording_, outer_nodes_)) return set_all_nodes(frame);
    return graphs_.front().retarget(recording_, outer_nodes_.data());
  }

  const CommandList& list_;
  int begin_, end_;
  Recording recording_;
  std::list<LaunchGraph> graphs_;  // one for each choice of kernels; the last used is first
  bool is_set_ = false;            // the first graph points at the sizes and tensors below
  std::vector<int64_t> sizes_;
  std::vector<char*> tensors_;
  std::vector<size_t> outer_nodes_;
};

class Replayer {
 public:
  // A shape is frequent once it has had kFrequent of the last kWindow calls.
  // A long call gains little from graphs of its own, which take memory. So it looks back less far.
  static constexpr int kWindow = 256, kFrequent = 4, kLongCallWindow = 6;
  static constexpr size_t kMostShapes = kWindow / kFrequent;
  static constexpr int kShortestGraph = 3;

  // The first `eager` shapes count as frequent at once.
  Replayer(const CommandList& list, size_t eager) : list_(list), eager_(eager) {
    // The first commands are launched one by one, which starts the GPU soonest.
    constexpr int kLengths[] = {3, 4, 8, 8, 16};
    const char* kinds = list_.kinds;
    for (int begin = 0, end; kinds[begin]; begin = end) {
      const int length = kLengths[std::min(shared_.size(), std::size(kLengths) - 1)];
      end = begin + std::clamp<int>(strspn(kinds + begin, kRecordableKinds), 1, length);
      Segment& segment = shared_.emplace_back(Segment{begin, end});
      if (begin && end - begin >= kShortestGraph) segment.recorded.emplace(list_, begin, end);
    }
  }

  bool has_graphs_for(const Frame& frame) { return find(frame) != frequent_.end(); }

  Status run(const Frame& frame, bool is_long = false) {
    if (const auto known = find(frame); known != frequent_.end()) {
      frequent_.splice(frequent_.begin(), frequent_, known);
      return run_segments(known->segments, frame);
    }
    const bool is_eager = frequent_.size() < eager_;
    INT8CUDA_TRY(is_eager ? list_.launch(0, list_.size(), frame) : run_segments(shared_, frame));
    // After the launches: the GPU has work meanwhile, and libraries have set themselves up.
    const bool gets_graphs = is_eager || is_frequent(is_long ? kLongCallWindow : kWindow);
    return gets_graphs ? build_own_graphs(frame) : nullptr;
  }

 private:
  static constexpr char kRecordableKinds[] = {kRecordableOuter, kRecordable, 0},
                        kInnerKinds[] = {kOpaque, kRecordable, 0};

  // With neither kind of graph, its commands are launched one by one.
  struct Segment {
    int begin, end;
    std::optional<RecordedGraph> recorded;
    Graph captured;
  };
  struct Shape {
    std::vector<int64_t> sizes;
    std::vector<Segment> segments;
  };

  std::list<Shape>::iterator find(const Frame& frame) {
    sizes_.assign(frame.symbols, frame.symbols + list_.symbols);
    return std::find_if(frequent_.begin(), frequent_.end(),
                        [&](const Shape& each) { return each.sizes == sizes_; });
  }

  Status run_segments(std::vector<Segment>& segments, const Frame& frame) {
    for (Segment& segment : segments) {
      if (segment.recorded) INT8CUDA_TRY(segment.recorded->point_at(frame));
      if (const Graph& graph = segment.recorded ? segment.recorded->graph() : segment.captured) {
        INT8CUDA_TRY(cudaGraphLaunch(graph.get(), frame.stream));
      } else {
        INT8CUDA_TRY(list_.launch(segment.begin, segment.end, frame));
      }
    }
    return nullptr;
  }

  bool is_frequent(int window) {
    size_t hash = 1;
    for (int64_t size : sizes_) hash = hash * 0x9e3779b97f4a7c15 + size;
    recent_[calls_++ % kWindow] = hash;
    int count = 0;
    for (int ago = 1; ago <= window; ++ago) count += recent_[(calls_ - ago) % kWindow] == hash;
    return count >= kFrequent;
  }

  // One graph, unless libraries launch some of the commands.
  Status build_own_graphs(const Frame& frame) {
    Shape shape = {sizes_};
    const char* kinds = list_.kinds;
    for (int begin = 0, end; kinds[begin]; begin = end) {
      const int recordable = strspn(kinds + begin, kRecordableKinds),
                inner = strspn(kinds + begin, kInnerKinds);
      end = begin + std::max({recordable, inner, 1});
      Segment& segment = shape.segments.emplace_back(Segment{begin, end});
      if (end - begin < kShortestGraph) continue;
      if (recordable >= inner) {
        INT8CUDA_TRY(segment.recorded.emplace(list_, begin, end).point_at(frame));
        continue;
      }
      const auto launch = [&](cudaStream_t side) {
        Frame aside = frame;
        aside.stream = side;
        return list_.launch(begin, end, aside);
      };
      // Another thread's wait can spoil a capture. The shape then tries again at its next call.
      if (capture(launch, &segment.captured)) return cudaGetLastError(), nullptr;
    }
    frequent_.push_front(std::move(shape));
    if (frequent_.size() > kMostShapes) frequent_.pop_back();
    return nullptr;
  }

  const CommandList& list_;
  const size_t eager_;
  std::vector<Segment> shared_;
  std::list<Shape> frequent_;  // the most recently used first
  std::array<size_t, kWindow> recent_ = {};
  size_t calls_ = 0;
  std::vector<int64_t> sizes_;
};

}  // namespace int8cuda
