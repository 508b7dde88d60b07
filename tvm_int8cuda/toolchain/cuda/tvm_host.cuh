// The little that TVM's host code uses of tvm-ffi's C++ headers, which take nvcc seconds to read.
#pragma once
#include <cuda_runtime.h>
#include <tvm/ffi/c_api.h>

// Nothing in that code throws.
#define TVM_FFI_SAFE_CALL_BEGIN()
#define TVM_FFI_SAFE_CALL_END()

namespace int8cuda {

class HostDeviceGuard {
 public:
  // If this fails, so does the launch that follows it.
  explicit HostDeviceGuard(int device) : device_(device), before_(device) {
    cudaGetDevice(&before_);
    if (before_ != device_) cudaSetDevice(device_);
  }
  ~HostDeviceGuard() {
    if (before_ != device_) cudaSetDevice(before_);
  }

 private:
  int device_, before_;
};

}  // namespace int8cuda
