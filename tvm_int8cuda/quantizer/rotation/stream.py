"""Rotating the residual stream, so that each norm's output fits one fixed scale.

Before its gamma and beta, a norm's value has the same length for every token, but a few channels
may hold most of it. Rotated, none does. The rotation folds into the layers that write the stream.
Its inverse, gamma and beta fold into the layers that read the norm.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from ...problems.kinds.norm import hadamard
from ..network import Network, label_of, readers
from .bases import BLOCK, in_blocks, signed_hadamard, signs, stream_rotation
from .parts import Linear, Norm, Residual
from .ranges import STEP, Columns

# A block's range is the larger of its peak with a margin, and a multiple of its deviation.
_MARGIN, _DEVIATIONS = 1.15, 5


@dataclass(eq=False)
class FoldedNorm:
    """A norm that only linear layers and residual sums read."""

    norm: Norm
    linears: list[Linear]
    least_deviation: float = 0.5  # of its value, whose root mean square is 1, whatever was seen
    is_entry: bool = False  # its input is not rotated, so it rotates at run time

    @property
    def rotation(self) -> np.ndarray:
        return signed_hadamard(BLOCK) if self.is_entry else stream_rotation()

    def __post_init__(self) -> None:
        norm = self.norm
        self.seen = Columns(
            norm.input,
            lambda rows: in_blocks(norm.normalized(rows), self.rotation),
            keeps_rows=True,
        )
        self.watched = [self.seen]

    def _ranges(self) -> np.ndarray:
        """One for each block, as what a sample shows in one of its columns may come in another."""
        seen = self.seen
        spread = np.sqrt(np.square(seen.deviation).reshape(-1, BLOCK).mean(1))
        peaks = seen.reach(seen.mean).reshape(-1, BLOCK).max(1)
        ranges = np.maximum(_MARGIN * peaks, _DEVIATIONS * np.maximum(spread, self.least_deviation))
        return np.repeat(ranges, BLOCK)

    def rows(self) -> np.ndarray:
        """Some of its new outputs, up to a factor."""
        return (self.seen.rows() - self.seen.mean) / self._ranges()

    def rewrite(self, net: Network) -> tuple[ir.Value, np.ndarray, np.ndarray]:
        """Returns its new output z, and blocks A and b such that the old one is z @ A + b."""
        norm, mean, rotation = self.norm, self.seen.mean, self.rotation
        units = self._ranges() / (127 * STEP)
        if self.is_entry:
            gamma = np.tile(signs(BLOCK), len(units) // BLOCK) / units / np.sqrt(BLOCK)
            beta = in_blocks(-mean / units, hadamard(BLOCK) / BLOCK)
            z = _times_hadamard(net, norm.with_affine(net, gamma, beta))
        else:
            z = norm.with_affine(net, 1 / units, -mean / units)
        gamma = np.resize(norm.gamma, len(units))
        blocks = units.reshape(-1, BLOCK, 1) * rotation.T * gamma.reshape(-1, 1, BLOCK)
        blocks, offset = blocks.astype("float32"), in_blocks(mean, rotation.T) * gamma + norm.beta

        def times_blocks(weights: np.ndarray) -> np.ndarray:
            return (blocks @ weights.reshape(len(blocks), BLOCK, -1)).reshape(weights.shape)

        for linear in self.linears:
            linear.read_through(net, times_blocks, offset)
        return net.replace(norm.output, z), blocks, offset


def _times_hadamard(net: Network, x: ir.Value) -> ir.Value:
    stem = f"{x.name}/hadamard"
    rows = net.add("Reshape", [x, np.array([-1, BLOCK])], stem)
    product = net.add("MatMul", [rows, hadamard(BLOCK)], stem)
    return net.add("Reshape", [product, net.add("Shape", [x], stem)], stem)


def _mixed(net: Network, x: ir.Value, blocks: np.ndarray, stem: str) -> ir.Value:
    """`x` times a block-diagonal matrix. The kernels hold that in fp16."""
    rows = net.add("Reshape", [x, np.array([-1, len(blocks), BLOCK])], stem)
    by_block = net.add("Transpose", [rows], stem, perm=[1, 0, 2])
    product = net.add("MatMul", [by_block, blocks.astype("float16").astype("float32")], stem)
    rows = net.add("Transpose", [product], stem, perm=[1, 0, 2])
    return net.add("Reshape", [rows, net.add("Shape", [x], stem)], stem)


def _folded(
    norm: Norm, linears: Mapping[ir.Node, Linear], residuals: Mapping[ir.Node, Residual]
) -> FoldedNorm | None:
    found, views, widths = [], [norm.output], {len(norm.gamma), len(norm.beta)} - {1}
    for x in views:
        if x.is_graph_output():
            return None
        for node in readers(x):
            if node in linears:
                found.append(linears[node])
                widths.add(linears[node].rows)
            elif node in residuals and residuals[node].carried is x is norm.output:
                widths.add(residuals[node].writer.columns)
            elif node.op_type == "Reshape" and node.graph is x.graph:
                views.append(node.outputs[0])
            else:
                return None
    fits = found and len(widths) == 1 and widths.pop() % BLOCK == 0
    return FoldedNorm(norm, found) if fits and max(len(norm.gamma), len(norm.beta)) > 1 else None


class Stream:
    def __init__(
        self,
        norms: Sequence[Norm],
        linears: Mapping[ir.Node, Linear],
        residuals: Mapping[ir.Node, Residual],
    ) -> None:
        self.norms = [each for norm in norms if (each := _folded(norm, linears, residuals))]
        self._residuals = residuals
        self._rotated = set(filter(self._can_rotate, residuals.values()))
        for each in self.norms:
            each.is_entry = residuals.get(each.norm.input.producer()) not in self._rotated

    def _can_rotate(self, residual: Residual) -> bool:
        """Whether a norm gains by it, and all other readers are sums, which can rotate it back."""
        total = residual.node.outputs[0]
        norms = [each for each in self.norms if each.norm.input is total]
        others = set(readers(total)).difference(*(each.norm.nodes for each in norms))
        sums = [self._residuals.get(node) for node in others]
        carried = all(each and each.carried is total for each in sums)
        widths = {x.linears[0].rows for x in norms} | {x.writer.columns for x in sums if x}
        fits = widths == {residual.writer.columns}
        return bool(norms) and fits and carried and not total.is_graph_output()

    def rewrite(self, net: Network) -> tuple[dict[str, FoldedNorm], set[ir.Node]]:
        """Returns the norms by the names of their outputs, and the sums that keep their values."""
        rotation, forms, named = stream_rotation(), {}, {}
        for each in self.norms:
            z, blocks, offset = each.rewrite(net)
            forms[z], named[z.name] = (blocks, offset), each
        rotated = {residual.node.outputs[0] for residual in self._rotated}
        for residual in self._residuals.values():
            x, writer, is_rotated = residual.carried, residual.writer, residual in self._rotated
            after = rotation if is_rotated else np.eye(BLOCK, dtype="float32")
            before = rotation.T if x in rotated else np.eye(BLOCK)
            if not (is_rotated or x in forms or x in rotated):
                continue
            alike = np.broadcast_to(before, (writer.columns // BLOCK, BLOCK, BLOCK))
            blocks, offset = forms.get(x, (alike, np.zeros(writer.columns)))
            writer.write_through(net, partial(in_blocks, matrix=after), in_blocks(offset, after))
            if not (is_rotated and x in rotated):
                mixed = _mixed(net, x, blocks @ after, f"{label_of(residual.node)}/mix")
                residual.node.replace_input_with(residual.place, mixed)
        return named, {each.node for each in self._residuals.values() if each not in self._rotated}
