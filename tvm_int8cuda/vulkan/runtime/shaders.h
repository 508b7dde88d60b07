// A TVM module of SPIR-V shaders. Its bytes are those of ../module.py.
#pragma once
#include <tvm/ffi/extra/module.h>

#include <map>
#include <memory>

#include "gpu.h"

namespace int8cuda::vulkan {
namespace ffi = tvm::ffi;

class Reader {
 public:
  explicit Reader(const ffi::Bytes& bytes) : at_(bytes.data()), end_(at_ + bytes.size()) {}

  const char* skip(size_t bytes) {
    if (bytes > size_t(end_ - at_)) fail("the Vulkan module is cut short. Compile it again.");
    return (at_ += bytes) - bytes;
  }
  template <class T = uint64_t>
  T next() {
    T value;
    std::memcpy(&value, skip(sizeof value), sizeof value);
    return value;
  }
  std::string text() {
    size_t bytes = next();
    return {skip(bytes), bytes};
  }

 private:
  const char *at_, *end_;
};

class Shader {
 public:
  std::string name;
  std::vector<DLDataType> types;  // of the buffers, and then of the scalars
  std::vector<std::string> axes;  // whose extents follow those among the arguments
  std::vector<uint32_t> code, code_without_dot;
  uint32_t buffers = 0;

  ~Shader() {
    if (!set_) return;
    Gpu& gpu = Gpu::get();
    gpu.wait_quietly();
    vkDestroyPipeline(gpu.device, pipeline_, nullptr);
    vkDestroyPipelineLayout(gpu.device, layout_, nullptr);
    vkDestroyDescriptorSetLayout(gpu.device, set_, nullptr);
  }

  void launch(ffi::PackedArgs args) {
    Gpu& gpu = Gpu::get();
    Lock lock(gpu.mutex);
    const auto& limits = gpu.properties.limits;
    uint32_t grid[3] = {1, 1, 1};
    int64_t threads = 1;
    for (size_t i = 0; i < axes.size(); ++i) {
      int64_t extent = args[types.size() + i].cast<int64_t>();
      if (axes[i].rfind("threadIdx.", 0) == 0) threads *= extent;
      if (axes[i].rfind("blockIdx.", 0) != 0) continue;
      if (extent < 1) return;
      int axis = axes[i].back() - 'x';
      within(extent, limits.maxComputeWorkGroupCount[axis], "workgroups");
      grid[axis] = extent;
    }
    within(threads, limits.maxComputeWorkGroupInvocations, "threads in a workgroup");
    if (!pipeline_) prepare(gpu);

    std::vector<VkDescriptorBufferInfo> bound(buffers);
    std::vector<VkWriteDescriptorSet> writes;
    for (uint32_t i = 0; i < buffers; ++i) {
      auto* buffer = static_cast<Buffer*>(args[i].cast<void*>());
      within(buffer->bytes, limits.maxStorageBufferRange, "bytes in a tensor");
      bound[i] = {buffer->buffer, 0, VK_WHOLE_SIZE};
      writes.push_back({VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, nullptr, VK_NULL_HANDLE, i, 0, 1,
                        VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, nullptr, &bound[i]});
    }
    std::vector<Scalar> scalars;
    for (size_t i = buffers; i < types.size(); ++i) scalars.push_back(scalar(args[i], types[i]));

    VkCommandBuffer commands = gpu.record();
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline_);
    gpu.push_descriptors(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout_, 0, buffers,
                         writes.data());
    if (scalar_bytes())
      vkCmdPushConstants(commands, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0, scalar_bytes(),
                         scalars.data());
    vkCmdDispatch(commands, grid[0], grid[1], grid[2]);
    gpu.end_command();
  }

 private:
  union Scalar {
    int64_t whole;
    float single;
    double twice;
  };

  VkDescriptorSetLayout set_{};
  VkPipelineLayout layout_{};
  VkPipeline pipeline_{};

  static Scalar scalar(ffi::AnyView value, DLDataType type) {
    Scalar made{};
    if (type.code != kDLFloat)
      made.whole = value.cast<int64_t>();
    else if (type.bits == 64)
      made.twice = value.cast<double>();
    else
      made.single = value.cast<double>();
    return made;
  }

  uint32_t scalar_bytes() const { return sizeof(Scalar) * (types.size() - buffers); }

  void within(uint64_t needed, uint64_t limit, const char* what) const {
    if (needed > limit)
      fail("the kernel " + name + " needs " + std::to_string(needed) + " " + what +
           ", and this Vulkan device allows " + std::to_string(limit) +
           ". Use smaller shapes, or another device.");
  }

