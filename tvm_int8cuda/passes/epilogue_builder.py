"""Follows a product's result through the graph, and folds what it meets into an epilogue."""

import copy
from dataclasses import dataclass, field, replace

import numpy as np

from ..graph import ops
from ..graph.ir import Graph, Node
from ..graph.kernels import base
from ..problems.base import BYTES
from ..problems.steps import STEPS, Factor
from .byte_tables import furthest_table
from .curves import curve_after
from .match import FLOAT_TYPES, either_order, other_operand, static_params, stored_form

_MOST_STEPS = 12
_STEP_FOR = {step.operator: name for name, step in STEPS.items() if step.operator}


@dataclass
class Step:
    name: str
    x: float = 0
    y: float = 0


@dataclass
class Tail:
    """What turns a product's int32 sums into the value of `node`."""

    node: Node
    columns: int
    offset: np.ndarray
    scale: np.ndarray
    bias: np.ndarray
    runtime_scale: Node | None = None
    takes_row_scales: bool = False
    row_scales: Node | None = None  # one for each row of the operand a, or for each group in it
    steps: list[Step] = field(default_factory=list)
    residual: Node | None = None
    out_zero: int = 0
    table: np.ndarray | None = None  # the value is the entry at what is stored as uint8

    @property
    def is_affine(self) -> bool:
        return not self.steps

    def multiply(self, factor: float) -> None:
        """Folds a positive factor as far back as it commutes."""
        for at in reversed(range(len(self.steps))):
            step = self.steps[at]
            kind = STEPS[step.name]
            if kind.factor is Factor.STAYS:
                if abs(factor - 1) > 1e-12:
                    self.steps.insert(at + 1, Step("scale", factor))
                return
            step.x *= factor
            if kind.operand == "bias":
                self.bias = self.bias * factor
            elif kind.operand is None and kind.factor is Factor.PASSES:  # y is a bound
                step.y *= factor
            if step.name == "scale" and abs(step.x - 1) < 1e-12:
                del self.steps[at]
            if kind.factor is Factor.JOINS:
                return
        self.scale = self.scale * factor
        if not any(step.name == "bias" for step in self.steps):
            self.bias = self.bias * factor

    def quantize(self, scale: float, zero: int, dtype: str) -> None:
        self.multiply(1 / scale)
        self.out_zero = zero
        # The store rounds and saturates, which covers any of the same just before it.
        limits, at = np.iinfo(dtype), len(self.steps)
        while at and (step := self.steps[at - 1]).name in ("relu", "round", "clip"):
            if step.name == "clip" and (step.x > limits.min - zero or step.y < limits.max - zero):
                break
            at -= 1
            if step.name != "relu" or zero == limits.min:
                del self.steps[at]

    def dequantize(self, scale: float, zero: int, dtype: str) -> None:
        limits = np.iinfo(dtype)
        self.steps += [Step("clip", limits.min - zero, limits.max - zero), Step("round")]
        self.out_zero = 0
        self.multiply(scale)


def _per_column(tail: Tail, node: Node) -> np.ndarray | None:
    """A constant as a vector along the product's columns."""
    if not node.is_constant or not np.isfinite(node.value).all():
        return None
    if node.size != 1 and not (node.shape[-1] == node.size == tail.node.shape[-1] == tail.columns):
        return None
    return np.broadcast_to(node.value.ravel(), tail.columns).astype("float64")


def _is_by_row(tail: Tail, factor: Node) -> bool:
    fits = (
        ops.resized(tail.node.shape, tail.node.rank - 1, 1)
        == ops.with_rank(factor, tail.node.rank).shape
    )
    return tail.takes_row_scales and fits and tail.node.shape[-1] == tail.columns


def _is_per_tensor(factor: Node) -> bool:
    """A dynamic quantizer's scale, which looks like a row's if there is only one row."""
    parts = factor.inputs if factor.op == "multiply" else [factor]
    return factor.size == 1 and any(base(each).op in ("slice", "input") for each in parts)


def _scale_by(tail: Tail, factor: Node) -> bool:
    if (vector := _per_column(tail, factor)) is not None:
        if tail.is_affine:
            tail.scale, tail.bias = tail.scale * vector, tail.bias * vector
        elif (factor.scalar or 0) > 0:
            tail.multiply(factor.scalar)
        return tail.is_affine or (factor.scalar or 0) > 0
    if not tail.is_affine or tail.bias.any() or tail.runtime_scale or tail.row_scales:
        return False
    if _is_by_row(tail, factor) and not _is_per_tensor(factor):
        tail.row_scales = ops.cast(factor, "float32")
        return True
    if factor.op == "multiply":
        for runtime, constant in either_order(factor):
            if (runtime.size == 1 or _is_by_row(tail, runtime)) and constant.is_constant:
                return _scale_by(tail, constant) and _scale_by(tail, runtime)
    tail.runtime_scale = ops.cast(base(factor), "float32") if factor.size == 1 else None
    return factor.size == 1


