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
from ...problems.epilogue import BoundStep, step_scalars
from ...problems.steps import STEPS, Factor
from ...support.dims import Dim
from ..match import FLOAT_TYPES, either_order, other_operand, static_params, stored_form
from .byte_tables import furthest_table
from .curves import curve_after, slopes_after

_MOST_STEPS = 12
_SWAMPING = 1024
_BOUNDS = ("maximum", "minimum")
_STEP_FOR = {step.operator: name for name, step in STEPS.items() if step.operator}


@dataclass
class Fusion:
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
    steps: list[BoundStep] = field(default_factory=list)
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

    def copy(self) -> "Fusion":
        return replace(self, steps=copy.deepcopy(self.steps))

    def narrowed(self, node: Node, columns: np.ndarray) -> "Fusion":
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
        found = {"scalars": ops.const(step_scalars(self.steps, self.out_zero))}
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
            self.steps.append(BoundStep("gain", 1))
            self.gain = factors
        return True

    def multiply(self, factor: float) -> None:
        """Folds a positive factor as far back as it commutes."""
        for at in reversed(range(len(self.steps))):
            step = self.steps[at]
            kind = STEPS[step.name]
            if kind.factor is Factor.STAYS:
                if abs(factor - 1) > 1e-12:
                    self.steps.insert(at + 1, BoundStep("scale", factor))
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
        self.steps += [BoundStep("clip", limits.min - zero, limits.max - zero), BoundStep("round")]
        self.out_zero = 0
        self.multiply(scale)


def _clip(op: str, bound: float) -> BoundStep:
    return BoundStep("clip", *((bound, np.inf) if op == "maximum" else (-np.inf, bound)))


def _per_column(fusion: Fusion, node: Node) -> np.ndarray | None:
    """A constant as a vector along the product's columns."""
    if not node.is_constant or not np.isfinite(node.value).all():
        return None
    columns = fusion.columns
    if node.size != 1 and not (node.shape[-1] == node.size == fusion.node.shape[-1] == columns):
        return None
    return np.broadcast_to(node.value.ravel(), fusion.columns).astype("float64")


def _is_by_row(fusion: Fusion, factor: Node) -> bool:
    *rows, columns = fusion.node.shape
    fits = ops.with_rank(factor, fusion.node.rank).shape == (*rows, 1)
    return fusion.takes_row_scales and fits and columns == fusion.columns


def _is_per_tensor(factor: Node) -> bool:
    """A dynamic quantizer's scale, which looks like a row's if there is only one row."""
    parts = factor.inputs if factor.op == "multiply" else [factor]
    return factor.size == 1 and any(base(each).op in ("slice", "input") for each in parts)


def _scale_by(fusion: Fusion, factor: Node) -> bool:
    if (vector := _per_column(fusion, factor)) is not None:
        return fusion.scale_columns(vector)
    if not fusion.is_affine or fusion.bias.any() or fusion.runtime_scale or fusion.row_scales:
        return False
    if _is_by_row(fusion, factor) and not _is_per_tensor(factor):
        fusion.row_scales = ops.cast(factor, "float32")
        return True
    if factor.op == "multiply":
        for runtime, constant in either_order(factor):
            if (runtime.size == 1 or _is_by_row(fusion, runtime)) and constant.is_constant:
                return _scale_by(fusion, constant) and _scale_by(fusion, runtime)
    if factor.size == 1 and fusion.takes_runtime_scale:
        fusion.runtime_scale = ops.cast(base(factor), "float32")
    return fusion.runtime_scale is not None


def _add(fusion: Fusion, other: Node) -> bool:
    vector = _per_column(fusion, other)
    if vector is not None and (fusion.is_affine or fusion.steps[-1].name == "bias"):
        # Adding a large number and taking it off again is a way to round.
        if (np.abs(fusion.bias) > _SWAMPING * np.maximum(np.abs(fusion.bias + vector), 1)).any():
            return False
        fusion.bias = fusion.bias + vector
        return True
    if vector is not None and not fusion.bias.any():
        fusion.steps = [*(step for step in fusion.steps if step.name != "bias"), BoundStep("bias")]
        fusion.bias = vector
        return True
    if fusion.residual or other.shape != fusion.node.shape:
        return False
    fusion.residual, scale, zero = stored_form(other)
    fusion.steps.append(BoundStep("residual", scale, zero))
    return True


def _absorb_float(fusion: Fusion, user: Node) -> bool:
    is_first = user.inputs[0] is fusion.node
    other = other_operand(user, fusion.node) if len(user.inputs) == 2 else user
    if user.op == "cast":
        return user.dtype in FLOAT_TYPES
    if user.op == "multiply":
        return _scale_by(fusion, other)
    if user.op == "divide" and is_first and other.is_constant:
        with np.errstate(divide="ignore"):
            return _scale_by(fusion, ops.const(1 / other.value.astype("float64")))
    if user.op == "add":
        return _add(fusion, other)
    if user.op == "subtract" and is_first and other.is_constant:
        return _add(fusion, ops.elementwise("negative", other))
    if user.op in _STEP_FOR:
        fusion.steps.append(BoundStep(_STEP_FOR[user.op], 1))
    elif user.op == "maximum" and other.scalar == 0:
        fusion.steps.append(BoundStep("relu"))
    elif user.op in _BOUNDS and other.scalar is not None and np.isfinite(other.scalar):
        fusion.steps.append(_clip(user.op, other.scalar))
    elif user.op == "quantize" and (params := static_params(user)):
        fusion.quantize(*params, user.dtype)
    else:
        return False
    return True


