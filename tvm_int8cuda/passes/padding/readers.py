"""Follows an encoder's results to the outputs, to prove that none of those shows a skipped row."""

from dataclasses import dataclass, field

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import base
from ...problems.elementwise import ELEMENTWISE, REDUCTIONS
from ...support import dims
from ..match import either_order
from .masks import CannotSkipError, Mask, label

_MOST_AT_AN_END = 4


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


@dataclass
class Readers:
    """What must be done so that no output can tell."""

    leading: int = 0  # tokens at the start of each sequence that are read, even if they are padding
    trailing: int = 0  # the same at its end
    # Products with the mask whose other factor may have made NaN of a skipped row's zeros.
    unsafe: list[Node] = field(default_factory=list)

    def blank_exactly(self, graph: Graph, mask: Node) -> None:
        for product in dict.fromkeys(self.unsafe):
            padded = ops.reshape(ops.elementwise("equal", mask, 0), (*product.shape[:-1], 1))
            graph.replace(product, ops.elementwise("where", padded, 0, product))


def tokens_at_the_ends(user: Node, x: Node, frame: dims.Shape) -> list[int] | None:
    """Their places, which are negative if counted from the end, if it reads no others."""
    if user.op not in ("take", "slice") or user.attrs["axis"] != 1 or x.shape[:2] != frame:
        return None
    length = frame[1]
    if user.op == "take":
        if not user.inputs[1].is_constant:
            return None
        picked = [at + length if at < 0 else at for at in user.inputs[1].value.ravel().tolist()]
    elif isinstance(count := user.shape[1], int):
        picked = [user.attrs["start"] + i * user.attrs["step"] for i in range(count)]
    else:
        return None
    near = range(-_MOST_AT_AN_END, _MOST_AT_AN_END)
    ends = [at if at in near else at - length for at in picked]
    return ends if all(at in near for at in ends) else None


def _blanks_padding(mask: Mask, user: Node, x: Node) -> bool:
    if user.op == "multiply":
        return any(a is x and mask.at_padded_rows(user, b) == (0, 0) for a, b in either_order(user))
    if user.op == "where" and user.inputs.count(x) == 1 and user.inputs[0] is not x:
        return mask.at_padded_rows(user, user.inputs[0]) == (user.inputs[2] is x,) * 2
    return False


def find_readers(graph: Graph, mask: Mask, exits: list[tuple[Node, Node]]) -> Readers:
    """`exits` are the packed tensors that are read outside, each with a reader."""
    rows, found, seen = mask.node.size, Readers(), set()
    zeros, waiting = {base(x) for x, _ in exits}, list(exits)
    for x, user in waiting:
        if user.op == "result":
            raise CannotSkipError("an output shows the padded positions")
        if (ends := tokens_at_the_ends(user, x, mask.node.shape)) is not None:
            found.leading = max([found.leading, *(at + 1 for at in ends)])
            found.trailing = max([found.trailing, *(-at for at in ends)])
        elif user.op != "reshape" and not (
            stays_in_rows(user) and is_by_row(x, rows) and user.shape[:-1] == x.shape[:-1]
        ):
            raise CannotSkipError(f"{label(user)} reads the padded positions")
        elif not _blanks_padding(mask, user, x):
            waiting += [(user, each) for each in graph.users(user) if user not in seen]
            seen.add(user)
        elif user.op == "multiply" and base(x) not in zeros:
            found.unsafe.append(user)
    return found
