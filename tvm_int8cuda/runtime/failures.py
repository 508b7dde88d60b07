"""Turning what TVM and CUDA throw while a model runs into errors that say what to do."""

import contextlib
from collections.abc import Iterator

from ..support.errors import Int8CudaError


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        message = str(error).strip().splitlines()[-1] if str(error).strip() else repr(error)
        if "out of memory" in str(error):
            raise Int8CudaError(
                "the GPU has no memory left. Free some, or compile for smaller shapes."
            ) from error
        if "driver version is insufficient" in str(error):
            raise Int8CudaError(
                "the NVIDIA driver is too old for CUDA 13. Update it to 580 or later."
            ) from error
        raise Int8CudaError(f"the model failed on the GPU: {message}") from error
