"""Structural patterns, so that a rewrite reads as pattern, check and replacement.

A pattern is an `Op`; a name, which captures any node, and the same one each time that it appears;
or a number, which matches a one-element constant of that value.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..problems.elementwise import ELEMENTWISE
from .ir import Node

T = TypeVar("T")
Captures = dict[str, Node]


class Op:
    """A node with one of these operators and these attributes, whose first inputs match.

    The operands of a commutative operator match in either order. `named` captures the node.
    """

    def __init__(
        self, ops: str | tuple[str, ...], *inputs: "Pattern", named: str = "", **attrs: Any
    ) -> None:
        self.ops = (ops,) if isinstance(ops, str) else ops
        self.inputs, self.named, self.attrs = inputs, named, attrs


Pattern = Op | str | float


def _match(pairs: list[tuple[Pattern, Node]], found: Captures) -> Iterator[Captures]:
    if not pairs:
        yield found
        return
    (pattern, node), *rest = pairs
    if isinstance(pattern, str):
        if found.get(pattern, node) is node:
            yield from _match(rest, found | {pattern: node})
    elif not isinstance(pattern, Op):
        if node.scalar == pattern:
            yield from _match(rest, found)
    elif node.op in pattern.ops and pattern.attrs.items() <= node.attrs.items():
        rest = [(pattern.named, node), *rest] if pattern.named else rest
        commutes = node.op in ELEMENTWISE and ELEMENTWISE[node.op].commutes
        for inputs in (node.inputs, node.inputs[::-1]) if commutes else (node.inputs,):
            yield from _match([*zip(pattern.inputs, inputs, strict=False), *rest], found)


def matches(pattern: Pattern, node: Node) -> Iterator[Captures]:
    """Each way in which the node matches."""
    return _match([(pattern, node)], {})


def rule(*patterns: Op) -> Callable[[Callable[..., T | None]], Callable[[Node], T | None]]:
    """Calls a function with the node and each match's captures, until it returns a result."""

    def decorate(function: Callable[..., T | None]) -> Callable[[Node], T | None]:
        @functools.wraps(function)
        def apply(node: Node) -> T | None:
            ways = (way for each in patterns if node.op in each.ops for way in matches(each, node))
            return next((x for way in ways if (x := function(node, **way)) is not None), None)

        return apply

    return decorate
