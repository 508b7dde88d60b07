"""Fuses norms and quantizers, which work on a row at a time."""
