// cuDNN's library, and its one handle for each device.
#pragma once
#include <cudnn.h>

#include <mutex>

#include "../../toolchain/cuda/library.cuh"

namespace int8cuda {

inline void* cudnn_library() {
  static void* library = open_library("libcudnn.so.9", "cudnn");
  return library;
}

#define CUDNN(function) INT8CUDA_CALL(cudnn_library(), function)

inline Status checked(cudnnStatus_t error) {
  if (!error) return nullptr;
  return composed(std::string("cuDNN failed: ") + CUDNN(cudnnGetErrorString)(error));
}

// All kernels share the handle. Hold the mutex while using it or any plan.
inline std::mutex cudnn_mutex;
inline Status cudnn_handle(int device, cudnnHandle_t* handle) {
  static cudnnHandle_t handles[kMaxDevices];
  if (!cudnn_library()) return "libcudnn.so.9 was not found. Run: pip install nvidia-cudnn-cu13";
  if (!handles[device] && CUDNN(cudnnCreate)(&handles[device])) return "cuDNN did not start";
  return *handle = handles[device], nullptr;
}

}  // namespace int8cuda
