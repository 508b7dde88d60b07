"""Fuses each product or convolution with what follows it."""
