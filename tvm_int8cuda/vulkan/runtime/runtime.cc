// What TVM asks of a device: its DeviceAPI, a timer, and a loader of modules.
#include <tvm/ffi/reflection/registry.h>
#include <tvm/runtime/device_api.h>
#define TVM_RUNTIME_TENSOR_H_  // timer.h does not use it, and it includes a header that the wheel
                               // lacks
#include <tvm/runtime/timer.h>

#include "gpu.h"
#include "shaders.h"

namespace int8cuda::vulkan {
namespace {
using tvm::Device;
namespace runtime = tvm::runtime;

// A tensor's data is the address of its Buffer.
struct Api : runtime::DeviceAPI {
  void SetDevice(Device device) final {
    if (device.device_id != 0)
      fail("only the machine's best Vulkan device can be used, and its index is 0. Pass 0.");
  }

  void GetAttr(Device device, runtime::DeviceAttrKind kind, ffi::Any* answer) final {
    if (kind == runtime::kExist) {
      *answer = int(device.device_id == 0 && Gpu::if_any().device);
      return;
    }
    SetDevice(device);
    const auto& about = Gpu::get().properties;
    if (kind == runtime::kDeviceName) *answer = ffi::String(about.deviceName);
    if (kind == runtime::kMaxThreadsPerBlock) *answer = about.limits.maxComputeWorkGroupInvocations;
    if (kind == runtime::kMaxSharedMemoryPerBlock)
      *answer = about.limits.maxComputeSharedMemorySize;
    if (kind == runtime::kWarpSize) *answer = 1;  // so that TVM writes no subgroup shuffles
  }

  void* AllocDataSpace(Device device, size_t bytes, size_t, DLDataType) final {
    SetDevice(device);
    return new Buffer(Gpu::get().allocate(bytes, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT));
  }

  void FreeDataSpace(Device, void* data) final {
    std::unique_ptr<Buffer> buffer(static_cast<Buffer*>(data));
    Gpu::get().release(*buffer);
  }

  void StreamSync(Device, TVMStreamHandle) final { Gpu::get().wait(); }

  void CopyDataFromTo(const void* from, size_t from_at, void* to, size_t to_at, size_t bytes,
                      Device source, Device sink, DLDataType, TVMStreamHandle) final {
    if (!bytes) return;
    auto buffer = [](const void* data) { return *static_cast<const Buffer*>(data); };
    if (source.device_type != kDLVulkan)
      Gpu::get().upload(static_cast<const char*>(from) + from_at, buffer(to), to_at, bytes);
    else if (sink.device_type != kDLVulkan)
      Gpu::get().download(buffer(from), from_at, static_cast<char*>(to) + to_at, bytes);
    else
      Gpu::get().copy(buffer(from), from_at, buffer(to), to_at, bytes);
  }
};

class Timer : public runtime::TimerNode {
 public:
  Timer() {
    VkQueryPoolCreateInfo two{VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, nullptr, 0,
                              VK_QUERY_TYPE_TIMESTAMP, 2};
    VK_CALL(vkCreateQueryPool, gpu_.device, &two, nullptr, &stamps_);
  }
  ~Timer() {
    gpu_.wait_quietly();
    vkDestroyQueryPool(gpu_.device, stamps_, nullptr);
  }
  void Start() final { stamp(0); }
  void Stop() final { stamp(1); }
  int64_t SyncAndGetElapsedNanos() final {
    gpu_.wait();
    uint64_t ticks[2];
    VK_CALL(vkGetQueryPoolResults, gpu_.device, stamps_, 0, 2, sizeof ticks, ticks, sizeof *ticks,
            VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
    return (ticks[1] - ticks[0]) * double(gpu_.properties.limits.timestampPeriod);
  }
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("int8cuda.VulkanTimer", Timer, runtime::TimerNode);

 private:
  Gpu& gpu_ = Gpu::get();
  VkQueryPool stamps_;

  void stamp(int which) {
    Lock lock(gpu_.mutex);
    vkCmdResetQueryPool(gpu_.record(), stamps_, which, 1);
    vkCmdWriteTimestamp(gpu_.record(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps_, which);
  }
};

bool supports(std::string property) {
  for (const Feature& feature : features(Gpu::get()))
    if (property == std::string("supports_") + feature.name) return feature.is_there;
  return false;
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<Timer>();
  ffi::reflection::GlobalDef()
      .def("int8cuda.vulkan.device_api", [] { return static_cast<void*>(new Api); })
      .def("int8cuda.vulkan.supports", supports)
      .def("int8cuda.vulkan.load_module",
           [](ffi::Bytes bytes) { return ffi::Module(ffi::make_object<Shaders>(bytes)); })
      .def("runtime.timer.vulkan",
           [](Device) { return runtime::Timer(ffi::make_object<Timer>()); });
}
}  // namespace
}  // namespace int8cuda::vulkan
