"""Proves what a model does with its padding mask, from the intervals of what it computes from it."""

import functools
import math
from dataclasses import dataclass

from ...graph import ops
from ...graph.ir import Node, in_order
from ...graph.kernels import KernelCall, base
from ...problems import Attention
from ...problems.elementwise import Interval
from ...support import dims
from ..analysis.intervals import Digit, Digits, Intervals

_HIDDEN = 1000  # a key that is this far behind gets a weight of exactly 0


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


@dataclass(frozen=True)
class Mask:
    """An input of batch by length, in a sequence where it is 0, or from 1 to `largest`."""

    node: Node
    largest: int

    def _digits(self, name: str, stride: dims.Dim, entries: dims.Dim) -> set[Digit]:
        """For a token's place and its sequence, which have these strides."""
        batch, length = self.node.shape
        both = Digit("entry", batch, entries), Digit(name, length, stride)
        return {digit for digit in both if digit.extent != 1}

    def _given(self, padded: str, node: Node, digits: Digits) -> Interval | None:
        def is_at(name: str) -> bool:
            return self._digits(name, 1, node.shape[1]) <= set(digits)

        if node is not self.node:
            return None
        if padded and is_at(padded):
            return 0, 0
        if is_at("query") or is_at("key"):
            return 1, self.largest
        is_own = node.shape[0] == 1 or Digit("entry", *node.shape) in digits
        return (0, self.largest) if is_own else None

    @functools.cached_property
    def _where_padded(self) -> dict[str, Intervals]:
        """If that token is padding, and any other that is named is real."""
        return {
            name: Intervals(functools.partial(self._given, name)) for name in ("", "key", "row")
        }

    def at_padded_rows(self, user: Node, x: Node) -> Interval | None:
        """Of an operand of a node that has a row for each token."""
        width = user.shape[-1]
        digits = self._digits("row", width, width * self.node.shape[1])
        return self._where_padded["row"].of_operand(user, x, tuple(digits))

    def _added(self, call: KernelCall, padded: str) -> dict[str, Interval]:
        """What each operand adds to a real query's score."""
        found = {}
        for name, x in masking_operands(call).items():
            shape = call.problem.inputs[name].shape
            wanted = zip(("entry", "query", "key"), (0, 2, 3), (0, 1, 1), strict=True)
            digits = tuple(
                Digit(index, shape[axis], dims.product(shape[axis + 1 :]))
                for index, axis, own in wanted
                if shape[axis] == self.node.shape[own] != 1
            )
            interval = self._where_padded[padded].of(ops.reshape(x, shape), digits)
            found[name] = interval or (-math.inf, math.inf)
        return dict.fromkeys(("mask", "bias"), (0.0, 0.0)) | found

    def hides_padding(self, call: KernelCall, largest_score: float) -> bool:
        """Whether a real query gives no weight to padding, as its own key is always far ahead."""
        assert isinstance(call.problem, Attention)
        real, padded = self._added(call, ""), self._added(call, "key")
        own = real["mask"][0] + real["bias"][0]
        other = max(padded[name][1] for name in ("mask", "outside") if name in padded)
        return other + padded["bias"][1] < own - 1e-6 * abs(own) - 2 * largest_score - _HIDDEN

    def hides_only_padding(self, call: KernelCall) -> bool:
        return all(interval == (0, 0) for interval in self._added(call, "").values())
