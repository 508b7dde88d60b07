"""Fixed scales, one for each neuron, for the result of GELU and its like.

A few neurons reach a hundred times the others' size, on a few tokens. A scale that wide would round
them to nothing on all other tokens, and would crowd the others out of the next layer's weights. So such
a neuron is split: each copy takes one stretch of its range, and saturates at the end of it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ..layers import quantized_weights
from ..network import Network, array_of
from ..per_token import ACTIVATIONS
from .parts import Linear, Residual
from .ranges import STEP, Columns, Projection, inverse_variance

# A neuron's range is the larger of its peak with a margin, and a multiple of its spread: this many,
# or more in a layer whose samples have long tails.
_MARGIN, _SPREADS, _TAIL_MARGIN = 1.2, 8, 1.5
_WORTH_SPLITTING = 2e-4  # less noise, and a quarter of it
MORE_NEURONS = 128  # that a layer gets if any is split: the kernels' tiles are no narrower
_LEAST_STRETCH = 2.5  # from there on, the function is close to the identity
_SHARPNESS = 8  # f(8x) / 8 is close to ReLU, so a copy adds nothing before its stretch
_LARGEST_DIP = 0.3  # below ReLU: 0.17 for GELU, and 0.28 for SiLU
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")


def activated_layer(x: ir.Value, outputs: Mapping[ir.Value, Linear]) -> Linear | None:
    """The layer that `x` is an activation function of, if nothing else reads any part of that."""
    values, nodes, found = [x], set(), set()
    for value in values:
        if value in outputs:
            found.add(outputs[value])
        elif (node := value.producer()) and node.op_type in (*_ARITHMETIC, *ACTIVATIONS):
            nodes.add(node)
            constants = [each for each in node.inputs if each.is_initializer()]
            values += [each for each in node.inputs if each not in (*values, *constants)]
            if any(array_of(each).size > 1 for each in constants):
                return None
        else:
            return None
    is_private = all(use.node in nodes for value in values[1:] for use in value.uses())
    is_private &= len(x.uses()) == 1 and not any(value.is_graph_output() for value in values)
    return found.pop() if len(found) == 1 and nodes and is_private else None


@dataclass(frozen=True)
class Scaling:
    copies: np.ndarray  # of each neuron, itself included
    steps: np.ndarray
    zero: int
    noise: float  # its variance in the residual sum, as a share of that sum's
    bias: np.ndarray  # the mean of what rounding takes from the next layer's output

    @cached_property
    def neurons(self) -> np.ndarray:
        """The one that each column is a copy of."""
        own = np.arange(len(self.copies))
        return np.concatenate([own, np.repeat(own, self.copies - 1)])

    @cached_property
    def starts(self) -> np.ndarray:
        """Of each column's stretch."""
        split = self.neurons[len(self.copies) :]
        nth = np.arange(1, len(split) + 1) - np.searchsorted(split, split)
        return np.pad(nth * self.steps[split] * (255 - self.zero), (len(self.copies), 0))

    def in_steps(self, rows: np.ndarray) -> np.ndarray:
        lowest = np.where(self.starts, 0, -self.zero)
        steps = (rows[:, self.neurons] - self.starts) / self.steps[self.neurons]
        return steps.clip(lowest, 255 - self.zero)


class FixedActivation:
    def __init__(self, up: Linear, residual: Residual, is_post_norm: bool) -> None:
        down, total, self.is_post_norm = residual.writer, residual.node.outputs[0], is_post_norm
        self.site, self._up, self._down = down.site, up, down
        self._before, self._after = Projection(up), Columns(down.input, keeps_rows=True)
        self._weight = Columns(total, inverse_variance)
        self.watched = [*self._before.watched, self._after, self._weight]

    def is_like_relu(self) -> bool:
        ramp = np.maximum(self._before.outputs.high, 0)
        after = self._after
        return bool(max(np.abs(after.high - ramp).max(), -after.low.min()) < _LARGEST_DIP)

    def find_ranges(self) -> None:
        """Call it before the layers are rewritten."""
        before, peaks = self._before.outputs, self._after.high
        spreads = self._before.spreads()
        # Most neurons are seldom on, so the samples' tails vouch for each other.
        tail = np.quantile((before.high - before.mean) / spreads, 0.99)
        ranges = np.maximum(
            _MARGIN * peaks, before.mean + max(_SPREADS, _TAIL_MARGIN * tail) * spreads
        )
        self._ranges = np.maximum(ranges, max(np.median(ranges) / 2, _LARGEST_DIP))

    def _scaling(self, copies: np.ndarray, weights: np.ndarray) -> Scaling:
        stretches, dip = self._ranges / copies, max(-self._after.low.min(), 0)
        zero = int(np.ceil(255 * dip / (stretches.min() + dip)))
        steps = (stretches / (255 - zero)).astype("float32")
        values, scales = quantized_weights(weights * steps[:, None], 1)
        rows = self._after.rows()
        stored = np.rint(rows / steps)
        noise = (rows @ weights - stored @ (values * scales)).var(
            0
        ).mean() * self._weight.mean.item()
        return Scaling(copies, steps, zero, noise, (rows - stored * steps).mean(0) @ weights)

    def _split(self, weights: np.ndarray) -> np.ndarray | None:
        """The copies that most even out the rows of the next layer's weights."""
        loudness, copies = (
            self._ranges * np.linalg.norm(weights, axis=1),
            np.ones(len(weights), "int64"),
        )
        most = self._ranges // _LEAST_STRETCH
        for _ in range(MORE_NEURONS):
            if not (copies < most).any():
                return None
            copies[np.argmax(np.where(copies < most, loudness / copies, -1))] += 1
        return copies

    @cached_property
    def scaling(self) -> Scaling:
        """Read it once the next layer has its final weights."""
        weights = self._down.weights
        whole = self._scaling(np.ones(len(weights), "int64"), weights)
        if (copies := self._split(weights)) is not None:
            split = self._scaling(copies, weights)
            if whole.noise - split.noise > max(_WORTH_SPLITTING, whole.noise / 4):
                return split
        return whole

    @property
    def widened(self) -> ir.Value | None:
        """The tensor that gets more columns."""
        return self._up.output if self.scaling.copies.max() > 1 else None

    def rows(self) -> np.ndarray:
        """Some of the next layer's new inputs, up to a factor."""
        return self.scaling.in_steps(self._after.rows())

    def scale(self, net: Network) -> np.uint8:
        """Scales the neurons in a copy of the network, so that STEP suits all. Returns the zero point."""
        up, down, scaling = self._up.in_copy(net), self._down.in_copy(net), self.scaling
        neurons, slopes = scaling.neurons, np.where(scaling.starts, _SHARPNESS, 1).astype("float32")
        if self.widened:
            up.write_through(net, lambda rows: rows[:, neurons] * slopes, -scaling.starts * slopes)
        units = scaling.steps[neurons] / STEP
        scaled = net.add("Mul", [down.input, 1 / (units * slopes)], down.input.name)
        down.node.replace_input_with(0, scaled)
        down.rewrite(net, lambda w: w[neurons] * units[:, None], scaling.bias, len(neurons))
        return np.uint8(scaling.zero)
