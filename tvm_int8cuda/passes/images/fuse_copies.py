"""Has a convolution store its result twice, where readers want it in two types or scales.

One is the next layer's. The other is for a Concat, or is the float that a residual sum needs.
"""

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, steps_of, substitute, upgrade, with_steps
from ...problems import Conv2d, Copy, Product
from ...problems.base import BYTES
from ...problems.epilogue import BoundStep
from ...strategy.selection import Strategy
from ..match import static_params


def _is_convolution(node: Node) -> bool:
    return node.op == "kernel" and isinstance(node.attrs["problem"], Conv2d)


def _storing(call: KernelCall, quantize: Node) -> KernelCall:
    """The call with these bytes in place of its floats."""
    (steps, _), (scale, zero) = steps_of(call), static_params(quantize) or (1, 0)
    return with_steps(call, [*steps, BoundStep("scale", 1 / scale)], zero, out_dtype=quantize.dtype)


def _fuse(graph: Graph, strategy: Strategy, quantize: Node, scale: float, zero: int) -> None:
    out = base(quantize.inputs[0])
    unit, source_zero = static_params(out) or (1, 0) if out.op == "dequantize" else (1, 0)
    out = base(out.inputs[0]) if out.op == "dequantize" and static_params(out) else out
    if out.op != "output" or out.attrs["name"] != "out":
        return
    kernel = out.inputs[0]
    call = KernelCall.of(kernel)
    old = call.problem
    if not isinstance(old, Product) or old.epilogue.copy or old.epilogue.gate:
        return
    if not any(map(_is_convolution, (kernel, *graph.readers(quantize)))):
        return
    others = [reader for reader in graph.readers(out) if reader is not quantize]
    other = others[0] if len(others) == 1 and others[0].op == "quantize" else None
    if other and (params := static_params(other)):
        call, unit = _storing(call, other), params[0]
    else:
        other = None
    assert isinstance(call.problem, Product)
    copy = Copy(quantize.dtype, of_bytes=out.dtype in BYTES, zero=zero != 0)
    problem = call.problem.with_epilogue(copy=copy)
    if strategy.candidates(problem)[:1] != strategy.candidates(old)[:1]:
        return
    scalars = ops.const([unit / scale, source_zero, zero], "float32")
    call = call.changed(problem, copy_scalars=scalars)
    outputs = call.outputs() if other else upgrade(graph, kernel, call)
    substitute(graph, quantize, outputs["copy"])
    if other:
        substitute(graph, other, outputs["out"])


def fuse_copies(graph: Graph, strategy: Strategy) -> None:
    for quantize in graph.find("quantize"):
        if params := static_params(quantize):
            _fuse(graph, strategy, quantize, *params)