def _add(tail: Tail, other: Node) -> bool:
    vector = _per_column(tail, other)
    if vector is not None and (tail.is_affine or tail.steps[-1].name == "bias"):
        tail.bias = tail.bias + vector
        return True
    if vector is not None and not tail.bias.any():
        tail.steps = [*(step for step in tail.steps if step.name != "bias"), Step("bias")]
        tail.bias = vector
        return True
    if tail.residual or other.shape != tail.node.shape:
        return False
    tail.residual, scale, zero = stored_form(other)
    tail.steps.append(Step("residual", scale, zero))
    return True


def _absorb_float(tail: Tail, user: Node) -> bool:
    is_first = user.inputs[0] is tail.node
    other = other_operand(user, tail.node) if len(user.inputs) == 2 else user
    if user.op == "cast":
        return user.dtype in FLOAT_TYPES
    if user.op == "multiply":
        return _scale_by(tail, other)
    if user.op == "divide" and is_first and other.is_constant:
        with np.errstate(divide="ignore"):
            return _scale_by(tail, ops.const(1 / other.value.astype("float64")))
    if user.op == "add":
        return _add(tail, other)
    if user.op == "subtract" and is_first and other.is_constant:
        return _add(tail, ops.elementwise("negative", other))
    if user.op in _STEP_FOR:
        tail.steps.append(Step(_STEP_FOR[user.op], 1))
    elif user.op == "maximum" and other.scalar == 0:
        tail.steps.append(Step("relu"))
    elif (
        user.op in ("maximum", "minimum") and other.scalar is not None and np.isfinite(other.scalar)
    ):
        bounds = (other.scalar, np.inf) if user.op == "maximum" else (-np.inf, other.scalar)
        tail.steps.append(Step("clip", *bounds))
    elif user.op == "quantize" and (params := static_params(user)):
        tail.quantize(*params, user.dtype)
    else:
        return False
    return True


def _absorb(tail: Tail, user: Node) -> bool:
    if user.op == "reshape":
        return True
    if user.shape != tail.node.shape or len(tail.steps) >= _MOST_STEPS:
        return False
    if tail.node.dtype in FLOAT_TYPES:
        return _absorb_float(tail, user)
    if tail.node.dtype == "int32":
        if (
            user.op == "add"
            and (vector := _per_column(tail, other_operand(user, tail.node))) is not None
        ):
            tail.offset = tail.offset + vector.astype("int64")
            return True
        return user.op == "cast" and user.dtype == "float32"
    if (
        user.op in ("maximum", "minimum")
        and (bound := other_operand(user, tail.node).scalar) is not None
    ):
        bound -= tail.out_zero
        tail.steps.append(
            Step("clip", *((bound, np.inf) if user.op == "maximum" else (-np.inf, bound)))
        )
        return True
    params = static_params(user) if user.op == "dequantize" else None
    if params is None or params[1] != tail.out_zero:
        return False
    tail.dequantize(*params, tail.node.dtype)
    return True


def _ending_in_table(graph: Graph, chain: list[Tail]) -> Tail | None:
    """From the first bytes in the chain from which a table reaches further than the steps do."""
    reached = {tail.node for tail in chain}
    for tail in chain:
        found = furthest_table(graph, tail.node) if tail.node.dtype in BYTES else None
        if found and found[0] not in reached:
            zero = tail.out_zero - np.iinfo(tail.node.dtype).min
            return replace(tail, node=found[0], table=found[1], out_zero=zero)
    return None


def longest_tail(
    graph: Graph, product: Node, columns: int, group_scales: Node | None = None
) -> Tail:
    """Only a chain in which each value has one reader is taken, so nothing is computed twice."""
    best = tail = Tail(
        product, columns, np.zeros(columns, "int64"), np.ones(columns), np.zeros(columns)
    )
    tail.row_scales = group_scales
    tail.takes_row_scales = product.op == "int_matmul" and product.inputs[1].rank == 2
    chain = [tail]
    while True:
        tail = copy.copy(tail)
        tail.steps = copy.deepcopy(tail.steps)
        if len(tail.steps) < _MOST_STEPS and (curve := curve_after(graph, tail.node)):
            user: Node | None = curve.end
            tail.steps.append(Step(curve.name, curve.x, curve.y))
        elif (user := graph.only_user(tail.node)) and not _absorb(tail, user):
            break
        if user is None:
            break
        if user.op in ("reshape", "cast") and tail.node.dtype in FLOAT_TYPES and not user.origin:
            user.origin = tail.node.origin  # the same values, so `verify` can still find them
        tail.node = user
        chain.append(tail)
        # Bytes that are only dequantized are best stored as bytes.
        if not (base(user).op == "dequantize" and graph.users(user)[0].op != "result"):
            best = tail
    return _ending_in_table(graph, chain) or best
