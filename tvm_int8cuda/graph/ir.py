"""Nodes, and a graph that knows who reads each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..support import dims
from ..support.dims import Dim, Shape
from .magnitude import Magnitude

VIEWS = ("reshape", "transpose")


@dataclass(frozen=True)
class Origin:
    """How to get a node's value from the tensors of the file that it came from."""

    operator: str
    tensors: tuple[str, ...]
    read: Callable[[Mapping[str, np.ndarray]], np.ndarray]

    def then(self, change: Callable[[np.ndarray], np.ndarray]) -> Origin:
        return Origin(self.operator, self.tensors, lambda values: change(self.read(values)))


class Packing(NamedTuple):
    """How padding is skipped: see passes/padding/skip_padding.py."""

    mask: str  # the input that is 0 at padded positions
    is_visible: bool  # an output may have zeros where the model computes something


@dataclass(eq=False, repr=False)
class Node:
    """One tensor, and the operator that makes it. ops.py builds them."""

    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: str
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    name: str = ""  # of the model's node that it came from, for the user's eyes only
    magnitude: Magnitude | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def elements(self) -> int:
        """At the largest size."""
        return dims.largest(self.size)

    @property
    def is_constant(self) -> bool:
        """Plain numbers, as opposed to sizes that depend on symbols."""
        return self.op == "const" and self.value.dtype != object

    @property
    def value(self) -> np.ndarray:
        return self.attrs["value"]

    @property
    def scalar(self) -> Any:
        """The number that a one-element constant holds; None for any other node."""
        return self.value.item() if self.is_constant and self.size == 1 else None

    def fits(self, dtype: str) -> bool:
        """Whether it is a constant that the type holds exactly."""
        return self.is_constant and bool((self.value.astype(dtype) == self.value).all())

    def __repr__(self) -> str:
        return f"{self.op} {self.dtype}{list(self.shape)}"

    def inherit(self, name: str) -> None:
        """Gives the name to this node, and to all before it that have none yet."""
        stack = [self] if name else []
        while stack:
            node = stack.pop()
            if not node.name and node.op not in ("const", "input"):
                node.name = name
                stack += node.inputs

    def adopt(self, origin: Origin | None) -> None:
        """Takes the origin, and hands it on to what this node is only a view of."""
        node = self
        while origin and node.origin is None and node.op != "const":
            node.origin = origin
            if node.op not in VIEWS:
                break
            origin = origin.then(_undo(node))
            node = node.inputs[0]


def _undo(view: Node) -> Callable[[np.ndarray], np.ndarray]:
    if view.op == "transpose":
        inverse = np.argsort(view.attrs["axes"])
        return lambda array: array.transpose(inverse)
    shape: Any = view.inputs[0].shape
    return lambda array: array.reshape(shape)


def in_order(roots: Iterable[Node], skip: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they depend on, inputs first. Not recursive: graphs are deep."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            ordered[node] = None
        elif node not in ordered and not (skip and skip(node)):
            stack.append((node, True))
            stack.extend((each, False) for each in reversed(node.inputs) if each not in ordered)
    return list(ordered)


class Graph:
    """Only nodes that an output depends on belong to it, so building one to look at is free."""

    def __init__(self, inputs: Mapping[str, Node], outputs: Mapping[str, Node]) -> None:
        self.inputs = dict(inputs)
        self.int8_ops = 0  # quantized products and convolutions, as the model had them
        self.notes: list[str] = []  # what was left unfused, and why
        self.packing: Packing | None = None
        self.padding_reason = ""  # why it is kept or skipped
        self.largest_score = np.inf  # in any masked attention: see passes/padding/score_limit.py
        self.narrows = False  # fp16 stands in for wider floats, so an overflow in it is an error
        self.counted: tuple[tuple[str, int], ...] = ()  # as in Signature
        self._names = tuple(outputs)
        self._result = Node("result", tuple(outputs.values()), (), "")
        self._users: dict[Node, Counter[Node]] = {}
        self._attach(self._result)

    @property
    def outputs(self) -> dict[str, Node]:
        return dict(zip(self._names, self._result.inputs, strict=True))

    def nodes(self) -> list[Node]:
        return in_order(self._result.inputs)

    def find(self, *ops: str) -> Iterator[Node]:
        """In order, skipping any that the caller removes meanwhile."""
        return (n for n in self.nodes() if n in self._users and (not ops or n.op in ops))

    def users(self, node: Node) -> list[Node]:
        """A graph output has the user "result"."""
        return list(self._users.get(node, ()))

    def only_user(self, node: Node) -> Node | None:
        users = self._users.get(node, Counter())
        return next(iter(users)) if users.total() == 1 else None

    def readers(self, node: Node) -> list[Node]:
        """Users, looking through reshapes."""
        found = self.users(node)
        for user in found:
            found += self.users(user) if user.op == "reshape" else []
        return list(dict.fromkeys(user for user in found if user.op != "reshape"))

    def replace(self, old: Node, new: Node) -> None:
        assert (old.shape, old.dtype) == (new.shape, new.dtype), (old, new)
        users = self._users.get(old)
        if not users or old is new:
            return
        moved = Counter(users)  # before `new` is attached, as it may read `old` itself
        self._attach(new)
        new.adopt(old.origin)
        new.inherit(old.name)
        view = new
        while view.magnitude is None and old.magnitude:
            view.magnitude = old.magnitude
            view = view.inputs[0] if view.op in VIEWS else view
        for user, count in moved.items():
            user.inputs = tuple(new if each is old else each for each in user.inputs)
            self._users[new][user] += count
            del users[user]
        self._detach(old)

    def rewrite(self, *rules: Callable[[Node], Node | None]) -> None:
        """Replaces nodes with what the first rule to answer gives, until none answers."""
        changed = True
        while changed:
            changed = False
            for node in self.find():
                new = next(filter(None, (rule(node) for rule in rules)), node)
                if new is not node:
                    self.replace(node, new)
                    changed = True

    def _attach(self, root: Node) -> None:
        stack = [] if root in self._users else [root]
        self._users.setdefault(root, Counter())
        while stack:
            node = stack.pop()
            for each in node.inputs:
                if each not in self._users:
                    self._users[each] = Counter()
                    stack.append(each)
                self._users[each][node] += 1

    def _detach(self, root: Node) -> None:
        stack = [root]
        while stack:
            node = stack.pop()
            if node in self._users and not self._users[node]:
                del self._users[node]
                for each in set(node.inputs):
                    del self._users[each][node]
                    stack.append(each)
