// Makes a GPU current until the end of a block.
#pragma once
#include <cuda_runtime.h>

namespace int8cuda {

class DeviceScope {
 public:
  // If this fails, so does the launch that follows it.
  explicit DeviceScope(int device) : device_(device), before_(device) {
    cudaGetDevice(&before_);
    if (before_ != device_) cudaSetDevice(device_);
  }
  ~DeviceScope() {
    if (before_ != device_) cudaSetDevice(before_);
  }

 private:
  int device_, before_;
};

}  // namespace int8cuda
