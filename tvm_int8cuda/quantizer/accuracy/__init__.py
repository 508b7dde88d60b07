"""How close a model's outputs are to those of the user's float file."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ...problems import Arrays
from ...support.errors import Int8CudaError
from ..measure import Agreement, compare, is_discrete
from ..network import Network, is_constant
from ..original import Original
from ..running import Runner
from ..samples.layout import Sample, without_padding
from .choices import choices_of, taking_choices, with_choices
from .objects import boxes_and_scores, object_rows

MIN_COSINE = 0.98
# Made-up inputs may barely move an output that real ones move a lot. So it is taken to vary by this
# share of its size, at least.
MADE_UP_SPREAD = 0.05
_NO_BAR = 0.01  # a cosine near 0 is chance, so a bar below this takes any
_MOST_VALUES = 2**20  # of an output for one sample. Beyond that, only some positions are compared.
_AFTER_HEAD = (
    "Softmax",
    "LogSoftmax",
    "Cast",
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
)

Agreements = Mapping[str, Agreement]


def bar_for(min_cosine: float | None) -> float:
    if min_cosine is None:
        return MIN_COSINE
    if not 0 <= min_cosine <= 1:
        raise Int8CudaError(
            f"--min-cosine is {min_cosine}. Give a number from 0 to 1, such as 0.99."
        )
    return min_cosine if min_cosine >= _NO_BAR else -math.inf


def worst(found: Agreements) -> tuple[str, Agreement]:
    return min(found.items(), key=lambda each: each[1].cosine)


def _scores_classes(y: ir.Value, is_flat: bool = False) -> bool:
    """Whether its last axis comes straight from a layer with weights, as a classifier's does."""
    if (node := y.producer()) is None:
        return False
    if (op := node.op_type) in _AFTER_HEAD or (is_flat and op in ("GlobalAveragePool", "Relu")):
        return _scores_classes(node.inputs[0], is_flat or op in ("Flatten", "Squeeze", "Reshape"))
    if op == "Add" and any(map(is_constant, node.inputs)):
        return any(_scores_classes(x, is_flat) for x in node.inputs)
    return (op in ("MatMul", "Gemm") or (is_flat and op == "Conv")) and is_constant(node.inputs[1])


def _judged(outputs: Arrays) -> list[str]:
    """Indices and flags count only if there is nothing else."""
    arrays = {
        k: x for k, x in outputs.items() if isinstance(x, np.ndarray) and x.dtype.kind in "fiub"
    }
    if not arrays:
        raise Int8CudaError("none of the model's outputs is a tensor. Export it with one.")
    return [name for name, x in arrays.items() if not is_discrete(x)] or list(arrays)


def _apart(
    sample: Sample, name: str, y: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """An output's value for each sample of a feed, with its real positions."""
    batch, real = sample.batch, sample.real
    if not batch or name not in batch.outputs or y.shape[batch.outputs[name]] % sample.count:
        yield y, real
        return
    axis = batch.inputs.get(sample.mask_name or "")
    masks = (
        [None] * sample.count
        if real is None or axis is None
        else np.split(real, sample.count, axis)
    )
    yield from zip(np.split(y, sample.count, batch.outputs[name]), masks, strict=True)


class Evaluator:
    """Holds the float file's outputs for a few samples, and compares others with them."""

    def __init__(
        self, original: Original, net: Network, samples: Sequence[Sample], is_made_up: bool
    ) -> None:
        self.samples, self.caveats = samples, list[str]()
        self._least_spread = MADE_UP_SPREAD if is_made_up else 0
        self._classifiers = {y.name for y in net.graph.outputs if _scores_classes(y)}
        self._feeds = samples
        try:
            if choices_of(net):
                self._feeds, outputs = with_choices(net, samples)
                self.caveats.append(
                    "it was measured with the float model's choices of rows or boxes"
                )
            else:
                outputs = list(map(original.session(), samples))
        except Int8CudaError:  # it lacks many operators in half precision
            outputs = list(map(Runner(net), samples))
            self.caveats.append("onnxruntime cannot run the float file, so its fp32 copy stood in")
        self._by_position = {
            name: all(
                without_padding(y, real) is not y
                for sample, each in zip(samples, outputs, strict=True)
                for y, real in _apart(sample, name, each[name])
            )
            for name in _judged(outputs[0])
        }
        self._objects: dict[str, list[np.ndarray]] = {}
        for boxes, scores in boxes_and_scores(outputs[0], self._classifiers).items():
            if self._by_position.get(boxes) is False:
                self._objects[boxes] = object_rows([each[scores] for each in outputs])
                self._by_position[boxes] = True
                self.caveats.append(f"{boxes!r} was judged where the float model finds an object")
        self._expected = list(map(self._pieces, range(len(samples)), outputs))

    def _pieces(self, place: int, outputs: Arrays) -> dict[str, list[np.ndarray]]:
        found, sample = {}, self.samples[place]
        for name, by_position in self._by_position.items():
            pieces = _apart(sample, name, outputs[name])
            if name in self._objects:
                masks = _apart(sample, name, self._objects[name][place][..., None])
                found[name] = [
                    y[mask[..., 0]] if y.shape[:-1] == mask.shape[:-1] else y
                    for (y, _), (mask, _) in zip(pieces, masks, strict=False)
                ]
            elif by_position:
                rows = (without_padding(y, real) for y, real in pieces)
                found[name] = [y[:: y.size // _MOST_VALUES + 1].copy() for y in rows if len(y)]
            else:
                found[name] = [y for y, _ in pieces]
        return found

    def compare(self, outputs: Mapping[int, Arrays]) -> Agreements:
        """`outputs` are by the sample's place. The other samples help to find the mean."""
        have = [self._pieces(i, each) for i, each in outputs.items()]
        want = [self._expected[i] for i in outputs]
        others = [each for i, each in enumerate(self._expected) if i not in outputs]
        return {
            name: compare(
                [y for each in have for y in each[name]],
                [y for each in want for y in each[name]],
                others=[y for each in others for y in each[name]],
                by_position=by_position,
                is_classifier=name in self._classifiers,
                least_spread=self._least_spread,
            )
            for name, by_position in self._by_position.items()
        }

    def measure(self, net: Network, places: Sequence[int]) -> Agreements:
        run = Runner(taking_choices(net))
        return self.compare({i: run(self._feeds[i]) for i in places})
