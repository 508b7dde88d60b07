// What a compiled Relax model carries besides kernels: its CUDA graphs, and a fast way in.
#pragma once
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <list>
#include <vector>

#include "../toolchain/cuda/index_fault.cuh"
#include "../toolchain/cuda/library.cuh"
#include "../toolchain/cuda/overflow_watch.cuh"
#include "timing.cuh"

namespace int8cuda {

namespace ffi = tvm::ffi;

template <class Result>
void check(Result result) {
  if (Status status = to_status(result)) TVM_FFI_THROW(RuntimeError) << status;
}

// TVM skips its CUDA device API when its compiler is absent, or when libcudart is only in a wheel.
static const bool kDeviceApiLoaded = [] {
  const std::string folder = folder_of("TVMBackendAllocWorkspace");
  return !folder.empty() && open_library("libcudart.so.13", "cu13") &&
         dlopen((folder + "/libtvm_runtime_cuda.so").c_str(), RTLD_NOW);
}();

class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check(cudaGetDevice(&before_));
    if (before_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceScope() {
    if (before_ != device_) cudaSetDevice(before_);
  }

 private:
  int device_, before_;
};

// Runs `work` with TVM's stream swapped, and turns what it throws into a status.
template <class Work>
Status on_stream(int device, cudaStream_t stream, Work&& work) {
  TVMFFIStreamHandle before;
  TVMFFIEnvSetStream(kDLCUDA, device, stream, &before);
  Status status = nullptr;
  try {
    work();
  } catch (const std::exception& error) {
    status = composed(error.what());
  }
  TVMFFIEnvSetStream(kDLCUDA, device, before, nullptr);
  return status;
}

// The graphs of one region of one model, by shape. It stands in for TVM's cache, which has no
// bound, pays for a capture on shapes that never return, and fails if another thread uses CUDA
// meanwhile.
class GraphCache {
 public:
  static constexpr size_t kMostShapes = 64;

  // Takes the VM, the region's closure, its arguments and, if it has symbols, their values.
  void operator()(ffi::PackedArgs args, ffi::Any* result) {
    static const auto invoke = ffi::Function::GetGlobalRequired("vm.builtin.invoke_closure");
    auto run = [&] {
      std::vector<ffi::AnyView> all = {args[0], args[1]};
      const auto inputs = args[2].cast<ffi::Array<ffi::Any>>();
      for (const ffi::Any& input : inputs) all.emplace_back(input);
      invoke.CallPacked(all.data(), all.size(), result);
    };
    if (device_ < 0) device_ = device_of(args[2].cast<ffi::Array<ffi::Any>>());
    DeviceScope scope(device_);
    const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device_));
    cudaStreamCaptureStatus capturing;
    check(cudaStreamIsCapturing(stream, &capturing));
    if (capturing != cudaStreamCaptureStatusNone) return run();

    const ffi::Shape shape = args.size() > 3 ? args[3].cast<ffi::Shape>() : no_shape_;
    auto entry = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& each) {
      return std::equal(shape.begin(), shape.end(), each.shape.begin(), each.shape.end());
    });
    if (entry == entries_.end()) {
      // A first run also sets kernels and libraries up, which a capture would not allow.
      run();
      entries_.push_front({shape});
      if (entries_.size() > kMostShapes) entries_.pop_back();
      return;
    }
    entries_.splice(entries_.begin(), entries_, entry);
    if (!entry->graph) {
      check(
          capture([&](cudaStream_t side) { return on_stream(device_, side, run); }, &entry->graph));
      entry->result = *result;
    }
    check(cudaGraphLaunch(entry->graph.get(), stream));
    *result = entry->result;
  }

 private:
  struct Entry {
    ffi::Shape shape;
    Graph graph;
    ffi::Any result;
  };

  static int device_of(const ffi::Array<ffi::Any>& inputs) {
    for (const ffi::Any& input : inputs)
      if (auto tensor = input.as<ffi::Tensor>()) return tensor->device().device_id;
    int current;
    check(cudaGetDevice(&current));
    return current;
  }

  std::list<Entry> entries_;  // the most recently used first
  ffi::Shape no_shape_ = ffi::Shape(std::vector<int64_t>{});
  int device_ = -1;
};

