"""Converters for operators whose reads, writes or sizes depend on values."""
