"""Has a convolution read channels where they lie, so that a Split or Concat needs no kernel."""

from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, upgrade
from ...problems import Conv2d, JoinedConv2d, Part
from ...problems.kinds.convolutions import PART_SLOTS
from ...strategy.selection import Strategy
from ...support import dims

_ALIGNMENT = 16  # of a residual's part, in elements: the widest load


def _is_along_channels(node: Node, op: str) -> bool:
    fixed = node.op == op and not dims.symbols([node.inputs[0].shape[-1], node.shape[-1]])
    return fixed and node.attrs["axis"] == node.rank - 1


def _as_part(node: Node) -> tuple[Node, Part]:
    channels, start = dims.largest(node.shape[-1]), node.attrs.get("start")
    if _is_along_channels(node, "slice") and node.attrs["step"] == 1 and isinstance(start, int):
        return node.inputs[0], Part(channels, start, dims.largest(node.inputs[0].shape[-1]))
    return node, Part(channels, 0, channels)


def _with_image_in_parts(graph: Graph, call: KernelCall) -> KernelCall | None:
    if type(conv := call.problem) is not Conv2d or conv.is_float:
        return None
    if (image := base(call.operands["a"])).shape[-1:] != (conv.channels,):
        return None
    inputs = image.inputs if _is_along_channels(image, "concat") else [image]
    tensors, parts = zip(*map(_as_part, inputs), strict=True)
    # If several parts still need a launch each, one launch for the whole Concat is cheaper.
    unmade = [x for x in tensors if base(x).op not in ("output", "input") and graph.only_user(x)]
    if tensors == (image,) or len(unmade) > 1 or len(parts) > len(PART_SLOTS):
        return None
    if any(reader.op != "kernel" for reader in graph.readers(image)) and image.op == "concat":
        return None
    operands = dict(zip(PART_SLOTS, tensors, strict=False))
    return call.changed(JoinedConv2d(**vars(conv), parts=parts), **operands)


def _with_residual_in_place(graph: Graph, call: KernelCall) -> KernelCall | None:
    conv = call.problem
    if not isinstance(conv, Conv2d) or "residual" not in call.operands:
        return None
    residual = base(call.operands["residual"])
    tensor, part = _as_part(residual)
    if tensor is residual or part.channels != conv.filters or conv.epilogue.residual_part:
        return None
    if part.first % _ALIGNMENT or part.width % _ALIGNMENT:
        return None
    return call.changed(conv.with_epilogue(residual_part=part), residual=tensor)


def read_parts(graph: Graph, strategy: Strategy) -> None:
    for change in (_with_residual_in_place, _with_image_in_parts):
        for kernel in graph.find("kernel"):
            if call := change(graph, KernelCall.of(kernel)):
                preferred = strategy.candidates(kernel.attrs["problem"])[:1]
                if strategy.candidates(call.problem)[:1] == preferred:
                    upgrade(graph, kernel, call)
