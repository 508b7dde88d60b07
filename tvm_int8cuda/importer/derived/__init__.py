"""Converters for operators that are written out in terms of simpler ones."""
