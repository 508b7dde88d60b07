// Int8 convolutions on cuDNN. It takes signed bytes and pads with 0, so any other image is first
// staged: shifted, padded with its zero point, and widened to the packed filter's channels.
#pragma once
#include <cstring>
#include <map>
#include <mutex>

#include "../include/epilogue_pass.cuh"
#include "../include/repack.cuh"
#include "../include/stage_image.cuh"
#include "plan.cuh"

namespace int8cuda {

// Whether cuDNN has an engine on this GPU. It only plans, so one build serves every problem.
inline Status probe_cudnn(const Arguments& arguments, int multiple, bool stage,
                          const CudnnMode& mode) {
  const Product p = Product::of<true>(arguments);
  const int channels = ceil_div(p.window.channels, multiple) * multiple;
  std::lock_guard<std::mutex> lock(cudnn_mutex);
  cudnnHandle_t handle;
  std::shared_ptr<Descriptor> plan;
  INT8CUDA_TRY(cudnn_handle(0, &handle));
  const Window w = stage ? staged_window(p.window, channels) : p.window;
  return CudnnGraph(w, ceil_div(p.n, multiple) * multiple, mode).plan(handle, 0, &plan);
}

template <class C>
Status conv_cudnn(const Arguments& arguments, void* workspace, cudaStream_t stream) {
  const Product p = Product::of<true>(arguments);
  constexpr bool kStage = C::kStagedChannels > 0;
  static_assert(kStage || !C::kShift, "an unsigned image is shifted as it is staged");
  static_assert(!(C::kFused && C::kPass), "the epilogue runs once");
  const int channels = ceil_div(p.window.channels, C::kMultiple) * C::kMultiple;
  const int filters = ceil_div(p.n, C::kMultiple) * C::kMultiple;
  const Window w = kStage ? staged_window(p.window, channels) : p.window;
  // The packed operand holds the filters' sums, then the widened filters if they differ.
  const int* filter_sums = static_cast<const int*>(arguments.packed);
  const void* filter = C::kWiden ? (const void*)(filter_sums + filters) : p.b;

  BumpAllocator allocator(workspace);
  void* scratch = allocator.take<uint8_t>(kCudnnWorkspace);
  void* out = C::kPass ? allocator.take<int>(int64_t(p.m) * filters) : p.out;
  const void* image = p.a;
  if constexpr (kStage) {
    uint32_t* staged =
        allocator.take<uint32_t>(int64_t(w.images) * w.height * w.width * channels / 4);
    INT8CUDA_TRY((stage_image<C::kStagedChannels, C::kShift>(p, staged, stream)));
    image = staged;
  }

  std::vector<int64_t> ids = {kImage, kFilter, kOut};
  std::vector<const void*> pointers = {image, filter, out};
  if constexpr (C::kFused) {
    ids.insert(ids.end(), {kScale, kBias}), pointers.insert(pointers.end(), {p.scale, p.bias});
    if constexpr (C::Epilogue::kResidual) {
      ids.insert(ids.end(), {kResidual, kResidualScale, kResidualZero});
      pointers.insert(pointers.end(), {p.residual, p.scalars, p.scalars + 1});
    }
  }
  {
    static auto& plans = *new std::map<std::vector<int>, std::shared_ptr<Descriptor>>;
    std::lock_guard<std::mutex> lock(cudnn_mutex);
    int device;
    cudnnHandle_t handle;
    INT8CUDA_TRY(cudaGetDevice(&device));
    INT8CUDA_TRY(cudnn_handle(device, &handle));
    std::vector<int> key(sizeof(Window) / sizeof(int));
    memcpy(key.data(), &p.window, sizeof(Window));
    key.insert(key.end(), {p.n, device});
    std::shared_ptr<Descriptor>& plan = plans[key];
    if (!plan) {
      const CudnnMode mode{C::kFused, C::Epilogue::kResidual, C::kRelu};
      INT8CUDA_TRY(CudnnGraph(w, filters, mode).plan(handle, C::kRank, &plan));
    }
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.numbers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
        .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers)
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, scratch)
        .done();
    INT8CUDA_TRY(checked(CUDNN(cudnnSetStream)(handle, stream)));
    INT8CUDA_TRY(checked(CUDNN(cudnnBackendExecute)(handle, plan->get(), pack.get())));
  }
  if constexpr (C::kPass) {
    return epilogue_pass<typename C::Epilogue, C::kVector>(
        p, (int*)out, filters, {C::kShift ? filter_sums : nullptr}, stream);
  }
  return nullptr;
}

}  // namespace int8cuda
