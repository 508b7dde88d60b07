// An int8 NHWC convolution as a cuDNN graph, and the execution plan for it.
#pragma once
#include <memory>
#include <vector>

#include "../include/product.cuh"
#include "handle.cuh"

namespace int8cuda {

constexpr int64_t kCudnnWorkspace = 16 << 20;  // LIBRARY_WORKSPACE in __init__.py

struct CudnnMode {
  bool fused;  // scale, bias, residual and ReLU to int8; otherwise raw int32
  bool residual, relu;
};

enum CudnnTensor : int64_t {
  kImage,
  kFilter,
  kOut,
  kScale,
  kBias,
  kResidual,
  kResidualScale,
  kResidualZero,
  kFirstVirtual
};

// Remembers its first failure, so that a description reads top to bottom and is checked once.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    status_ = CUDNN(cudnnBackendCreateDescriptor)(type, &made);
    held_.reset(made, CUDNN(cudnnBackendDestroyDescriptor));
  }
  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t key, cudnnBackendAttributeType_t type,
                  const std::vector<T>& values) {
    if (ok())
      status_ = CUDNN(cudnnBackendSetAttribute)(get(), key, type, values.size(), values.data());
    return *this;
  }
  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t key, cudnnBackendAttributeType_t type, T value) {
    if (ok()) status_ = CUDNN(cudnnBackendSetAttribute)(get(), key, type, 1, &value);
    return *this;
  }
  Descriptor& numbers(cudnnBackendAttributeName_t key, const std::vector<int64_t>& values) {
    return set(key, CUDNN_TYPE_INT64, values);
  }
  Descriptor& parts(cudnnBackendAttributeName_t key, const std::vector<Descriptor>& parts) {
    std::vector<cudnnBackendDescriptor_t> raw;
    for (const Descriptor& part : parts) {
      if (ok()) status_ = part.status_;
      raw.push_back(part.get()), parts_.push_back(part);
    }
    return set(key, CUDNN_TYPE_BACKEND_DESCRIPTOR, raw);
  }
  Descriptor& done() {
    if (ok()) status_ = CUDNN(cudnnBackendFinalize)(get());
    return *this;
  }
  bool ok() const { return status_ == CUDNN_STATUS_SUCCESS; }
  std::string failure() const { return CUDNN(cudnnGetErrorString)(status_); }
  cudnnBackendDescriptor_t get() const { return held_.get(); }

 private:
  std::shared_ptr<void> held_;
  std::vector<Descriptor> parts_;
  cudnnStatus_t status_;
};

