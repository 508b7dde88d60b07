"""What a model does with its padding mask, found by trying masks on the part that reads only that."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...graph import ops
from ...graph.interpreter import interpret
from ...graph.ir import Graph, Node, in_order
from ...graph.kernels import KernelCall, base
from ...problems import Arrays, Attention, PlaceTokens
from ...problems.elementwise import ELEMENTWISE, REDUCTIONS
from ...support import dims
from ..match import either_order

_HIDDEN = 1000  # a key that is this far behind gets a weight of exactly 0
_MOST_LEADING = 4


class CannotSkipError(Exception):
    """Why the padding has to be computed."""


def label(node: Node) -> str:
    kind = node.attrs["problem"].op if node.op == "kernel" else node.op
    return f"{kind} {node.name!r}" if node.name else kind


def sources(node: Node) -> set[Node]:
    return {each for each in in_order([node]) if each.op in ("input", "foreign")}


def masking_operands(call: KernelCall) -> dict[str, Node]:
    """Of an attention. DeBERTa's terms are scores like any other, and hide no key."""
    given = (name for name in call.operands if name in ("mask", "outside", "bias"))
    return {n: x for n in given if base(x := call.operands[n]).attrs.get("name") != "scores"}


class MaskTrials:
    """Masks of each kind: with holes, padded on either side, nearly empty, and empty."""

    def __init__(self, mask: Node) -> None:
        self.mask = mask
        caps = dict.fromkeys(dims.symbols(mask.shape), 300)
        caps |= dict.fromkeys(dims.symbols(mask.shape[:1]), 3)
        self.sizes = {symbol: min(symbol.limit, cap) for symbol, cap in caps.items()}
        batch, length = (dims.substitute(dim, self.sizes) for dim in mask.shape)
        rng, at = np.random.default_rng(0), np.arange(length)
        holes, ends = rng.random((batch, length)) < 0.5, rng.integers(0, length, (batch, 1))
        kinds = (holes, ~holes, at <= ends, at >= ends, at == ends, holes & False)
        self.masks = [kind.astype(mask.dtype) for kind in kinds]

    def reads_only_mask(self, node: Node) -> bool:
        nodes = in_order([node])
        sized = dims.symbols(dim for each in nodes for dim in each.shape)
        return sources(node) <= {self.mask} and set(sized) <= set(self.sizes)

    def values(self, nodes: dict[str, Node]) -> Iterator[tuple[np.ndarray, Arrays]]:
        part = Graph({"mask": self.mask}, nodes)
        return ((mask, interpret(part, {"mask": mask}, self.sizes)) for mask in self.masks)

    def is_where_padded(self, node: Node, whole: Node, value: bool) -> bool:
        """Whether the node, broadcast to `whole`, is always this at padded positions."""
        if not self.reads_only_mask(node):
            return False
        by_row = ops.broadcast(node, (*whole.shape[:-1], 1))
        return all(
            (found["x"].reshape(mask.size, -1)[mask.ravel() == 0] == value).all()
            for mask, found in self.values({"x": by_row})
        )

    def _added_to_scores(self, call: KernelCall, leading: int) -> Iterator[tuple[np.ndarray, ...]]:
        """For a sample of the kept queries of each sequence; and which of its keys are kept."""
        problem = call.problem
        assert isinstance(problem, Attention)
        operands = {
            name: ops.reshape(x, problem.inputs[name].shape)
            for name, x in masking_operands(call).items()
        }
        if not all(map(self.reads_only_mask, operands.values())):
            raise CannotSkipError(
                f"the mask or bias of attention {call.name!r} depends on more than the padding"
            )
        sized = replace(problem, bias=problem.bias if "bias" in operands else None).at(self.sizes)
        for mask, found in self.values(operands):
            kept = PlaceTokens(len(mask), mask.shape[1], mask.dtype.name, leading).kept(mask)
            for entry in range(min(len(mask), 3)):
                queries = np.flatnonzero(kept[entry])
                if len(queries):
                    queries = queries[:: len(queries) // 8 + 1]
                    keys = np.arange(mask.shape[1])
                    yield sized.added_to_scores(found, entry, queries, keys), kept[entry]

    def hides_padding(self, call: KernelCall, leading: int) -> bool:
        """Whether no kept query gives any weight to a key that is dropped."""
        for added, kept in self._added_to_scores(call, leading):
            if kept.all():
                continue
            if added.ndim == 0:
                return False
            best, dropped = (added[..., part].max(-1).astype("float64") for part in (kept, ~kept))
            if not (dropped < best - _HIDDEN).all():
                return False
        return True

    def hides_only_padding(self, call: KernelCall) -> bool:
        return not any(added[..., kept].any() for added, kept in self._added_to_scores(call, 0))


def is_by_row(node: Node, rows: dims.Dim) -> bool:
    """Whether it is one row for each token."""
    return node.rank > 1 and dims.product(node.shape[:-1]) == rows


def stays_in_rows(node: Node) -> bool:
    """Whether each row of it depends only on the same row of its operands."""
    last = node.rank - 1
    if node.op in REDUCTIONS:
        return node.attrs["axes"] == (last,)
    if node.op in ("slice", "concat", "softmax"):
        return node.attrs["axis"] == last
    return node.op in ELEMENTWISE or node.op.endswith("_norm")


def _leading_tokens(user: Node, x: Node, mask: Node) -> int | None:
    """How many of each sequence's first tokens it reads, if it reads no others."""
    if user.op not in ("take", "slice") or user.inputs[0] is not x or user.attrs["axis"] != 1:
        return None
    if user.op == "take":
        picked = user.inputs[1].value.ravel().tolist() if user.inputs[1].is_constant else [-1]
    elif dims.symbols([user.attrs["start"], user.shape[1]]):
        return None
    else:
        start = user.attrs["start"]
        picked = [start + i * user.attrs["step"] for i in range(dims.largest(user.shape[1]))]
    fits = x.shape[:2] == mask.shape and picked and 0 <= min(picked) <= max(picked) < _MOST_LEADING
    return max(picked) + 1 if fits else None


def _blanks_padding(trials: MaskTrials, user: Node, x: Node) -> bool:
    if user.op == "multiply":
        return any(a is x and trials.is_where_padded(b, x, False) for a, b in either_order(user))
    if user.op == "where" and user.inputs.count(x) == 1 and user.inputs[0] is not x:
        return trials.is_where_padded(user.inputs[0], x, user.inputs[2] is x)
    return False


def leading_tokens_needed(graph: Graph, trials: MaskTrials, exits: list[tuple[Node, Node]]) -> int:
    """How many first tokens must be kept so that no output can tell, given who reads packed tensors."""
    rows, leading, seen = trials.mask.size, 0, set()
    waiting = list(exits)
    for x, user in waiting:
        if user.op == "result":
            raise CannotSkipError("an output shows the padded positions")
        if (count := _leading_tokens(user, x, trials.mask)) is not None:
            leading = max(leading, count)
        elif user.op != "reshape" and not (
            stays_in_rows(user) and is_by_row(x, rows) and user.shape[:-1] == x.shape[:-1]
        ):
            raise CannotSkipError(f"{label(user)} reads the padded positions")
        elif user not in seen and not _blanks_padding(trials, user, x):
            seen.add(user)
            waiting += [(user, each) for each in graph.users(user)]
    return leading
