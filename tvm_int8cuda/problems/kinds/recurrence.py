"""The part of an LSTM, a GRU or a plain RNN that must go one time step after another."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ...support import dims
from ...support.dims import Dim
from ..base import Arrays, Problem, Spec

# How many gates each cell has. They are in ONNX's order: i, o, f, c for an LSTM; z, r, h for a GRU.
GATES = {"lstm": 4, "gru": 3, "gru_reset_first": 3, "tanh": 1, "relu": 1}
MOST_GATES = 4


@dataclass(frozen=True)
class Recurrence(Problem):
    """`gates` is the product with the inputs, with the biases, for all time steps.

    `weights` is [direction, from, to, gate], with zeros for the gates that a cell lacks. `terms` is
    an LSTM's three peepholes, or first in it the bias that a GRU's reset gate multiplies. Past its
    length a sequence's output is 0, and the reverse direction starts at its last real token.
    """

    op = "recurrence"
    slots = (
        *("gates", "weights", "terms", "lengths", "first_h", "first_c"),
        *("out", "last_h", "last_c"),
    )

    cell: str
    length: Dim
    batch: Dim
    hidden: int
    reverse: tuple[bool, ...]  # for each direction
    has_lengths: bool = False
    has_first_h: bool = False
    has_first_c: bool = False

    @property
    def _state(self) -> Spec:
        return Spec((len(self.reverse), self.batch, self.hidden), "float32")

    @property
    def inputs(self) -> dict[str, Spec]:
        ways, hidden = len(self.reverse), self.hidden
        specs = {
            "gates": Spec((self.length, self.batch, ways, GATES[self.cell], hidden), "float32"),
            "weights": Spec((ways, hidden, hidden, MOST_GATES), "float32"),
            "terms": Spec((ways, 3, hidden), "float32"),
        }
        if self.has_lengths:
            specs["lengths"] = Spec((self.batch,), "int32")
        if self.has_first_h:
            specs["first_h"] = self._state
        if self.has_first_c:
            specs["first_c"] = self._state
        return specs

    @property
    def outputs(self) -> dict[str, Spec]:
        out = Spec((self.length, self.batch, len(self.reverse), self.hidden), "float32")
        cells = {"last_c": self._state} if self.cell == "lstm" else {}
        return {"out": out, "last_h": self._state, **cells}

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"length": self.length, "batch": self.batch}

    def _next(
        self, x: np.ndarray, h: np.ndarray, c: np.ndarray, weights: np.ndarray, terms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """x and `weights` have the gates first."""
        sums = h @ weights
        if self.cell == "lstm":
            i, o, f, new = x + sums
            c = expit(f + terms[2] * c) * c + expit(i + terms[0] * c) * np.tanh(new)
            return expit(o + terms[1] * c) * np.tanh(c), c
        if self.cell in ("tanh", "relu"):
            total = x[0] + sums[0]
            return np.tanh(total) if self.cell == "tanh" else np.maximum(total, 0), c
        z, r = expit(x[:2] + sums[:2])
        past = r * (sums[2] + terms[0]) if self.cell == "gru" else (r * h) @ weights[2] + terms[0]
        return (1 - z) * np.tanh(x[2] + past) + z * h, c

    def evaluate(self, operands: Arrays) -> Arrays:
        length, rows = dims.largest(self.length), np.arange(dims.largest(self.batch))
        lengths = operands.get("lengths", np.full(len(rows), length))
        results = {name: np.zeros(x.largest_shape, x.dtype) for name, x in self.outputs.items()}
        zeros = np.zeros(self._state.largest_shape, "float32")
        for way, is_reverse in enumerate(self.reverse):
            h, c = (operands.get(name, zeros)[way].copy() for name in ("first_h", "first_c"))
            weights = np.ascontiguousarray(np.moveaxis(operands["weights"][way], -1, 0))
            for done in range(length):
                live = rows[done < lengths]
                times = lengths[live] - 1 - done if is_reverse else done
                x = operands["gates"][times, live, way].swapaxes(0, 1)
                h[live], c[live] = self._next(x, h[live], c[live], weights, operands["terms"][way])
                results["out"][times, live, way] = h[live]
            # As in onnxruntime, an empty sequence ends with zeros and not with its first state.
            for name, state in (("last_h", h), ("last_c", c)):
                if name in results:
                    results[name][way] = np.where(lengths[:, None] > 0, state, 0)
        return results

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng)
        drawn["weights"] *= np.float32(0.5 * self.hidden**-0.5)
        drawn["weights"][..., GATES[self.cell] :] = 0
        drawn["terms"] *= np.float32(0.3)
        if self.has_lengths:
            length, batch = dims.largest(self.length), dims.largest(self.batch)
            drawn["lengths"] = rng.integers(0, length + 1, batch, "int32")
        return drawn

    def __str__(self) -> str:
        ways = " and ".join("reverse" if each else "forward" for each in self.reverse)
        lengths = " with lengths" if self.has_lengths else ""
        return f"{self.length} x {self.batch} x {self.hidden} {self.cell} {ways}{lengths}"
