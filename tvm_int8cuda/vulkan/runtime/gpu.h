// The one Vulkan device that we use, with one queue and one command buffer, sent at each wait.
#pragma once
#include <tvm/ffi/error.h>
#include <vulkan/vulkan_core.h>

#include <cstring>
#include <mutex>
#include <string>
#include <vector>

namespace int8cuda::vulkan {

using Lock = std::lock_guard<std::recursive_mutex>;

[[noreturn]] inline void fail(const std::string& message) {
  throw tvm::ffi::Error("Int8CudaError", message, "");
}

inline void check(VkResult result, const char* what) {
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY)
    fail("the Vulkan device has no memory left. Free some, or compile for smaller shapes.");
  if (result != VK_SUCCESS)
    fail(std::string(what) + " failed with the Vulkan error " + std::to_string(result) +
         ". Update the driver, or report it.");
}

#define VK_CALL(function, ...) ::int8cuda::vulkan::check(function(__VA_ARGS__), #function)

// For the calls that give first a count and then the items.
template <class Item, class Function, class... Arguments>
std::vector<Item> listed(Function function, Arguments... arguments) {
  uint32_t count = 0;
  function(arguments..., &count, nullptr);
  std::vector<Item> items(count);
  function(arguments..., &count, items.data());
  return items;
}

struct Buffer {
  VkBuffer buffer{};
  VkDeviceMemory memory{};
  size_t bytes{};
};

class Gpu {
 public:
  std::recursive_mutex mutex;  // guards the queue, the command buffer and the staging buffer
  VkDevice device{};           // null if the machine has none
  VkPhysicalDevicePushDescriptorPropertiesKHR pushing{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PUSH_DESCRIPTOR_PROPERTIES_KHR};
  VkPhysicalDeviceProperties properties{};
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
  VkPhysicalDeviceFeatures2 v10{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};
  PFN_vkCmdPushDescriptorSetKHR push_descriptors{};

  // Never destroyed, as tensors may outlive static destructors.
  static Gpu& if_any() {
    static Gpu* only = new Gpu;
    return *only;
  }

  static Gpu& get() {
    if (!if_any().device)
      fail(
          "no device with Vulkan 1.2 and VK_KHR_push_descriptor was found. Install your GPU's "
          "Vulkan driver. On Debian and Ubuntu, `apt install mesa-vulkan-drivers` has those for "
          "AMD and Intel, and a software device.");
    return if_any();
  }

