"""Finds where Q, K and V lie by token, and has what precedes attention done in few kernels.

Attention reads heads in place, out of any columns of a projection. Scales and quantization move back
into that projection's epilogue. What cannot, such as rotary positions, is one kernel for all three.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...graph import ops
from ...graph.ir import Graph, Node, Origin
from ...graph.kernels import KernelCall, base
from ...problems import PrepareHeads
from ...problems.base import BYTES
from ...problems.kinds.heads import PARTS, PartScalars
from ...strategy.selection import Strategy
from ...support import dims
from ...support.dims import Shape
from ..analysis.strides import Run, Strides, axis_of, is_move, strides_through
from ..canonical.find_layer_norm import NORMS
from ..match import FLOAT_TYPES, scaled, static_params
from ..precision.tolerances import fits_half
from .find_rotation import Order, Rotation, RotationFinder, by_head
from .scores import Rounding

_LONGEST_CHAIN = 40


@dataclass(frozen=True)
class HeadNorm:
    kind: str
    gamma: np.ndarray
    beta: np.ndarray
    epsilon: float


@dataclass(frozen=True)
class Part:
    """Some columns of `source`, after `early`, the norm, the rotation and `scalings`."""

    source: Node  # [batch, tokens, width]
    offset: int
    heads: int  # that differ: each may serve several of Q's
    size: int
    scalings: tuple[Node, ...] = ()  # each scales, casts or (de)quantizes all elements alike
    early: tuple[Node, ...] = ()
    norm: HeadNorm | None = None
    rotation: Rotation | None = None
    origin: Origin | None = None

    @property
    def width(self) -> int:
        return dims.largest(self.source.shape[2])

    @property
    def changes_heads(self) -> bool:
        return bool(self.norm or self.rotation)


def _scaling_input(node: Node) -> Node | None:
    """The input of a node that does the same to every element."""
    if found := scaled(node):
        return found[0]
    is_float_cast = node.op == "cast" and {node.dtype, node.inputs[0].dtype} <= set(FLOAT_TYPES)
    return node.inputs[0] if is_float_cast or static_params(node) else None


def replayed(x: Node, scalings: tuple[Node, ...]) -> Node:
    for scaling in scalings:
        source = _scaling_input(scaling)
        inputs = [x if each is source else ops.reshape(each, ()) for each in scaling.inputs]
        x = ops.make(scaling.op, inputs, x.shape, scaling.dtype)
    return x


def _gain(scalings: tuple[Node, ...]) -> float:
    gains = [found[1] for scaling in scalings if (found := scaled(scaling))]
    for scaling in scalings:
        if params := static_params(scaling):
            gains.append(params[0] if scaling.op == "dequantize" else 1 / params[0])
    return math.prod(gains)


def _zero(scaling: Node) -> int:
    return scaling.inputs[2].scalar if static_params(scaling) else 0


def _last_linear(scalings: tuple[Node, ...]) -> int:
    """Where the last stretch begins that rounds only at its end."""
    return max((i for i, scaling in enumerate(scalings) if scaling.op == "dequantize"), default=0)


def _without_idle(scalings: tuple[Node, ...]) -> tuple[Node, ...]:
    """Quantizers rescale a tensor and its scale alike, which gives the same bytes back."""
    while scalings and scalings[at := _last_linear(scalings)].op == "dequantize":
        first, last = scalings[at], scalings[-1]
        if (first.inputs[0].dtype, _zero(first)) != (last.dtype, _zero(last)):
            break
        limits = np.iinfo(last.dtype).min - _zero(last), np.iinfo(last.dtype).max - _zero(last)
        if not Rounding(_gain(scalings[at:]), *limits).keeps(Rounding(1, *limits)):
            break
        scalings = scalings[:at]
    return scalings


def _expected(
    shape: Shape, batch: dims.Dim, head: dims.Dim, token: dims.Dim, group: int
) -> Strides:
    """The axes of heads with those strides, each repeated `group` times."""
    heads = [(dims.largest(shape[1]) // group, head), (group, 0)]
    runs: list[Sequence[Run]] = [[(shape[0], batch)], heads, [(shape[2], token)], [(shape[3], 1)]]
    return Strides(0, tuple(map(axis_of, runs)))


def _group(strides: Strides) -> int:
    extent, stride = (strides.axes[1] or ((1, 0),))[-1]
    return dims.largest(extent) if stride == 0 else 1


def _in_place(source: Node, strides: Strides | None, shape: Shape) -> Part | None:
    batch, heads, tokens, size = shape
    width = dims.divide(source.size, batch * tokens)
    if not (strides and isinstance(width, int) and isinstance(strides.offset, int)):
        return None
    expected = _expected(shape, tokens * width, size, width, _group(strides))
    rows, distinct = (
        ops.reshape(source, (batch, tokens, width)),
        dims.largest(heads) // _group(strides),
    )
    part = Part(rows, strides.offset, distinct, dims.largest(size))
    # Heads of another size are not read by a kernel as they are: see pad_heads.py.
    is_aligned = part.size % 8 or not (width % 8 or part.offset % 8)
    fits = part.offset + part.heads * part.size <= width and is_aligned
    return part if fits and strides.axes == expected.axes else None


def _order_of(source: Node, strides: Strides | None, shape: Shape) -> Order | None:
    """If the heads are all of `source`, with its first three axes in any order."""
    if not strides or strides.offset != 0 or dims.product(source.shape[3:]) != shape[3]:
        return None
    for order in itertools.permutations(range(3)) if source.rank > 3 else ():
        apart = (dims.product(source.shape[axis + 1 :]) for axis in order)
        extents = [source.shape[axis] for axis in order]
        extents[1] *= _group(strides)
        if (*extents,) == shape[:3] and strides == _expected(shape, *apart, _group(strides)):  # type: ignore[call-arg, arg-type]
            return order
    return None


def _origin(x: Node) -> Origin | None:
    if x.origin or not x.inputs or not (inner := x.inputs[0].origin):
        return x.origin
    if x.op == "transpose":
        return inner.then(lambda array: array.transpose(x.attrs["axes"]))
    return inner if x.op == "reshape" and x.shape[-2:] == x.inputs[0].shape[-2:] else None


def _origin_by_token(x: Node, heads: int) -> Origin | None:
    def change(array: np.ndarray) -> np.ndarray:
        array = array.reshape(-1, dims.largest(x.shape[1]), *array.shape[-2:])
        distinct = array[:, :: array.shape[1] // heads].swapaxes(1, 2)
        return distinct.reshape(*distinct.shape[:2], -1)

    origin = _origin(x)
    return origin and origin.then(change)


def by_token(x: Node) -> Part:
    """A copy of [batch, heads, tokens, size], as a last resort."""
    batch, heads, tokens, size = x.shape
    source = ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * size))
    return Part(source, 0, dims.largest(heads), dims.largest(size))


def _chain(x: Node) -> list[Node]:
    """Back through moves and scalings, as far as they go. The earliest node comes first."""
    chain = [x]
    while len(chain) < _LONGEST_CHAIN:
        if not (x := x.inputs[0] if is_move(x) else _scaling_input(x)):  # type: ignore[assignment]
            break
        chain.append(x)
    return chain[::-1]


def _scalings(chain: list[Node]) -> tuple[Node, ...]:
    return tuple(node for node in chain if not is_move(node))


def head_count(q: Node) -> dims.Dim:
    """Of [batch * heads, tokens, size], from where its heads lie. 1 if that does not tell."""
    chain = _chain(q)
    for at, node in enumerate(chain if q.rank == 3 else ()):
        strides = strides_through(node, chain[at + 1 :])
        if strides and strides.axes[0] and strides.axes[0][-1][1] == q.shape[2]:
            return strides.axes[0][-1][0]
    return 1


class OperandReader:
    def __init__(self, graph: Graph, strategy: Strategy, half: bool) -> None:
        self._graph, self._strategy, self.half = graph, strategy, half
        self._rotations = RotationFinder(graph)

    def _norm(self, node: Node) -> tuple[Node, HeadNorm] | None:
        if node.op in NORMS and all(x.is_constant for x in node.inputs[1:]):
            x, gamma, beta = node.inputs
            kind, epsilon = node.op.removesuffix("_norm"), node.attrs["epsilon"]
            return x, HeadNorm(kind, gamma.value, beta.value, epsilon)
        return None

    def _changed(self, node: Node, order: Order) -> Part | None:
        """The heads that `node` holds, if it ends a rotation or a norm."""
        if rotated := self._rotations.find(node, order):
            part = self._read(rotated[0])
            if part.rotation or (part.norm and part.scalings):
                part = by_token(rotated[0])
            early = part.early + part.scalings
            return replace(part, early=early, scalings=(), rotation=rotated[1])
        if node.rank == 4 and (normed := self._norm(node)):
            part = self._read(by_head(normed[0], order), plain=True)
            return replace(part, early=part.scalings, scalings=(), norm=normed[1])
        return None

    def _read(self, x: Node, plain: bool = False) -> Part:
        chain, found, copied = _chain(x), list[Part](), by_token(x)
        for at, node in enumerate(chain):
            strides, scalings = strides_through(node, chain[at + 1 :]), _scalings(chain[at + 1 :])
            order = _order_of(node, strides, x.shape)
            if order and not plain and (part := self._changed(node, order)):
                if _last_linear(_without_idle(scalings)) == 0:
                    return replace(part, scalings=scalings)
            if part := _in_place(node, strides, x.shape):
                found.append(replace(part, scalings=scalings))
            elif order and not scalings and by_head(node, order).shape[1] != x.shape[1]:
                copied = by_token(by_head(node, order))
        # The widest source is the projection itself. Among equals, the last has the fewest scalings.
        found = [part for part in found if part.heads == found[0].heads]
        return max(reversed(found), key=lambda part: part.width, default=copied)

    def read(self, x: Node, plain: bool = False) -> Part:
        """From [batch, heads, tokens, size]. If `plain`, norms and rotations are left as they are."""
        part = self._read(x, plain)
        origin = _origin_by_token(x, part.heads)
        return replace(part, scalings=_without_idle(part.scalings), origin=origin)

    def _prepared(self, parts: list[Part], dtype: str) -> list[Part] | None:
        """By one kernel. Parts whose heads change come first."""
        sources, scalars = [], []
        for part in parts:
            early, late = (part.early, part.scalings) if part.changes_heads else (part.scalings, ())
            done, early = early[: _last_linear(early)], early[_last_linear(early) :]
            source = replayed(part.source, done)
            if source.dtype == "float32" and self.half and fits_half(source):
                source = ops.cast(source, "float16")
            sources.append(source)
            zero = _zero(early[0]) if source.dtype in BYTES else 0
            out_zero = _zero(part.scalings[-1]) if dtype in BYTES else 0
            gain = _gain(late) * (1 if part.norm else _gain(early))
            epsilon = part.norm.epsilon / _gain(early) ** 2 if part.norm else 0
            scalars.append(PartScalars(zero, gain, out_zero, epsilon))
        first, (batch, length, _) = parts[0], parts[0].source.shape
        problem = PrepareHeads(
            *(batch, length, first.size, sources[0].dtype, dtype),
            heads=tuple(part.heads for part in parts),
            widths=tuple(part.width for part in parts),
            offsets=tuple(part.offset for part in parts),
            changed=sum(part.changes_heads for part in parts),
        )
        operands = dict(zip(PARTS, sources, strict=False), scalars=ops.const(scalars, "float32"))
        if first.norm:
            problem = replace(problem, norm=first.norm.kind)
            affine = [(part.norm.gamma, part.norm.beta) for part in parts if part.norm]
            operands["affine"] = ops.const(affine, "float32")
        if turn := first.rotation:
            shape = ops.broadcast_shape(turn.cos.shape, turn.sin.shape, (length, first.size))
            problem = replace(
                problem, rotary_size=turn.size, interleaved=turn.interleaved, tables=shape[0]
            )
            operands.update(cos=ops.broadcast(turn.cos, shape), sin=ops.broadcast(turn.sin, shape))
        if len({x.dtype for x in sources}) > 1 or not self._strategy.takes(problem):
            return None
        out = KernelCall(problem, operands, name=base(first.source).name).outputs()["out"]
        out.adopt(side_by_side([(part.origin, part.heads * part.size) for part in parts]))
        starts = itertools.accumulate((part.heads * part.size for part in parts), initial=0)
        return [Part(out, at, p.heads, p.size) for p, at in zip(parts, starts, strict=False)]

    def stored(self, parts: list[Part], dtype: str) -> list[Part | None]:
        """The same with nothing left to do, as `dtype`. None where no kernel takes a part."""
        shared: dict[Node, Node] = {}
        done = [_in_projection(part, parts, dtype, shared) for part in parts]
        # A quantizer joins a kernel that is there anyway, so that one GEMM can make all parts.
        joins = any(part.changes_heads for part in parts) and dtype in BYTES
        waiting = [i for i, part in enumerate(parts) if not done[i] or (joins and part.scalings)]
        waiting.sort(key=lambda i: not parts[i].changes_heads)
        while waiting:
            alike = [i for i in waiting if _can_share_kernel(parts[waiting[0]], parts[i])]
            for members in (alike, alike[:1]):
                if not done[members[0]] and (
                    made := self._prepared([parts[i] for i in members], dtype)
                ):
                    for i, part in zip(members, made, strict=True):
                        done[i] = part
                    break
            waiting = [i for i in waiting if i not in members]
        return done


def _can_share_kernel(first: Part, part: Part) -> bool:
    def changes(each: Part) -> object:
        return each.rotation, each.norm and each.norm.kind

    alike = not part.changes_heads or changes(part) == changes(first)
    return alike and part.source.shape[:2] == first.source.shape[:2]


def _in_projection(
    part: Part, all_parts: list[Part], dtype: str, shared: dict[Node, Node]
) -> Part | None:
    """With its scalings applied to all of its source, whose epilogue can absorb them."""
    if part.changes_heads:
        return None
    siblings = [each for each in all_parts if base(each.source) is base(part.source)]
    if not part.scalings or part.width == part.heads * part.size:
        source = replayed(part.source, part.scalings)
        source.adopt(part.origin if part.scalings else None)
        return Part(ops.cast(source, dtype), part.offset, part.heads, part.size)
    if dtype not in BYTES or part.source.dtype not in FLOAT_TYPES:
        return None
    gains, claims = np.zeros(part.width), np.zeros(part.width)
    for each in siblings:
        if each.changes_heads or _last_linear(each.scalings) or each.width != part.width:
            return None
        columns = np.s_[each.offset : each.offset + each.heads * each.size]
        gains[columns] = _gain(each.scalings)
        claims[columns] += 1
    if claims.max() > 1 or len({_zero(each.scalings[-1]) for each in siblings}) > 1:
        return None
    ratios = ops.multiply(ops.cast(part.source, "float32"), ops.const(gains, "float32"))
    source = ops.quantize(ratios, ops.const(1, "float32"), part.scalings[-1].inputs[2])
    if claims.all():
        in_order = sorted(siblings, key=lambda each: each.offset)
        source.adopt(side_by_side([(each.origin, each.heads * each.size) for each in in_order]))
    return Part(shared.setdefault(base(part.source), source), part.offset, part.heads, part.size)


def without_gain(part: Part) -> tuple[Part, float]:
    """For floats, whose constant factor attention can apply to its own results."""
    if part.changes_heads:
        return part, 1.0
    rounded = [i for i, scaling in enumerate(part.scalings) if static_params(scaling)]
    kept = rounded[-1] + 1 if rounded else 0
    if kept == len(part.scalings) or not fits_half(replayed(part.source, part.scalings[:kept])):
        return part, 1.0
    return replace(part, scalings=part.scalings[:kept], origin=None), _gain(part.scalings[kept:])


def side_by_side(parts: list[tuple[Origin | None, int]]) -> Origin | None:
    """Of a tensor whose rows join those of several, each of some width."""
    known = [(origin, width) for origin, width in parts if origin]
    if len(known) < len(parts):
        return None
    return Origin(
        ", ".join(origin.operator for origin, _ in known),
        tuple(name for origin, _ in known for name in origin.tensors),
        lambda values: np.concatenate([o.read(values).reshape(-1, n) for o, n in known], -1),
    )
