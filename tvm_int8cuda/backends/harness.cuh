// Runs a launcher on host data, with poisoned and fenced outputs, and times it.
#pragma once
#include <algorithm>
#include <vector>

#include "../runtime/executor/timing.cuh"

namespace int8cuda {

class DeviceBuffers {
 public:
  static constexpr int64_t kFence = 256;
  static constexpr uint8_t kPoison = 0xFB;  // a NaN in no format, but far from any result

  ~DeviceBuffers() {
    for (auto [base, bytes] : held_) cudaFree(base);
  }

  Status add(void** buffer, int64_t bytes) {
    uint8_t* base;
    INT8CUDA_TRY(cudaMalloc(&base, bytes + 2 * kFence));
    held_.push_back({base, bytes});
    *buffer = base + kFence;
    return to_status(cudaMemset(base, kPoison, bytes + 2 * kFence));
  }

  Status check_fences() const {
    for (auto [base, bytes] : held_) {
      for (const uint8_t* fence : {base, base + kFence + bytes}) {
        uint8_t seen[kFence];
        INT8CUDA_TRY(cudaMemcpy(seen, fence, kFence, cudaMemcpyDeviceToHost));
        if (std::count(seen, seen + kFence, kPoison) != kFence) return "it wrote outside a buffer";
      }
    }
    return nullptr;
  }

 private:
  std::vector<std::pair<uint8_t*, int64_t>> held_;
};

}  // namespace int8cuda

// `bytes` is negative for an output, and 0 for an absent operand. `seconds` may be null.
INT8CUDA_EXPORT Status int8cuda_measure(Launcher* launcher, int64_t count, void* const* host,
                                        const int64_t* bytes, const int64_t* sizes,
                                        int64_t workspace_bytes, double* seconds) {
  using namespace int8cuda;
  DeviceBuffers buffers;
  std::vector<void*> tensors(count);
  void* workspace;
  INT8CUDA_TRY(buffers.add(&workspace, workspace_bytes));
  for (int64_t i = 0; i < count; ++i) {
    if (bytes[i] != 0) INT8CUDA_TRY(buffers.add(&tensors[i], std::abs(bytes[i])));
    if (bytes[i] > 0)
      INT8CUDA_TRY(cudaMemcpy(tensors[i], host[i], bytes[i], cudaMemcpyHostToDevice));
  }
  auto launch = [&](cudaStream_t stream) {
    return launcher(tensors.data(), sizes, workspace, stream);
  };
  INT8CUDA_TRY(cudaDeviceSynchronize());
  INT8CUDA_TRY(launch(nullptr));
  INT8CUDA_TRY(cudaDeviceSynchronize());
  if (seconds) INT8CUDA_TRY(time_launches(launch, seconds));
  for (int64_t i = 0; i < count; ++i)
    if (bytes[i] < 0)
      INT8CUDA_TRY(cudaMemcpy(host[i], tensors[i], -bytes[i], cudaMemcpyDeviceToHost));
  return buffers.check_fences();
}
