"""What every layer uses: errors, files, sizes, the GPU's description, logs and dumps."""
