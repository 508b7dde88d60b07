"""A SPIR-V generator and a Vulkan runtime for a TVM that has neither, as no wheel of it does."""
