"""Our attention kernels, and those that prepare their operands."""
