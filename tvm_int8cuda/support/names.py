"""The names under which the project is known."""

NAME = "int8cuda"  # of TVM's target key, pipeline and code generator
__version__ = "0.2.0"
COUNTS = "int8cuda.counts"  # the output that holds the sizes that depend on values
CHECKED_INDICES = f"{NAME}.checked_indices"  # a function that files for Vulkan call
