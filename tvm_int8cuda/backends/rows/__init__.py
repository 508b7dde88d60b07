"""Our kernels that work on a row at a time: norms, quantizers and packing."""
