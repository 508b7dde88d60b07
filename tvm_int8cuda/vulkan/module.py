"""TVM's `target.build.vulkan`: lowered kernels as a module, in the bytes that TVM's own one saves."""

import struct
from collections.abc import Iterable
from typing import Any

import tvm

from ..support.errors import Int8CudaError
from .spirv.expressions import split
from .spirv.statements import is_buffer, translate

WITHOUT_DOT = "/without_dot"  # ends the key of a kernel's second shader


def _counted(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return struct.pack("<Q", len(listed)) + b"".join(listed)


def _sized(text: str | bytes) -> bytes:
    raw = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(raw)) + raw


def _data_type(param: Any) -> bytes:
    dtype = tvm.DataType("handle" if is_buffer(param) else split(param.ty)[0])
    return struct.pack("<BBH", dtype.type_code, dtype.bits, 1)


def _signature(name: str, kernel: Any) -> bytes:
    axes = map(_sized, kernel.attrs.get("tirx.kernel_launch_params", ()))
    return (
        _sized(name) * 2 + _counted(map(_data_type, kernel.params)) + _counted(axes) + _counted(())
    )


def _code(key: str, shader: bytes) -> bytes:
    flags = 0
    return _sized(key) + _sized(struct.pack("<IQ", flags, len(shader) // 4) + shader)


def may_have_dot(target: Any) -> bool:
    """TVM's own detection of a device never asks, so only a plain no counts."""
    return bool(target.attrs.get("supports_integer_dot_product", True))


def shaders_of(name: str, kernel: Any, target: Any) -> dict[str, bytes]:
    """A kernel with dot products gets a second shader, for the devices that have none."""
    try:
        asm = translate(kernel)
    except NotImplementedError as error:
        raise Int8CudaError(
            f"the kernel {name} has {error}, which cannot run on Vulkan. Compile for CUDA."
        ) from error
    if not asm.has_dots:
        return {name: asm.assemble(name)}
    with_dot = asm.assemble(name)
    asm.expand_dots()
    plain = asm.assemble(name)
    return {name: with_dot, name + WITHOUT_DOT: plain} if may_have_dot(target) else {name: plain}


def build(module: Any, target: Any) -> Any:
    kernels = {str(each.attrs["global_symbol"]): each for each in module.functions.values()}
    signatures = (_signature(name, kernel) for name, kernel in kernels.items())
    shaders = (
        _code(key, shader)
        for name, kernel in kernels.items()
        for key, shader in shaders_of(name, kernel, target).items()
    )
    saved = _sized("vulkan") + _counted(signatures) + _counted(shaders)
    return tvm.get_global_func("ffi.Module.load_from_bytes.vulkan")(saved)