  // A driver need not check them, and may then compute anything.
  void check_capabilities(const Gpu& gpu, const std::vector<uint32_t>& words) const {
    constexpr uint32_t kHeaderWords = 5, kCapability = 2 << 16 | 17;
    for (size_t at = kHeaderWords; words.at(at) == kCapability; at += 2)
      for (const Feature& feature : features(gpu))
        if (feature.capability == words.at(at + 1) && !feature.is_there)
          fail("the kernel " + name + " needs " + feature.name + ", which " +
               gpu.properties.deviceName + " lacks. Update its driver, or use another device.");
  }

  void prepare(Gpu& gpu) {
    bool as_it_is = gpu.v13.shaderIntegerDotProduct || code_without_dot.empty();
    const std::vector<uint32_t>& words = as_it_is ? code : code_without_dot;
    check_capabilities(gpu, words);
    within(buffers, gpu.pushing.maxPushDescriptors, "tensors");
    within(buffers, gpu.properties.limits.maxPerStageDescriptorStorageBuffers, "tensors");
    within(scalar_bytes(), gpu.properties.limits.maxPushConstantsSize, "bytes of sizes");

    std::vector<VkDescriptorSetLayoutBinding> slots;
    for (uint32_t i = 0; i < buffers; ++i)
      slots.push_back({i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT});
    VkDescriptorSetLayoutCreateInfo set{
        VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, nullptr,
        VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR, buffers, slots.data()};
    VK_CALL(vkCreateDescriptorSetLayout, gpu.device, &set, nullptr, &set_);
    VkPushConstantRange scalars{VK_SHADER_STAGE_COMPUTE_BIT, 0, scalar_bytes()};
    VkPipelineLayoutCreateInfo layout{VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                      nullptr,
                                      0,
                                      1,
                                      &set_,
                                      scalars.size != 0,
                                      &scalars};
    VK_CALL(vkCreatePipelineLayout, gpu.device, &layout, nullptr, &layout_);

    VkShaderModuleCreateInfo source{VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr, 0,
                                    sizeof(uint32_t) * words.size(), words.data()};
    VkComputePipelineCreateInfo compute{VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO};
    compute.layout = layout_;
    compute.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
    compute.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
    compute.stage.pName = name.c_str();
    VK_CALL(vkCreateShaderModule, gpu.device, &source, nullptr, &compute.stage.module);
    VK_CALL(vkCreateComputePipelines, gpu.device, VK_NULL_HANDLE, 1, &compute, nullptr, &pipeline_);
    vkDestroyShaderModule(gpu.device, compute.stage.module, nullptr);
  }
};

class Shaders : public ffi::ModuleObj {
 public:
  explicit Shaders(ffi::Bytes bytes) : saved_(bytes) {
    Reader in(saved_);
    in.text();  // the format's name
    for (auto count = in.next(); count--;) read_signature(in);
    for (auto count = in.next(); count--;) read_code(in);
  }

  const char* kind() const final { return "vulkan"; }
  int GetPropertyMask() const final {
    return ffi::Module::kBinarySerializable | ffi::Module::kRunnable;
  }
  ffi::Bytes SaveToBytes() const final { return saved_; }
  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    auto found = shaders_.find(name);
    if (found == shaders_.end()) return std::nullopt;
    return ffi::Function::FromPacked(
        [shader = found->second](ffi::PackedArgs args, ffi::Any*) { shader->launch(args); });
  }

 private:
  ffi::Bytes saved_;
  std::map<std::string, std::shared_ptr<Shader>> shaders_;

  void read_signature(Reader& in) {
    Shader& shader = *(shaders_[in.text()] = std::make_shared<Shader>());
    shader.name = in.text();
    for (auto count = in.next(); count--;) shader.types.push_back(in.next<DLDataType>());
    for (auto count = in.next(); count--;) shader.axes.push_back(in.text());
    in.skip(sizeof(int32_t) * in.next());  // the arguments' tags
    for (auto type : shader.types) shader.buffers += type.code == kDLOpaqueHandle;
  }

  void read_code(Reader& in) {
    std::string key = in.text();
    size_t suffix = key.rfind("/without_dot");  // WITHOUT_DOT in ../module.py
    Shader& shader = *shaders_.at(key.substr(0, suffix));
    auto& words = suffix == std::string::npos ? shader.code : shader.code_without_dot;
    in.next();  // the entry's length
    if (in.next<uint32_t>())
      fail("this module takes its sizes in a uniform buffer. Load it with the TVM that built it.");
    for (auto count = in.next(); count--;) words.push_back(in.next<uint32_t>());
  }
};

}  // namespace int8cuda::vulkan
