"""Our GEMM kernels, which also run convolutions as implicit GEMMs."""
