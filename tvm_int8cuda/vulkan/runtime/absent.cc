// The device of a machine without Vulkan: it does not exist, and any use of it says why.
#include <tvm/ffi/reflection/registry.h>
#include <tvm/runtime/device_api.h>

#include <string>

namespace {
using namespace tvm;

struct Absent : runtime::DeviceAPI {
  std::string reason;

  explicit Absent(std::string why) : reason(why) {}
  void GetAttr(Device, runtime::DeviceAttrKind kind, ffi::Any* answer) final {
    if (kind != runtime::kExist) refuse();
    *answer = 0;
  }
  void SetDevice(Device) final { refuse(); }
  void* AllocDataSpace(Device, size_t, size_t, DLDataType) final { refuse(); }
  void FreeDataSpace(Device, void*) final {}
  void StreamSync(Device, TVMStreamHandle) final { refuse(); }
  [[noreturn]] void refuse() const { throw ffi::Error("Int8CudaError", reason, ""); }
};

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("int8cuda.vulkan.absent_device_api", [](std::string reason) {
    return static_cast<void*>(new Absent(reason));
  });
}
}  // namespace
