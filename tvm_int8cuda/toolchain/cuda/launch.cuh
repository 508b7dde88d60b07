// The launcher ABI, and launching with programmatic dependent launch.
#pragma once
#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "fault.cuh"

// Null on success, else a message that outlives the call.
using Status = const char*;
using Launcher = Status(void* const* tensors, const int64_t* sizes, void* workspace, void* stream);

#define INT8CUDA_EXPORT extern "C" __attribute__((visibility("default")))

#define INT8CUDA_TRY(expression) \
  if (Status status = int8cuda::to_status(expression)) return status

// Before its include, a kernel's source defines `Arguments`, with a member for each of the
// problem's slots and sizes: see backends/source.py. An absent operand is null.
#define INT8CUDA_LAUNCHER(name, StreamType, ...)                                           \
  INT8CUDA_EXPORT Status name(void* const* tensors, const int64_t* sizes, void* workspace, \
                              void* stream) {                                              \
    return __VA_ARGS__(Arguments::from(tensors, sizes), workspace,                         \
                       StreamType(static_cast<cudaStream_t>(stream)));                     \
  }

namespace int8cuda {

inline Status to_status(Status status) { return status; }
inline Status to_status(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Lets the next kernel start its prologue, then waits for the results of all earlier ones.
// Before this, a kernel may read constants only, and write nothing to global memory.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A barrier among `threads` threads of the block. Barrier 0 is __syncthreads().
__device__ inline void sync_group(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

constexpr int kMaxDevices = 64;

// All that a recordable kernel's launcher gets. No call of CUDA or of a library takes it, so the
// launcher compiles only if all of its work goes through Launch.
struct Stream {
  Stream(cudaStream_t raw) : raw(raw) {}
  cudaStream_t raw;
};

// While a thread has one, its launches go there and not to the GPU: see runtime/executor/.
struct Recorder {
  // The size of each argument is in `bytes`, which ends with a zero.
  virtual void add(const cudaLaunchConfig_t& config, void* kernel, void** arguments,
                   const size_t* bytes) = 0;
};
inline thread_local Recorder* recorder = nullptr;

template <class... Parameters, class... Given>
cudaError_t enqueue(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                    const Given&... given) {
  // A tensor may be empty, and CUDA refuses a grid of no blocks.
  const dim3 grid = config->gridDim, block = config->blockDim;
  if (!(grid.x && grid.y && grid.z && block.x && block.y && block.z)) return cudaSuccess;
  return [&](Parameters... values) {
    void *function = reinterpret_cast<void*>(kernel), *arguments[] = {&values..., nullptr};
    if (!recorder) return cudaLaunchKernelExC(config, function, arguments);
    const size_t bytes[] = {sizeof(Parameters)..., 0};
    recorder->add(*config, function, arguments, bytes);
    return cudaSuccess;
  }(given...);
}

namespace {

// kDeclaredBytes is Kernel.shared_bytes in backends/base.py, which allows a little for padding.
template <auto Kernel, int kThreads, int kSharedBytes = 0, int kDeclaredBytes = 0, int kCluster = 1>
struct Launch {
  static_assert(kSharedBytes <= kDeclaredBytes && kDeclaredBytes <= kSharedBytes + 256,
                "Kernel.shared_bytes is not what this kernel needs");
  static_assert(kThreads % 32 == 0 && kThreads <= 1024, "a block is up to 32 whole warps");
  static_assert(kSharedBytes <= INT8CUDA_SHARED_BYTES, "this GPU has too little shared memory");
  static_assert(kCluster == 1 || INT8CUDA_ARCH >= 90, "clusters need sm_90");

  // Sets the kernel up, once for each device, and says how many blocks the GPU holds at a time.
  static Status prepare(int* resident) {
    static std::atomic<int> known[kMaxDevices];
    int device, sms, per_sm;
    INT8CUDA_TRY(cudaGetDevice(&device));
    if ((*resident = known[device % kMaxDevices])) return nullptr;
    INT8CUDA_TRY(
        cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
#if INT8CUDA_ARCH >= 90
    // Two kernels overlap on an SM only if they split its L1 the same way.
    INT8CUDA_TRY(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      cudaSharedmemCarveoutMaxShared));
#endif
    INT8CUDA_TRY(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
    INT8CUDA_TRY(
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, Kernel, kThreads, kSharedBytes));
    *resident = sms * per_sm;
    if constexpr (kCluster > 1) {  // a cluster lies in one GPC, which can leave SMs over
      cudaLaunchAttribute shape = {cudaLaunchAttributeClusterDimension};
      shape.val.clusterDim = {kCluster, 1, 1};
      const cudaLaunchConfig_t config = {dim3(kCluster), dim3(kThreads), kSharedBytes,
                                         nullptr,        &shape,         1};
      int clusters;
      INT8CUDA_TRY(cudaOccupancyMaxActiveClusters(&clusters, Kernel, &config));
      *resident = clusters * kCluster;
    }
    if (*resident == 0) return "the kernel does not fit on this GPU";
    known[device % kMaxDevices] = *resident;
    return nullptr;
  }

  // The blocks of a cooperative grid are resident together, so they may wait for one another.
  template <bool kCooperative = false, class... Parameters>
  static Status run(int64_t blocks, Stream stream, const Parameters&... arguments) {
    int resident;
    INT8CUDA_TRY(prepare(&resident));
    if (!current_fault()) return "out of pinned host memory";
    cudaLaunchAttribute attributes[3] = {};
    cudaLaunchConfig_t config = {dim3(blocks), dim3(kThreads), kSharedBytes,
                                 stream.raw,   attributes,     0};
#if INT8CUDA_ARCH >= 90
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {kCluster, 1, 1};
    config.numAttrs = kCluster > 1 ? 2 : 1;
#endif
    if constexpr (kCooperative) {
      attributes[config.numAttrs].id = cudaLaunchAttributeCooperative;
      attributes[config.numAttrs++].val.cooperative = 1;
    }
    return to_status(enqueue(&config, Kernel, arguments...));
  }
};

}  // namespace
}  // namespace int8cuda
