"""Rounding weights so that their errors cancel along the directions that the inputs mostly take.

Each row makes up for the errors of those before it, as in GPTQ (Frantar et al., 2022). Here the
inputs' covariance is a few directions over an even floor, which needs few samples and little time.
"""

import numpy as np

_DIRECTIONS = 48


class Compensation:
    def __init__(self, inputs: np.ndarray) -> None:
        """`inputs` are some rows of what the weights multiply."""
        inputs = inputs / max(np.sqrt(np.square(inputs, dtype="float64").sum(0).mean()), 1e-30)
        vectors = np.linalg.eigh(inputs @ inputs.T)[1][:, -_DIRECTIONS:]
        directions = inputs.T @ vectors  # their covariance is directions @ directions.T + I
        # The loudest inputs go first, while many rows are left to make up for them.
        self._order = np.argsort(-np.square(directions).sum(1), kind="stable")
        gains, inverse = np.zeros_like(directions), np.eye(directions.shape[1])
        for row in self._order[::-1]:
            gain = inverse @ directions[row]
            gains[row] = gain / (1 + gain @ directions[row])
            inverse -= np.outer(gains[row], gain)
        self._directions, self._gains = directions.astype("float32"), gains.astype("float32")

    def __call__(self, ratios: np.ndarray) -> np.ndarray:
        """As int8. `ratios` are the weights over their columns' scales."""
        values = np.empty(ratios.shape, "int8")
        errors = np.zeros((self._directions.shape[1], ratios.shape[1]), "float32")
        for rows in np.array_split(self._order, len(self._order) // 32 + 1):
            own, gains, directions = ratios[rows], self._gains[rows], self._directions[rows]
            wanted, within = own - gains @ errors, gains @ directions.T
            added = np.zeros_like(own)
            for i, row in enumerate(rows):
                values[row] = np.rint(wanted[i] - within[i, :i] @ added[:i]).clip(-127, 127)
                added[i] = values[row] - own[i]
            errors += directions.T @ added
        return values
