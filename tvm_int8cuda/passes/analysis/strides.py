"""Follows a tensor back through reshapes, transposes, slices and repeats, by their strides."""

from collections.abc import Iterable
from typing import NamedTuple

from ...graph.ir import Node
from ...support import dims
from ...support.dims import Dim, Shape

Run = tuple[Dim, Dim]  # an extent and its stride
Axis = tuple[Run, ...]  # outermost first


def axis_of(runs: Iterable[Run]) -> Axis:
    """In the fewest runs, so that equal axes compare equal."""
    joined: list[Run] = []
    for extent, stride in runs:
        if joined and joined[-1][1] == extent * stride:
            extent = extent * joined.pop()[0]
        if extent != 1:
            joined.append((extent, stride))
    return tuple(joined)


class Strides(NamedTuple):
    """Where each element lies in another tensor's memory."""

    offset: Dim
    axes: tuple[Axis, ...]

    @staticmethod
    def of(shape: Shape) -> "Strides":
        strides = [dims.product(shape[i + 1 :]) for i in range(len(shape))]
        return Strides(0, tuple(axis_of([run]) for run in zip(shape, strides, strict=True)))

    def reshaped(self, shape: Shape) -> "Strides | None":
        left, axes = list(axis_of(run for axis in self.axes for run in axis)), []
        for wanted in shape:
            taken = []
            while wanted != 1:
                extent, stride = left.pop(0)
                if (rest := dims.divide(wanted, extent)) is not None:
                    taken.append((extent, stride))
                    wanted = rest
                elif (rest := dims.divide(extent, wanted)) is not None:
                    taken.append((wanted, rest * stride))
                    left.insert(0, (rest, stride))
                    break
                else:
                    return None
            axes.append(tuple(taken))
        return Strides(self.offset, tuple(axes))

    def after(self, move: Node) -> "Strides | None":
        if move.op == "reshape":
            return self.reshaped(move.shape)
        if move.op == "transpose":
            return Strides(self.offset, tuple(self.axes[i] for i in move.attrs["axes"]))
        if move.op == "broadcast":
            axes = ((),) * (move.rank - len(self.axes)) + self.axes
            pairs = zip(axes, move.shape, strict=True)
            return Strides(self.offset, tuple(axis or axis_of([(n, 0)]) for axis, n in pairs))
        at = move.attrs["axis"]
        if len(self.axes[at]) != 1:
            return None
        extent, stride = self.axes[at][0]
        if move.op == "slice":
            start, run = move.attrs["start"], (move.shape[at], stride * move.attrs["step"])
        else:
            index = move.inputs[1].scalar
            start, run = index + extent if index < 0 else index, (1, 0)
        axes = (*self.axes[:at], axis_of([run]), *self.axes[at + 1 :])
        return Strides(self.offset + start * stride, axes).reshaped(move.shape)


def is_move(node: Node) -> bool:
    picks_one = node.op == "take" and node.inputs[1].scalar is not None
    return picks_one or node.op in ("reshape", "transpose", "broadcast", "slice")


def strides_through(source: Node, chain: Iterable[Node]) -> Strides | None:
    """Of the last of `chain` in `source`. Nodes that move nothing are passed over."""
    strides: Strides | None = Strides.of(source.shape)
    for node in filter(is_move, chain):
        strides = strides and strides.after(node)
    return strides