inline ffi::Function new_graph_cache() {
  return ffi::Function::FromPacked(
      [cache = std::make_shared<GraphCache>()](ffi::PackedArgs args, ffi::Any* result) {
        (*cache)(args, result);
      });
}

// The fast way in. It gives None if an argument needs a closer look, or an index was out of range.
// `largest` holds each input's largest shape; the VM checks the rest. All models on a device share
// memory pools, so a call on another stream than `last_stream` first waits for the device.
inline ffi::Function make_entry(ffi::Function main, int device, ffi::Array<ffi::Shape> largest,
                                int64_t last_stream) {
  const volatile IndexFault* fault = index_fault();
  if (!fault) check("out of pinned host memory");
  return ffi::Function::FromPacked([=](ffi::PackedArgs args, ffi::Any* result) {
    if (fault->table_rows) return;
    for (int i = 0; i < args.size(); ++i) {
      const auto tensor = args[i].as<ffi::Tensor>();
      const ffi::Shape limits = largest[i];
      if (!tensor || tensor->device().device_type != kDLCUDA ||
          tensor->device().device_id != device || !tensor->IsContiguous() ||
          tensor->byte_offset() || reinterpret_cast<uintptr_t>(tensor->data_ptr()) % 16 ||
          tensor->ndim() != limits.size())
        return;
      for (int axis = 0; axis < tensor->ndim(); ++axis)
        if (tensor->size(axis) < 1 || tensor->size(axis) > limits[axis]) return;
    }
    DeviceScope scope(device);
    const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device));
    if (auto& last = *reinterpret_cast<cudaStream_t*>(last_stream); last != stream) {
      cudaStreamCaptureStatus capturing;
      check(cudaStreamIsCapturing(stream, &capturing));
      if (capturing == cudaStreamCaptureStatusNone) check(cudaDeviceSynchronize()), last = stream;
    }
    main.CallPacked(args, result);
  });
}

// Gives the last index fault as (table rows, index), and clears it. No rows means no fault.
inline ffi::Shape take_index_fault() {
  const IndexFault fault = std::exchange(*index_fault(), {});
  return {fault.table_rows, fault.index};
}

inline void watch_overflow(int device) {
  DeviceScope scope(device);
  check(watch_for_overflow());
}

// Seconds for one call of a kernel's packed function.
inline double time_call(int device, ffi::Function function, ffi::Array<ffi::Any> arguments) {
  DeviceScope scope(device);
  std::vector<ffi::AnyView> views;
  for (const ffi::Any& argument : arguments) views.emplace_back(argument);
  ffi::Any result;
  auto call = [&] { function.CallPacked(views.data(), views.size(), &result); };
  double seconds;
  check(time_launches([&](cudaStream_t stream) { return on_stream(device, stream, call); },
                      &seconds));
  return seconds;
}

}  // namespace int8cuda

// Called by the VM as (vm, cache, closure, arguments[, shape]).
INT8CUDA_EXPORT int __tvm_ffi_int8cuda_run_graph(void*, const TVMFFIAny* values, int count,
                                                 TVMFFIAny* result) {
  TVMFFIAny rest[4] = {values[0]};
  std::copy(values + 2, values + count, rest + 1);
  return TVMFFIFunctionCall(values[1].v_obj, rest, count - 1, result);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(int8cuda_new_graph_cache, int8cuda::new_graph_cache);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(int8cuda_make_entry, int8cuda::make_entry);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(int8cuda_take_index_fault, int8cuda::take_index_fault);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(int8cuda_watch_overflow, int8cuda::watch_overflow);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(int8cuda_time_call, int8cuda::time_call);
