"""Follows a product's result through the graph, and folds what it meets into an epilogue."""

import copy
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import base
from ...problems import Epilogue
from ...problems.base import BYTES
from ...problems.steps import STEPS, Factor
from ...support.dims import Dim
from ..match import FLOAT_TYPES, either_order, other_operand, static_params, stored_form
from .byte_tables import furthest_table
from .curves import curve_after, slopes_after

_MOST_STEPS = 12
_STEP_FOR = {step.operator: name for name, step in STEPS.items() if step.operator}


@dataclass
class Step:
    name: str
    x: float = 0
    y: float = 0


@dataclass
class Tail:
    """What turns a product's sums into the value of `node`."""

    VECTORS: ClassVar = ("offset", "scale", "bias", "gain")

    node: Node
    columns: int
    offset: np.ndarray
    scale: np.ndarray
    bias: np.ndarray
    gain: np.ndarray
    takes_runtime_scale: bool = False
    runtime_scale: Node | None = None
    takes_row_scales: bool = False
    row_scales: Node | None = None  # one for each row of the operand a, or for each group in it
    steps: list[Step] = field(default_factory=list)
    residual: Node | None = None
    out_zero: int = 0
    table: np.ndarray | None = None  # for a step "lookup"; else read at what is stored as uint8
    gate: tuple[int, int] | None = None

    @property
    def is_affine(self) -> bool:
        return not self.steps

    @property
    def uses_gain(self) -> bool:
        return any(STEPS[step.name].operand == "gain" for step in self.steps)

    def has(self, name: str) -> bool:
        return any(step.name == name for step in self.steps)

    def copy(self) -> "Tail":
        return replace(self, steps=copy.deepcopy(self.steps))

    def narrowed(self, node: Node, columns: np.ndarray) -> "Tail":
        """For a node that is some of the columns."""
        vectors = {name: getattr(self, name)[columns] for name in self.VECTORS}
        return replace(self, node=node, columns=len(columns), **vectors)

    def epilogue(self) -> Epilogue:
        """Without the zero points of the product's operands."""
        return Epilogue(
            self.node.dtype,
            offset=bool(self.offset.any()),
            steps=tuple(step.name for step in self.steps),
            residual_dtype=self.residual.dtype if self.residual else None,
            out_zero=self.out_zero != 0,
            table=self.table is not None and not self.has("lookup"),
            row_scales=bool(self.row_scales) and self.takes_row_scales,
            group_scales=bool(self.row_scales) and not self.takes_row_scales,
            gate=self.gate,
        )

    def operands(self, n: Dim) -> dict[str, Node]:
        """Of that epilogue, for a product of n columns."""
        scalars = [number for step in self.steps for number in (step.x, step.y)]
        found = {"scalars": ops.const([*scalars, self.out_zero], "float32")}
        for name in self.VECTORS:
            vector = ops.const(getattr(self, name), "int32" if name == "offset" else "float32")
            found[name] = ops.broadcast(vector, (n,))
        if self.table is not None:
            found["table"] = ops.const(self.table)
        tensors = {"a_scales": self.row_scales, "residual": self.residual}
        return found | {name: tensor for name, tensor in tensors.items() if tensor}

    def scale_columns(self, factors: np.ndarray) -> bool:
        """Returns whether it could."""
        if self.is_affine:
            self.scale, self.bias = self.scale * factors, self.bias * factors
        elif len(set(factors)) == 1 and factors[0] > 0:
            self.multiply(factors[0])
        elif self.steps[-1].name == "gain":
            self.gain = self.gain * factors
        elif self.uses_gain:
            return False
        else:
            self.steps.append(Step("gain", 1))
            self.gain = factors
        return True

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
        if not self.has("bias"):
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
        return tail.scale_columns(vector)
    if not tail.is_affine or tail.bias.any() or tail.runtime_scale or tail.row_scales:
        return False
    if _is_by_row(tail, factor) and not _is_per_tensor(factor):
        tail.row_scales = ops.cast(factor, "float32")
        return True
    if factor.op == "multiply":
        for runtime, constant in either_order(factor):
            if (runtime.size == 1 or _is_by_row(tail, runtime)) and constant.is_constant:
                return _scale_by(tail, constant) and _scale_by(tail, runtime)
    if factor.size == 1 and tail.takes_runtime_scale:
        tail.runtime_scale = ops.cast(base(factor), "float32")
    return tail.runtime_scale is not None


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


def _past_table(graph: Graph, tail: Tail) -> list[Tail]:
    """The tails that read the table on their way, as one must that adds a residual to it."""
    user = graph.only_user(tail.node)
    params = static_params(user) if user and user.op == "dequantize" else None
    if not user or not params or tail.table is None or len(tail.steps) + 2 >= _MOST_STEPS:
        return []
    lowest, zero = np.iinfo(tail.node.dtype).min, tail.out_zero
    steps = [Step("clip", -zero, 255 - zero), Step("lookup", params[0], params[1] - lowest)]
    table = np.roll(tail.table.astype("int16") - lowest, -zero).astype("uint8")
    return follow(
        graph, replace(tail, node=user, steps=tail.steps + steps, table=table, out_zero=0)
    )


def _slopes(graph: Graph, tail: Tail) -> tuple[Node, np.ndarray] | None:
    has_room = len(tail.steps) < _MOST_STEPS and not tail.uses_gain
    by_column = tail.node.shape[-1:] == (tail.columns,) and not tail.gate
    return slopes_after(graph, tail.node) if has_room and by_column else None


def empty_tail(node: Node) -> Tail:
    """The start of a chain. Only an integer product takes scales that are not constant."""
    columns = node.shape[-1] if isinstance(node.shape[-1], int) else 1
    ones, zeros = np.ones(columns), np.zeros(columns)
    tail = Tail(node, columns, zeros.astype("int64"), scale=ones, bias=zeros, gain=ones)
    tail.takes_runtime_scale = node.op in ("int_matmul", "int_conv")
    tail.takes_row_scales = node.op == "int_matmul" and node.inputs[1].rank == 2
    return tail


def follow(graph: Graph, tail: Tail) -> list[Tail]:
    """The tail, and each longer one. Each value has one reader, so nothing is computed twice."""
    chain = [tail]
    while True:
        tail = tail.copy()
        if len(tail.steps) < _MOST_STEPS and (curve := curve_after(graph, tail.node)):
            user: Node | None = curve.end
            tail.steps.append(Step(curve.name, curve.x, curve.y))
        elif found := _slopes(graph, tail):
            user, tail.gain = found
            tail.steps.append(Step("prelu", 1))
        elif (user := graph.only_user(tail.node)) and not _absorb(tail, user):
            break
        if user is None:
            break
        if user.op in ("reshape", "cast") and tail.node.dtype in FLOAT_TYPES and not user.origin:
            user.origin = tail.node.origin  # the same values, so `verify` can still find them
        tail.node = user
        chain.append(tail)
    return chain


def best_tail(graph: Graph, chain: list[Tail]) -> Tail:
    def is_stored(tail: Tail) -> bool:
        """Bytes that are only dequantized are best stored as bytes."""
        return base(tail.node).op != "dequantize" or graph.users(tail.node)[0].op == "result"

    if tabled := _ending_in_table(graph, chain):
        further = [] if tabled.gate else _past_table(graph, tabled)
        return next(filter(is_stored, reversed(further)), tabled)
    return next(filter(is_stored, reversed(chain)))


def longest_tail(graph: Graph, product: Node, group_scales: Node | None = None) -> Tail:
    return best_tail(graph, follow(graph, replace(empty_tail(product), row_scales=group_scales)))
