"""Loading and calling a compiled model. Nothing here needs nvcc or TVM's compiler."""
