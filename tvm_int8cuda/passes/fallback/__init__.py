"""Gives generated kernels whatever no pattern matched, and notes what is left to TVM."""
