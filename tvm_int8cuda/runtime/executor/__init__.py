"""Our executor, which runs commands under CUDA graphs. Its C++ is built into each compiled file."""
