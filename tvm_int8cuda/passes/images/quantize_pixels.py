"""Quantizes a network's input straight into the padded image that its first convolution reads."""

from dataclasses import replace

import numpy as np

from ...backends.conv.direct import Direct
from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, upgrade
from ...graph.pattern import Op, matches
from ...problems import Conv2d, QuantizePixels
from ...problems.kinds.pixels import PIXEL_BYTES
from ...strategy.selection import Strategy
from ..match import static_params


def _quantizer_of_planes(graph: Graph, image: Node) -> Node | None:
    for found in matches(Op("transpose", Op("quantize", "x", named="q"), axes=(0, 2, 3, 1)), image):
        is_private = graph.only_user(image) and graph.only_user(found["q"])
        if is_private and static_params(found["q"]) and found["x"].dtype == "float32":
            return found["q"]
    return None


def _fused(graph: Graph, strategy: Strategy, call: KernelCall) -> KernelCall | None:
    conv = call.problem
    if type(conv) is not Conv2d or conv.channels > PIXEL_BYTES or not conv.constant_b:
        return None
    image = base(call.operands["a"])
    quantize = _quantizer_of_planes(graph, image)
    if not quantize or image.shape != conv.operand_shapes[0]:
        return None
    params = static_params(quantize) or (1, 0)
    pads_alike = not any(conv.window.padding) or conv.pad_value == params[1]
    if conv.epilogue.a_params or conv.epilogue.b_zero or not pads_alike:
        return None
    pixels = QuantizePixels(
        conv.images, conv.height, conv.width, conv.channels, conv.a_dtype, conv.window.padding
    )
    _, height, width, _ = pixels.outputs["out"].shape
    window = replace(conv.window, padding=(0, 0, 0, 0))
    staged = replace(
        conv, height=height, width=width, channels=PIXEL_BYTES, window=window, pad_value=0
    )
    if not (strategy.takes(pixels) and (backends := strategy.candidates(staged))):
        return None
    if Direct not in backends[0].config_kinds:  # the others pad the channels their own way
        return None
    source = {"x": quantize.inputs[0], "scalars": ops.const(params, "float32")}
    filters = call.operands["b"].value.reshape(conv.inputs["b"].largest_shape)
    a = KernelCall(pixels, source, name=quantize.name).outputs()["out"]
    b = ops.const(np.pad(filters, [(0, 0)] * 3 + [(0, PIXEL_BYTES - conv.channels)]))
    return call.changed(staged, a=a, b=b)


def quantize_pixels(graph: Graph, strategy: Strategy) -> None:
    for kernel in graph.find("kernel"):
        if call := _fused(graph, strategy, KernelCall.of(kernel)):
            upgrade(graph, kernel, call)
