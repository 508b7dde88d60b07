// From the tensors of c/int8cuda.h to a request.
#pragma once
#include <utility>
#include <vector>

#include "shapes.cuh"

namespace int8cuda {

// Gives what `find_sizes` does.
inline Status sizes_for(const Model& model, const Int8CudaTensor* inputs,
                        std::vector<int64_t>* sizes) {
  std::vector<int64_t> shapes;
  for (int i = 0; i < model.tensors; ++i) {
    const int rank = i < model.inputs ? inputs[i].rank : model.infos[i].rank;
    if (rank < 0 || rank > INT8CUDA_MAX_RANK)
      return composed("the rank of '" + std::string(model.infos[i].name) + "' is " +
                      std::to_string(rank) + ", and must be from 0 to INT8CUDA_MAX_RANK.");
    if (i >= model.inputs) continue;
    shapes.push_back(rank);
    shapes.insert(shapes.end(), inputs[i].shape, inputs[i].shape + rank);
  }
  sizes->resize(model.symbols + model.tensors * INT8CUDA_MAX_RANK);
  return find_sizes(model, shapes.data(), sizes->data());
}

inline Status set_output_shapes(const Model& model, const Int8CudaTensor* inputs,
                                Int8CudaTensor* outputs) {
  std::vector<int64_t> sizes;
  INT8CUDA_TRY(sizes_for(model, inputs, &sizes));
  const int64_t* next = &sizes[model.symbols];
  for (int i = model.inputs; i < model.tensors; ++i, next += outputs++->rank)
    std::copy_n(next, outputs->rank = model.infos[i].rank, outputs->shape);
  return nullptr;
}

// Appends Int8CudaRequest::rest, with the sizes in bytes.
inline Status describe_call(const Model& model, const Int8CudaTensor* inputs,
                            const Int8CudaTensor* outputs, std::vector<int64_t>* request) {
  std::vector<int64_t> sizes, host_bytes;
  INT8CUDA_TRY(sizes_for(model, inputs, &sizes));
  const int64_t* wanted = &sizes[model.symbols];
  request->insert(request->end(), &std::as_const(sizes)[0], wanted);
  for (int i = 0; i < model.tensors; ++i) {
    const Int8CudaInfo& info = model.infos[i];
    const Int8CudaTensor& tensor = i < model.inputs ? inputs[i] : outputs[i - model.inputs];
    const auto refusal = [&](const std::string& why) {
      return composed((i < model.inputs ? "input '" : "output '") + (info.name + ("' " + why)));
    };
    if (i >= model.inputs) {
      if (tensor.rank != info.rank || !std::equal(wanted, wanted + info.rank, tensor.shape))
        return refusal("must have the shape " + shape_text(wanted, info.rank) +
                       ". Call int8cuda_output_shapes.");
      wanted += info.rank;
    }
    int64_t bytes = info.element_bytes;
    for (int axis = 0; axis < info.rank; ++axis) bytes *= tensor.shape[axis];
    const auto address = reinterpret_cast<int64_t>(tensor.data);
    if (bytes && !address) return refusal("has no data. Give the address of its memory.");
    if (!tensor.on_host && address % 16) return refusal("must be aligned to 16 bytes.");
    request->push_back(address), host_bytes.push_back(tensor.on_host ? bytes : 0);
  }
  request->insert(request->end(), host_bytes.begin(), host_bytes.end());
  return nullptr;
}

}  // namespace int8cuda
