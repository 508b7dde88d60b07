// CUDA graphs that are built from recorded launches, and can be pointed at other arguments.
//
// They need no stream capture, which fails if another thread waits for the device meanwhile.
#pragma once
#include <cuda.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "../../toolchain/cuda/library.cuh"
#include "capture.cuh"

#if CUDART_VERSION < 13000
#define cudaGraphAddDependencies cudaGraphAddDependencies_v2
#endif

namespace int8cuda {

inline void* driver() {
  static void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  return library;
}

class Recording final : public Recorder {
 public:
  // What a graph's node cannot change, or only slowly. Graphs with equal keys can be reused.
  struct NodeKey {
    void* kernel;
    unsigned cluster[3];
    int overlaps;  // it may start before the launch ahead of it has ended
    int cooperative;

    bool operator==(const NodeKey& other) const { return !memcmp(this, &other, sizeof other); }
  };

  // Replaces the recording with what `launch()` enqueues. None of it runs.
  template <class Enqueue>
  Status record(Enqueue&& launch) {
    keys_.clear(), launches_.clear(), offsets_.clear(), bytes_.clear();
    recorder = this;
    const Status status = launch();
    recorder = nullptr;
    return status;
  }

  void add(const cudaLaunchConfig_t& config, void* kernel, void** arguments,
           const size_t* bytes) override {
    NodeKey key = {kernel};
    for (const auto* each = config.attrs; each < config.attrs + config.numAttrs; ++each) {
      if (each->id == cudaLaunchAttributeProgrammaticStreamSerialization)
        key.overlaps = each->val.programmaticStreamSerializationAllowed;
      if (each->id == cudaLaunchAttributeCooperative) key.cooperative = each->val.cooperative;
      if (each->id == cudaLaunchAttributeClusterDimension)
        memcpy(key.cluster, &each->val.clusterDim, sizeof key.cluster);
    }
    keys_.push_back(key);
    launches_.push_back({config, offsets_.size()});
    for (; *bytes; ++bytes, ++arguments) {
      const char* value = static_cast<char*>(*arguments);
      offsets_.push_back(bytes_.size());
      bytes_.insert(bytes_.end(), value, value + *bytes);
    }
  }

  const std::vector<NodeKey>& keys() const { return keys_; }

  // The arguments stay valid until this function is called again.
  cudaKernelNodeParams parameters(size_t i) {
    const size_t end = i + 1 < launches_.size() ? launches_[i + 1].first_argument : offsets_.size();
    arguments_.clear();
    for (size_t j = launches_[i].first_argument; j < end; ++j)
      arguments_.push_back(&bytes_[offsets_[j]]);
    const cudaLaunchConfig_t& c = launches_[i].config;
    return {keys_[i].kernel, c.gridDim, c.blockDim, unsigned(c.dynamicSmemBytes),
            arguments_.data()};
  }

 private:
  struct RecordedLaunch {
    cudaLaunchConfig_t config;
    size_t first_argument;
  };

  std::vector<NodeKey> keys_;
  std::vector<RecordedLaunch> launches_;
  std::vector<size_t> offsets_;
  std::vector<char> bytes_;
  std::vector<void*> arguments_;
};

// A chain of kernels.
class LaunchGraph {
 public:
  Status build(Recording& recording) {
    cudaGraph_t graph;
    INT8CUDA_TRY(cudaGraphCreate(&graph, 0));
    source_.reset(graph, cudaGraphDestroy);
    keys_ = recording.keys();
    nodes_.resize(keys_.size());
    for (size_t i = 0; i < nodes_.size(); ++i) {
      const cudaKernelNodeParams parameters = recording.parameters(i);
      INT8CUDA_TRY(cudaGraphAddKernelNode(&nodes_[i], graph, nullptr, 0, &parameters));
      INT8CUDA_TRY(cudaGetFuncBySymbol(&functions_.emplace_back(), parameters.func));
      if (const unsigned* cluster = keys_[i].cluster; cluster[0]) {
        cudaKernelNodeAttrValue value = {};
        value.clusterDim = {cluster[0], cluster[1], cluster[2]};
        INT8CUDA_TRY(cudaGraphKernelNodeSetAttribute(nodes_[i], cudaLaunchAttributeClusterDimension,
                                                     &value));
      }
      if (keys_[i].cooperative) {
        cudaKernelNodeAttrValue value = {};
        value.cooperative = 1;
        INT8CUDA_TRY(
            cudaGraphKernelNodeSetAttribute(nodes_[i], cudaLaunchAttributeCooperative, &value));
      }
      cudaGraphEdgeData edge = {};
      if (keys_[i].overlaps) {
        edge.type = cudaGraphDependencyTypeProgrammatic;
        edge.from_port = cudaGraphKernelNodePortProgrammatic;
      }
      if (i) INT8CUDA_TRY(cudaGraphAddDependencies(graph, &nodes_[i - 1], &nodes_[i], &edge, 1));
    }
    cudaGraphExec_t executable;
    INT8CUDA_TRY(cudaGraphInstantiate(&executable, graph, 0));
    executable_.reset(executable, cudaGraphExecDestroy);
    return nullptr;
  }

  bool fits(const Recording& recording) const { return keys_ == recording.keys(); }

  bool fits(const Recording& recording, const std::vector<size_t>& places) const {
    const auto& keys = recording.keys();
    return std::equal(keys.begin(), keys.end(), places.begin(), places.end(),
                      [&](const auto& key, size_t place) { return key == keys_[place]; });
  }

  // For a recording that fits all nodes, or those at `places`. Launches of the graph that are under
  // way keep their arguments.
  Status retarget(Recording& recording, const size_t* places = nullptr) {
    for (size_t i = 0; i < recording.keys().size(); ++i) {
      // Through the driver, as the runtime would look each kernel up again, which is slower.
      const size_t place = places ? places[i] : i;
      const cudaKernelNodeParams p = recording.parameters(i);
      const CUDA_KERNEL_NODE_PARAMS parameters = {
          functions_[place], p.gridDim.x,  p.gridDim.y,      p.gridDim.z,   p.blockDim.x,
          p.blockDim.y,      p.blockDim.z, p.sharedMemBytes, p.kernelParams};
      const auto set = INT8CUDA_CALL(driver(), cuGraphExecKernelNodeSetParams_v2);
      if (set(executable_.get(), nodes_[place], &parameters))
        return "the driver refused a graph's new arguments";
    }
    return nullptr;
  }

  const Graph& executable() const { return executable_; }

 private:
  std::vector<Recording::NodeKey> keys_;
  std::vector<cudaGraphNode_t> nodes_;
  std::vector<cudaFunction_t> functions_;
  std::shared_ptr<CUgraph_st> source_;  // it owns the nodes
  Graph executable_;
};

}  // namespace int8cuda