class CudnnGraph {
 public:
  CudnnGraph(const Window& w, int filters, const CudnnMode& mode) {
    out_ = {w.images, filters, w.out_height, w.out_width};
    Descriptor value = tensor(next_id_++, CUDNN_DATA_INT32, out_);
    Descriptor convolution(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    convolution.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_INT32)
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
        .numbers(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {2})
        .numbers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {w.top, w.left})
        .numbers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, {w.bottom, w.right})
        .numbers(CUDNN_ATTR_CONVOLUTION_DILATIONS, {w.dilation_y, w.dilation_x})
        .numbers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {w.stride_y, w.stride_x});
    operations_.push_back(
        Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
            .parts(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                   {tensor(kImage, CUDNN_DATA_INT8, {w.images, w.channels, w.height, w.width})})
            .parts(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                   {tensor(kFilter, CUDNN_DATA_INT8, {filters, w.channels, w.rows, w.columns})})
            .parts(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, {value})
            .parts(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, {convolution.done()})
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.0f)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0f)
            .done());
    if (!mode.fused) {
      // Without this, cuDNN picks a slow engine, which also misreads the float alpha as an int.
      pointwise(CUDNN_POINTWISE_IDENTITY, {value}, true, CUDNN_DATA_INT32, CUDNN_DATA_INT32);
      return;
    }

    const std::vector<int64_t> channel = {1, filters, 1, 1}, scalar = {1, 1, 1, 1};
    value =
        pointwise(CUDNN_POINTWISE_MUL, {value, tensor(kScale, CUDNN_DATA_FLOAT, channel)}, false);
    value = pointwise(CUDNN_POINTWISE_ADD, {value, tensor(kBias, CUDNN_DATA_FLOAT, channel)},
                      !mode.residual && !mode.relu);
    if (mode.residual) {
      Descriptor other = tensor(kResidual, CUDNN_DATA_INT8, out_);
      other = pointwise(CUDNN_POINTWISE_SUB,
                        {other, tensor(kResidualZero, CUDNN_DATA_FLOAT, scalar)}, false);
      other = pointwise(CUDNN_POINTWISE_MUL,
                        {other, tensor(kResidualScale, CUDNN_DATA_FLOAT, scalar)}, false);
      value = pointwise(CUDNN_POINTWISE_ADD, {value, other}, !mode.relu);
    }
    if (mode.relu) pointwise(CUDNN_POINTWISE_RELU_FWD, {value}, true);
  }

  // The plan of the engine with this rank, or of the last one if there are fewer.
  Status plan(cudnnHandle_t handle, int rank, std::shared_ptr<Descriptor>* chosen) const {
    Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
        .parts(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_)
        .done();
    if (!graph.ok()) return composed("cuDNN refuses this convolution: " + graph.failure());
    for (auto heuristic : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      for (const Descriptor& engine : engines(graph, heuristic)) {
        Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
        plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
            .parts(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {engine})
            .done();
        int64_t workspace = 0;
        if (!plan.ok() ||
            CUDNN(cudnnBackendGetAttribute)(plan.get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                            CUDNN_TYPE_INT64, 1, nullptr, &workspace) ||
            workspace > kCudnnWorkspace)
          continue;
        *chosen = std::make_shared<Descriptor>(plan);
        if (rank-- == 0) return nullptr;
      }
    }
    return *chosen ? nullptr : "cuDNN has no engine for this convolution on this GPU";
  }

 private:
  static std::vector<Descriptor> engines(const Descriptor& graph, cudnnBackendHeurMode_t mode) {
    Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristics.parts(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {graph})
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
        .done();
    std::vector<Descriptor> found;
    std::vector<cudnnBackendDescriptor_t> raw;
    for (int i = 0; i < 24; ++i)
      raw.push_back(found.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).get());
    int64_t count = 0;
    if (!heuristics.ok() || CUDNN(cudnnBackendGetAttribute)(
                                heuristics.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                CUDNN_TYPE_BACKEND_DESCRIPTOR, raw.size(), &count, raw.data()))
      return {};
    found.erase(found.begin() + std::min<int64_t>(count, found.size()), found.end());
    return found;
  }

  // Extents are in cuDNN's order, NCHW, whatever the layout.
  Descriptor tensor(int64_t id, cudnnDataType_t type, std::vector<int64_t> e) const {
    Descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    return tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
        .numbers(CUDNN_ATTR_TENSOR_DIMENSIONS, e)
        .numbers(CUDNN_ATTR_TENSOR_STRIDES, {e[1] * e[2] * e[3], 1, e[3] * e[1], e[1]})
        .numbers(CUDNN_ATTR_TENSOR_UNIQUE_ID, {id})
        .numbers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {id == kResidualZero ? 4 : 16})
        .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, id >= kFirstVirtual)
        .done();
  }

  Descriptor pointwise(cudnnPointwiseMode_t mode, const std::vector<Descriptor>& inputs, bool last,
                       cudnnDataType_t math = CUDNN_DATA_FLOAT,
                       cudnnDataType_t stored = CUDNN_DATA_INT8) {
    Descriptor result = last ? tensor(kOut, stored, out_) : tensor(next_id_++, math, out_);
    Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    function.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
        .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, math);
    Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.parts(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, {function.done()})
        .parts(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, {inputs[0]})
        .parts(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, {result});
    if (inputs.size() > 1) operation.parts(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, {inputs[1]});
    operations_.push_back(operation.done());
    return result;
  }

  int64_t next_id_ = kFirstVirtual;
  std::vector<int64_t> out_;
  std::vector<Descriptor> operations_;
};

}  // namespace int8cuda
