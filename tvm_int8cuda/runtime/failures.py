"""Turning what TVM and CUDA throw while a model runs into errors that say what to do."""

import contextlib
from collections.abc import Iterator

from ..support.errors import Int8CudaError


def explanation(error: Exception) -> Int8CudaError:
    text = str(error).strip()
    if "out of memory" in text.lower():
        return Int8CudaError(
            "the GPU has no memory left. Free some, or compile for smaller shapes."
        )
    if "driver version is insufficient" in text:
        return Int8CudaError("the NVIDIA driver is too old for CUDA 13. Update it to 580 or later.")
    message = text.splitlines()[-1] if text else repr(error)
    return Int8CudaError(f"the model failed on the GPU: {message}")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise explanation(error) from error
