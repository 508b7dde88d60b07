"""A whole model's outputs against onnxruntime's, allowing for what rounding alone does to them."""

import functools
from collections.abc import Callable

import numpy as np

from ...codegen.plan import Plan
from ...graph.interpreter import interpret
from ...graph.ir import Node
from ...problems import Arrays
from ...problems.base import BYTES
from .closeness import Comparison, Verdict, cosine, error_and_signal, relative, worst_row_or_column

WHOLE_MODEL = "whole model"
_TOLERANCE, _ROW_TOLERANCE = 0.03, 0.5  # relative errors that always pass
_MIN_VALUES = 16  # an output with fewer needs several trials to estimate its noise
Trial = tuple[np.ndarray, np.ndarray]  # an output with perturbed rounding, and without


def _perturbed(plan: Plan, inputs: Arrays, share: float, seed: int) -> Arrays:
    """With that share of the rounded results moved by a step, as rounding another way would."""
    rng = np.random.default_rng(seed)

    def perturb(node: Node, value: np.ndarray) -> np.ndarray:
        rounds = node.op in ("output", "quantize") and node.dtype in (*BYTES, "float16")
        if not (rounds and share):
            return value
        flips = (rng.random(value.shape, "float32") < share) & np.isfinite(value)
        return (value.view(f"u{value.itemsize}") ^ flips).view(value.dtype)

    sizes = plan.signature.sizes({name: array.shape for name, array in inputs.items()})
    return plan.signature.trimmed(interpret(plan.graph, inputs, sizes, observe=perturb))


def _of_one_size(plan: Plan, name: str, have: np.ndarray, want: np.ndarray) -> Trial:
    """Rounding may change a size that depends on values. The entries that one lacks count as 0."""
    for axis in (axis for each, axis in plan.signature.counted if each == name):
        if have.ndim == want.ndim:
            size, along = max(have.shape[axis], want.shape[axis]), np.arange(have.ndim) == axis
            have, want = (
                np.pad(x, np.outer(along, [0, size - x.shape[axis]])) for x in (have, want)
            )
    return have, want


def _errors(have: np.ndarray, want: np.ndarray) -> tuple[float, float, str]:
    """Overall, and in the worst row or column."""
    if want.dtype.kind != "f" and want.itemsize != 1:  # indices and counts are equal or not
        return float((have != want).mean()), 0, ""
    error, signal = error_and_signal(have, want)
    return relative(error, signal), *worst_row_or_column(error, signal)


def _verdict(have: np.ndarray, want: np.ndarray, trial: Callable[[int], Trial]) -> Verdict:
    if not want.size:
        return Verdict("empty", True)
    overall, in_line, line = _errors(have, want)
    summary = f"cosine {cosine(have, want):.5f}, relative error {overall:.1e}"
    if overall <= _TOLERANCE and in_line <= _ROW_TOLERANCE:
        return Verdict(summary, True)
    trials = [_errors(*trial(seed)) for seed in range(1, 5 if want.size < _MIN_VALUES else 2)]
    noise, line_noise = max(each[0] for each in trials), max(each[1] for each in trials)
    summary += f" (rounding alone: {noise:.1e})"
    if in_line > max(_ROW_TOLERANCE, 3 * line_noise):
        return Verdict(f"{summary}; {line}", False)
    # Rounding may change one discrete result, such as an argmax, even if no trial did.
    is_one_choice = want.dtype.kind != "f" and (have != want).sum() == 1 < want.size
    return Verdict(
        summary, is_one_choice or overall <= _TOLERANCE + (2 + 8 / want.size**0.5) * noise
    )


def check_outputs(plan: Plan, inputs: Arrays, ours: Arrays, theirs: Arrays) -> list[Comparison]:
    packing = plan.graph.packing
    real = inputs[packing.mask] != 0 if packing and packing.is_visible else None
    # Skipping the padding changes a dynamic range, and so the rounding of every value.
    rounds_anew = real is not None and any(
        output.attrs["name"] == "range" for output in plan.graph.find("output")
    )

    @functools.cache
    def run(seed: int) -> Arrays:
        return _perturbed(plan, inputs, 0 if not seed else 0.3 if rounds_anew else 0.05, seed)

    def unpadded(x: np.ndarray) -> np.ndarray:
        if real is not None and x.shape[:2] == real.shape:
            return x[real]
        return x[real.ravel()] if real is not None and x.shape[:1] == (real.size,) else x

    def trial(name: str, seed: int) -> Trial:
        moved, still = _of_one_size(plan, name, run(seed)[name], run(0)[name])
        return unpadded(moved), unpadded(still)

    found = []
    for name in ours:
        have, want = _of_one_size(plan, name, ours[name], theirs[name])
        if have.shape == want.shape:
            verdict = _verdict(unpadded(have), unpadded(want), functools.partial(trial, name))
        else:
            verdict = Verdict(f"the shape is {have.shape}, not {want.shape}", False)
        found.append(Comparison(f"output {name!r}", WHOLE_MODEL, *verdict))
    return found
