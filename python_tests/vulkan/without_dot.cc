// Preloaded, it makes the Vulkan device pose as one without the integer dot product.
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <cstdlib>

#define REAL(name) PFN_##name(dlsym(dlopen("libvulkan.so.1", RTLD_NOW), #name))

void vkGetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* features) {
  REAL(vkGetPhysicalDeviceFeatures2)(device, features);
  for (auto* each = static_cast<VkBaseOutStructure*>(features->pNext); each; each = each->pNext)
    if (each->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES)
      reinterpret_cast<VkPhysicalDeviceVulkan13Features*>(each)->shaderIntegerDotProduct = false;
}

VkResult vkCreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo* source,
                              const VkAllocationCallbacks* allocator, VkShaderModule* module) {
  constexpr uint32_t kCapability = 2 << 16 | 17, kDot = 6019;
  for (const uint32_t* word = source->pCode + 5; *word == kCapability; word += 2)
    if (word[1] == kDot) std::abort();
  return REAL(vkCreateShaderModule)(device, source, allocator, module);
}
