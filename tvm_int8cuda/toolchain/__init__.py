"""Finding nvcc and NVIDIA's libraries, and building CUDA sources into a cache on disk."""
