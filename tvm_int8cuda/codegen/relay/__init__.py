"""The front end for TVM 0.19. Nothing here needs tvm-ffi or Relax."""