  VkCommandBuffer record() {
    VkCommandBufferBeginInfo once{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, nullptr,
                                  VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    if (!recording_) VK_CALL(vkBeginCommandBuffer, commands_, &once);
    recording_ = true;
    return commands_;
  }

  // What follows sees all that the last command wrote.
  void end_command() {
    VkMemoryBarrier all{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_MEMORY_WRITE_BIT,
                        VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT};
    auto stages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    vkCmdPipelineBarrier(record(), stages, stages | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &all, 0,
                         nullptr, 0, nullptr);
    if (++unsent_ >= kMostUnsent) wait();
  }

  void wait() {
    Lock lock(mutex);
    if (!recording_) return;
    recording_ = false;
    unsent_ = 0;
    VK_CALL(vkEndCommandBuffer, commands_);
    VkSubmitInfo work{VK_STRUCTURE_TYPE_SUBMIT_INFO, nullptr, 0, nullptr, nullptr, 1, &commands_};
    VK_CALL(vkQueueSubmit, queue_, 1, &work, VK_NULL_HANDLE);
    VK_CALL(vkQueueWaitIdle, queue_);
  }

  // Before something that commands may use is destroyed. A lost device fails the next call too.
  void wait_quietly() noexcept {
    try {
      wait();
    } catch (const tvm::ffi::Error&) {
    }
  }

  Buffer allocate(size_t bytes, VkMemoryPropertyFlags needed, VkMemoryPropertyFlags liked = 0) {
    Buffer made{{}, {}, (bytes | 15) + 1};  // never empty, and whole words
    VkBufferCreateInfo about{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, nullptr, 0, made.bytes,
                             VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                 VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VK_CALL(vkCreateBuffer, device, &about, nullptr, &made.buffer);
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(device, made.buffer, &needs);
    VkMemoryAllocateInfo memory{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, nullptr, needs.size,
                                memory_type(needs.memoryTypeBits, needed, liked)};
    VkResult result = vkAllocateMemory(device, &memory, nullptr, &made.memory);
    if (result != VK_SUCCESS) vkDestroyBuffer(device, made.buffer, nullptr);
    check(result, "vkAllocateMemory");
    VK_CALL(vkBindBufferMemory, device, made.buffer, made.memory, 0);
    return made;
  }

  void release(Buffer& old) {
    wait_quietly();
    vkDestroyBuffer(device, old.buffer, nullptr);
    vkFreeMemory(device, old.memory, nullptr);
    old = {};
  }

  void copy(const Buffer& from, size_t from_at, const Buffer& to, size_t to_at, size_t bytes) {
    Lock lock(mutex);
    VkBufferCopy region{from_at, to_at, bytes};
    vkCmdCopyBuffer(record(), from.buffer, to.buffer, 1, &region);
    end_command();
  }

  void upload(const char* from, const Buffer& to, size_t at, size_t bytes) {
    Lock lock(mutex);
    std::memcpy(stage(bytes), from, bytes);
    copy(staging_, 0, to, at, bytes);
    wait();
  }

  void download(const Buffer& from, size_t at, char* to, size_t bytes) {
    Lock lock(mutex);
    void* staged = stage(bytes);
    copy(from, at, staging_, 0, bytes);
    wait();
    std::memcpy(to, staged, bytes);
  }

 private:
  static constexpr int kMostUnsent = 4096;  // or a program that never waits would fill its memory
  static constexpr const char* kExtension = VK_KHR_PUSH_DESCRIPTOR_EXTENSION_NAME;

  VkPhysicalDevice physical_{};
  VkQueue queue_{};
  VkCommandBuffer commands_{};
  bool recording_ = false;
  int unsent_ = 0;
  Buffer staging_;
  void* mapped_{};

  Gpu() {
    VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
    application.apiVersion = VK_API_VERSION_1_3;
    VkInstanceCreateInfo about{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, nullptr, 0, &application};
    VkInstance instance;
    if (vkCreateInstance(&about, nullptr, &instance) != VK_SUCCESS) return;
    int best = 0;
    for (auto each : listed<VkPhysicalDevice>(vkEnumeratePhysicalDevices, instance))
      if (int found = merit(each); found > best) physical_ = each, best = found;
    if (physical_) open();
  }

  // 0 for a device that we cannot use.
  static int merit(VkPhysicalDevice candidate) {
    VkPhysicalDeviceProperties about;
    vkGetPhysicalDeviceProperties(candidate, &about);
    bool pushes = false;
    for (auto& each :
         listed<VkExtensionProperties>(vkEnumerateDeviceExtensionProperties, candidate, nullptr))
      pushes |= std::strcmp(each.extensionName, kExtension) == 0;
    if (!pushes || about.apiVersion < VK_API_VERSION_1_2 || compute_family(candidate) < 0) return 0;
    if (about.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return 3;
    return about.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ? 1 : 2;
  }

  static int compute_family(VkPhysicalDevice candidate) {
    auto all = listed<VkQueueFamilyProperties>(vkGetPhysicalDeviceQueueFamilyProperties, candidate);
    for (size_t i = 0; i < all.size(); ++i)
      if (all[i].queueFlags & VK_QUEUE_COMPUTE_BIT) return i;
    return -1;
  }

  void open() {
    VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &pushing};
    vkGetPhysicalDeviceProperties2(physical_, &all);
    properties = all.properties;
    if (properties.apiVersion >= VK_API_VERSION_1_3) v12.pNext = &v13;
    vkGetPhysicalDeviceFeatures2(physical_, &v10);
    // We enable all that it has, less the bounds checks, which cost time.
    v10.features.robustBufferAccess = v13.robustImageAccess = VK_FALSE;

    uint32_t family = compute_family(physical_);
    float priority = 1;
    VkDeviceQueueCreateInfo queue{
        VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, family, 1, &priority};
    VkDeviceCreateInfo wanted{
        VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &v10, 0, 1, &queue, 0, nullptr, 1, &kExtension};
    VK_CALL(vkCreateDevice, physical_, &wanted, nullptr, &device);
    vkGetDeviceQueue(device, family, 0, &queue_);
    push_descriptors =
        PFN_vkCmdPushDescriptorSetKHR(vkGetDeviceProcAddr(device, "vkCmdPushDescriptorSetKHR"));

    VkCommandPoolCreateInfo resettable{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, nullptr,
                                       VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, family};
    VkCommandPool pool;
    VK_CALL(vkCreateCommandPool, device, &resettable, nullptr, &pool);
    VkCommandBufferAllocateInfo primary{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr,
                                        pool, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    VK_CALL(vkAllocateCommandBuffers, device, &primary, &commands_);
  }

  uint32_t memory_type(uint32_t allowed, VkMemoryPropertyFlags needed,
                       VkMemoryPropertyFlags liked) const {
    VkPhysicalDeviceMemoryProperties all;
    vkGetPhysicalDeviceMemoryProperties(physical_, &all);
    for (auto flags : {needed | liked, needed})
      for (uint32_t i = 0; i < all.memoryTypeCount; ++i)
        if (allowed >> i & 1 && (all.memoryTypes[i].propertyFlags & flags) == flags) return i;
    fail("the Vulkan device has no memory for buffers. Update its driver.");
  }

  void* stage(size_t bytes) {
    if (bytes <= staging_.bytes) return mapped_;
    release(staging_);
    staging_ =
        allocate(bytes, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
                 VK_MEMORY_PROPERTY_HOST_CACHED_BIT);
    VK_CALL(vkMapMemory, device, staging_.memory, 0, VK_WHOLE_SIZE, 0, &mapped_);
    return mapped_;
  }
};

// What shaders may need of a device, by TVM's names and by SPIR-V's numbers.
struct Feature {
  const char* name;
  uint32_t capability;
  VkBool32 is_there;
};

inline std::vector<Feature> features(const Gpu& gpu) {
  return {{"float16", 9, gpu.v12.shaderFloat16},
          {"float64", 10, gpu.v10.features.shaderFloat64},
          {"int64", 11, gpu.v10.features.shaderInt64},
          {"int16", 22, gpu.v10.features.shaderInt16},
          {"int8", 39, gpu.v12.shaderInt8},
          {"16bit_buffer", 4433, gpu.v11.storageBuffer16BitAccess},
          {"8bit_buffer", 4448, gpu.v12.storageBuffer8BitAccess},
          {"integer_dot_product", 6019, gpu.v13.shaderIntegerDotProduct},
          {"storage_buffer_storage_class", 1, VK_TRUE}};
}

}  // namespace int8cuda::vulkan