def _absorb(fusion: Fusion, user: Node) -> bool:
    if user.op == "reshape":
        return True
    if user.shape != fusion.node.shape or len(fusion.steps) >= _MOST_STEPS:
        return False
    if fusion.node.dtype in FLOAT_TYPES:
        return _absorb_float(fusion, user)
    other = other_operand(user, fusion.node) if len(user.inputs) == 2 else user
    if fusion.node.dtype == "int32":
        if user.op == "add" and (vector := _per_column(fusion, other)) is not None:
            fusion.offset = fusion.offset + vector.astype("int64")
            return True
        return user.op == "cast" and user.dtype == "float32"
    if user.op in _BOUNDS and other.scalar is not None:
        fusion.steps.append(_clip(user.op, other.scalar - fusion.out_zero))
        return True
    params = static_params(user) if user.op == "dequantize" else None
    if params is None or params[1] != fusion.out_zero:
        return False
    fusion.dequantize(*params, fusion.node.dtype)
    return True


def _ending_in_table(graph: Graph, chain: list[Fusion]) -> Fusion | None:
    """The first fusion of bytes in the chain that a table takes further than steps can."""
    reached = {fusion.node for fusion in chain}
    for fusion in chain:
        found = furthest_table(graph, fusion.node) if fusion.node.dtype in BYTES else None
        if found and found[0] not in reached:
            zero = fusion.out_zero - np.iinfo(fusion.node.dtype).min
            return replace(fusion, node=found[0], table=found[1], out_zero=zero)
    return None


def _past_table(graph: Graph, fusion: Fusion) -> list[Fusion]:
    """Longer fusions, which read the table in a step, so that a residual can follow it."""
    user = graph.only_user(fusion.node)
    params = static_params(user) if user and user.op == "dequantize" else None
    if not user or not params or fusion.table is None or len(fusion.steps) + 2 >= _MOST_STEPS:
        return []
    lowest, zero = np.iinfo(fusion.node.dtype).min, fusion.out_zero
    lookup = BoundStep("lookup", params[0], params[1] - lowest)
    steps = [*fusion.steps, BoundStep("clip", -zero, 255 - zero), lookup]
    table = np.roll(fusion.table.astype("int16") - lowest, -zero).astype("uint8")
    return follow(graph, replace(fusion, node=user, steps=steps, table=table, out_zero=0))


def _slopes(graph: Graph, fusion: Fusion) -> tuple[Node, np.ndarray] | None:
    has_room = len(fusion.steps) < _MOST_STEPS and not fusion.uses_gain
    by_column = fusion.node.shape[-1:] == (fusion.columns,) and not fusion.gate
    return slopes_after(graph, fusion.node) if has_room and by_column else None


def empty_fusion(node: Node) -> Fusion:
    """The start of a chain. Only an integer product takes scales that are not constant."""
    columns = node.shape[-1] if isinstance(node.shape[-1], int) else 1
    ones, zeros = np.ones(columns), np.zeros(columns)
    fusion = Fusion(node, columns, zeros.astype("int64"), scale=ones, bias=zeros, gain=ones)
    fusion.takes_runtime_scale = node.op in ("int_matmul", "int_conv")
    fusion.takes_row_scales = node.op == "int_matmul" and node.inputs[1].rank == 2
    return fusion


def follow(graph: Graph, fusion: Fusion) -> list[Fusion]:
    """The fusion, and each longer one. Each value has one reader, so nothing is computed twice."""
    chain = [fusion]
    while True:
        fusion = fusion.copy()
        if len(fusion.steps) < _MOST_STEPS and (curve := curve_after(graph, fusion.node)):
            user: Node | None = curve.end
            fusion.steps.append(BoundStep(curve.name, curve.x, curve.y))
        elif found := _slopes(graph, fusion):
            user, fusion.gain = found
            fusion.steps.append(BoundStep("prelu", 1))
        elif (user := graph.only_user(fusion.node)) and not _absorb(fusion, user):
            break
        if user is None:
            break
        if user.op in ("reshape", "cast") and fusion.node.dtype in FLOAT_TYPES and not user.origin:
            user.origin = fusion.node.origin  # the same values, so `verify` can still find them
        fusion.node = user
        chain.append(fusion)
    return chain


def best_fusion(graph: Graph, chain: list[Fusion]) -> Fusion:
    def is_stored(fusion: Fusion) -> bool:
        """Bytes that are only dequantized are best stored as bytes."""
        return base(fusion.node).op != "dequantize" or graph.users(fusion.node)[0].op == "result"

    if tabled := _ending_in_table(graph, chain):
        further = [] if tabled.gate else _past_table(graph, tabled)
        return next(filter(is_stored, reversed(further)), tabled)
    return next(filter(is_stored, reversed(chain)))


def longest_fusion(graph: Graph, product: Node, group_scales: Node | None = None) -> Fusion:
    start = replace(empty_fusion(product), row_scales=group_scales)
    return best_fusion(graph, follow(graph, start))
