"""Our kernels for images: special convolutions, pools, and quantizing pixels."""
