"""Measuring kernels on a GPU, and keeping what was measured."""
