// What TVM's VM needs to run our modules: its CUDA device API, a cache of CUDA graphs, and a check
// for faults.
#pragma once
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <cstdio>
#include <list>
#include <vector>

#include "../../runtime/executor/fault_check.cuh"
#include "../../toolchain/cuda/device_scope.cuh"
#include "../../toolchain/cuda/library.cuh"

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

inline void find_tensors(const ffi::Any& value, std::vector<ffi::Tensor>* found) {
  if (const auto tensor = value.as<ffi::Tensor>()) found->push_back(*tensor);
  if (const auto tuple = value.as<ffi::Array<ffi::Any>>())
    for (const ffi::Any& each : *tuple) find_tensors(each, found);
}

// The faults of one function in one VM. It is called with the parameters before the kernels, and
// after them with the result, the part of that which no kernel wrote, and whether fp16 can
// overflow.
class VmFaults {
 public:
  void operator()(ffi::PackedArgs args) {
    std::vector<ffi::Tensor> tensors, unwritten;
    find_tensors(args[0], &tensors);
    if (args.size() == 1) return begin(tensors);
    fault_of_this_call = nullptr;
    find_tensors(args[1], &unwritten);
    std::vector<Spoiled> outputs;
    bool waits = false;
    for (const ffi::Tensor& x : tensors) {
      const auto is_x = [&](const ffi::Tensor& each) { return each.data_ptr() == x.data_ptr(); };
      if (std::any_of(unwritten.begin(), unwritten.end(), is_x)) continue;
      const DLDataType type = x.dtype();
      const bool has_nan = type.code == kDLFloat || type.code == kDLBfloat;
      uint64_t pattern = has_nan ? ~0ul : 0;
      for (int end = type.bits; type.code == kDLInt && end <= 64; end += type.bits)
        pattern |= 1ul << (end - 1);
      outputs.push_back({x.data_ptr(), x.numel() * ceil_div<int>(type.bits, 8), pattern});
      waits |= !has_nan;
    }
    if (outputs.empty()) outputs.emplace_back();  // the check also clears the flag
    DeviceScope scope(device_);
    const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device_));
    check(enqueue_fault_check(state_, args[2].cast<int>(), outputs.data(), outputs.size(), stream));
    cudaStreamCaptureStatus capturing;
    check(cudaStreamIsCapturing(stream, &capturing));
    if (!waits || capturing) return;
    check(cudaStreamSynchronize(stream));
    if (Fault fault; state_.take(&fault)) check(composed(describe(fault)));
  }

 private:
  void begin(const std::vector<ffi::Tensor>& parameters) {
    if (!state_.on_gpu) {
      check(cudaGetDevice(&device_));
      for (const ffi::Tensor& each : parameters)
        if (each.device().device_type == kDLCUDA) device_ = each.device().device_id;
      const DeviceScope scope(device_);
      const RelaxedCapture relaxed;
      check(state_.create());
    }
    if (Fault fault; state_.take(&fault))
      fprintf(stderr, "int8cuda: an earlier call gave NaN, as %s\n", describe(fault).c_str());
    fault_of_this_call = state_.on_gpu;
  }

  FaultState state_;
  int device_;
};

inline ffi::Function new_faults() {
  return ffi::Function::FromPacked([faults = std::make_shared<VmFaults>()](
                                       ffi::PackedArgs args, ffi::Any*) { (*faults)(args); });
}

}  // namespace int8cuda

// Calls its first argument, which is from new_faults, with the rest.
INT8CUDA_EXPORT int __tvm_ffi_int8cuda_watch_faults(void*, const TVMFFIAny* values, int count,
                                                    TVMFFIAny* result) {
  return TVMFFIFunctionCall(values[0].v_obj, const_cast<TVMFFIAny*>(values + 1), count - 1, result);
}

// Called by the VM as (vm, cache, closure, arguments[, shape]).
INT8CUDA_EXPORT int __tvm_ffi_int8cuda_run_graph(void*, const TVMFFIAny* values, int count,
                                                 TVMFFIAny* result) {
  TVMFFIAny rest[4] = {values[0]};
  std::copy(values + 2, values + count, rest + 1);
  return TVMFFIFunctionCall(values[1].v_obj, rest, count - 1, result);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(int8cuda_new_graph_cache, int8cuda::new_graph_cache);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(int8cuda_new_faults, int8cuda::new_faults);
