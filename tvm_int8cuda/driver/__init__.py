"""Whole jobs: compiling, verifying, and the report on this machine."""
