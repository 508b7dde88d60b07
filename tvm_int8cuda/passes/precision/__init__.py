"""Decides which tensors are stored in fp16, and shortens roundings."""
