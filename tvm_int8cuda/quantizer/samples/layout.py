"""Which axis holds the batch, and which positions are padding, found by running the model.

Names and positions mislead: a model may be sequence-first, and a mask may be true at the padding.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...problems import Arrays
from ...support.errors import Int8CudaError
from ..network import Network
from ..running import Runner

Declared = Sequence[int | str] | None
_MOST_GUESSES = 8  # at how the other inputs' axes go with one of the largest input's
_SHORTEST = 4  # positions that it takes to try a mask


@dataclass(frozen=True)
class Batch:
    """The axis of each input and output that has one."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    def size(self, feed: Arrays) -> int:
        name, axis = next(iter(self.inputs.items()))
        return feed[name].shape[axis]


@dataclass(frozen=True)
class Mask:
    name: str
    padding: int  # its value at a padded position


class Sample(dict[str, np.ndarray]):
    """A feed. It holds several samples only if it has a `batch`."""

    batch: Batch | None = None
    mask_name: str | None = None
    real: np.ndarray | None = None  # in the mask's shape

    @property
    def count(self) -> int:
        return self.batch.size(self) if self.batch else 1


def real_positions(feed: Arrays) -> np.ndarray | None:
    return feed.real if isinstance(feed, Sample) else None


def _spread_over(x: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
    """`positions` as an index of `x`, if that has a row for each."""
    return next((each for each in (positions, positions.T) if x.shape[:2] == each.shape), None)


def without_padding(x: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """The rows of real positions, if `x` has a row for each position. Else `x` itself."""
    if real is None or x.ndim < 2:
        return x
    if x.ndim > 2 and (index := _spread_over(x, real)) is not None:
        return x[index]
    return x[real.ravel()] if len(x) == real.size and x.ndim == 2 else x


def taken(feed: Arrays, axes: Mapping[str, int], rows: Sequence[int]) -> Arrays:
    return {name: x.take(rows, axes[name]) if name in axes else x for name, x in feed.items()}


def _is_binary(x: np.ndarray) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def is_additive_mask(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" and bool(((x == 0) | (x < -1e3)).all())


def _distance(x: np.ndarray, y: np.ndarray | int) -> float:
    return float(np.linalg.norm(x - y))


def _follows_rows(before: np.ndarray, after: np.ndarray, count: int) -> tuple[int, bool] | None:
    """The axis along which the last row has become the first; and whether that was a change."""
    if before.shape != after.shape:
        return None
    noise = 1e-5 * _distance(before, 0)
    for axis in sorted(range(before.ndim), key=lambda axis: before.shape[axis] != count):
        if before.shape[axis] % count == 0 and before.size:
            rows = np.split(before, count, axis)
            change = _distance(rows[-1], rows[0])
            if (
                _distance(after, np.concatenate([*rows[:-1], rows[0]], axis))
                <= 1e-3 * change + noise
            ):
                return axis, change > 10 * noise
    return None


class Layout:
    def __init__(self, net: Network) -> None:
        self._net = net
        self.shapes: dict[str, Declared] = {
            x.name: None
            if x.shape is None
            else [
                d if isinstance(d, int) and d > 0 else getattr(d, "value", None) or "?"
                for d in x.shape
            ]
            for x in net.graph.inputs
        }
        self._batches: dict[object, Batch | None] = {}
        self._mask: Mask | None = None
        self._no_masks: set[object] = set()

    @cached_property
    def run(self) -> Callable[[Arrays], Arrays]:
        """The rows that suppression keeps follow no axis, so what goes into it stands in for them."""
        first = next((x for x in self._net.graph if x.op_type == "NonMaxSuppression"), None)
        if first is None:
            return Runner(self._net)
        names = [each.name for each in first.inputs[:2]]
        run = Runner(self._net, names)
        return lambda feed: {name: x for name, x in run(feed).items() if name in names}

    def release(self) -> None:
        """Frees the session, until it is needed again."""
        vars(self).pop("run", None)

    def outputs(self, feed: Arrays) -> Arrays | None:
        """As finite floats. None if the model does not take the feed."""
        run = self.run
        try:
            values = run(feed).items()
        except Int8CudaError:
            return None
        numbers = (
            (k, x) for k, x in values if isinstance(x, np.ndarray) and x.dtype.kind in "fiub"
        )
        return {k: np.nan_to_num(x.astype("float64")).clip(-1e9, 1e9) for k, x in numbers}

    def declared(self, name: str, axis: int) -> int | str:
        shape = self.shapes[name]
        return shape[axis] if shape and axis < len(shape) else "?"

    def is_free(self, axes: Mapping[str, int]) -> bool:
        return all(isinstance(self.declared(*each), str) for each in axes.items())

    def _guesses(self, feed: Arrays) -> Iterator[dict[str, int]]:
        largest = max(feed, key=lambda name: feed[name].size)
        for axis, size in enumerate(feed[largest].shape):
            symbol, choices = self.declared(largest, axis), []
            for name, x in feed.items():
                axes = [i for i in range(x.ndim) if x.shape[i] == size]
                named = [i for i in axes if self.declared(name, i) == symbol]
                choices.append(
                    [axis] if name == largest else [*(named or axes)] + [-1] * (len(named) != 1)
                )
            for each in itertools.islice(itertools.product(*choices), _MOST_GUESSES * (size > 1)):
                yield {name: i for name, i in zip(feed, each, strict=True) if i >= 0}

    def as_batch(self, feed: Arrays, axes: Mapping[str, int]) -> Batch | None:
        """Along a batch, a row that is replaced by another changes its own result and no other."""
        count = Batch(axes, {}).size(feed)
        if self.is_free(axes):
            row = max(feed[name].size for name in axes) // count
            count = min(count, int(np.clip(1024 // max(row, 1), 2, 8)))
        first, second = (taken(feed, axes, [*range(count - 1), last]) for last in (count - 1, 0))
        if all(np.array_equal(first[name], second[name]) for name in axes):
            for name, axis in axes.items():
                rows = np.moveaxis(first[name], axis, 0)
                rows[-1] = np.flip(rows[0])
        if not ((before := self.outputs(first)) and (after := self.outputs(second))):
            return None
        found, has_moved = {}, False
        for name, x in before.items():
            if result := _follows_rows(x, after[name], count):
                found[name], has_moved = result[0], has_moved or result[1]
            elif not np.array_equal(x, after[name]):
                return None
        return Batch(axes, found) if has_moved else None

    def batch_of(self, feed: Arrays, only: Mapping[str, int] | None = None) -> Batch | None:
        """None if the feed is a single sample. With `only`, no other axes are tried."""
        key = tuple(tuple(size > 1 for size in x.shape) for x in feed.values())
        known = self._batches.get(key)
        is_stale = known and len({feed[n].shape[axis] for n, axis in known.inputs.items()}) > 1
        if key not in self._batches or is_stale:
            guesses = sorted(self._guesses(feed), key=lambda axes: not self.is_free(axes))
            tried = (self.as_batch(feed, axes) for axes in guesses if only in (None, axes))
            if not (known := next(filter(None, tried), None)) and only:
                return None
            self._batches[key] = known
        return known

    def _effect(self, feed: Arrays, name: str, changed: np.ndarray, on_itself: bool) -> float:
        """How far the outputs move when the other inputs change at some of the mask's positions."""
        others = [k for k, x in feed.items() if k != name and _spread_over(x, changed) is not None]
        altered = dict(feed)
        for key in [key for key in others if not _is_binary(feed[key])] or others[:1]:
            x = altered[key] = feed[key].copy()
            index = _spread_over(x, changed)
            x[index] = 1 - x[index] if x.dtype.kind == "f" else x[index] == 0
        if not (others and (before := self.outputs(feed)) and (after := self.outputs(altered))):
            return 0
        kept = changed if on_itself else ~changed
        moves = [abs(x - after[key]) for key, x in before.items() if x.shape == after[key].shape]
        return sum(np.quantile(without_padding(x, kept), 0.75) for x in moves if x.size)

    def _as_mask(self, feed: Arrays, name: str) -> Mask | None:
        """What a mask hides moves no result, while what it shows does."""
        mask = feed[name]
        axes = [axis for axis in (1, 0) if mask.shape[axis] >= _SHORTEST]
        # Some models take only padding at the end, and in some no position sees another.
        for axis, (place, on_itself) in itertools.product(
            axes, [(1, False), (-1, False), (-1, True)]
        ):
            positions = np.indices(mask.shape)[axis]
            hidden, shown = positions == place % mask.shape[axis], positions == 2
            found = []
            for padding in 0, 1:
                trial = feed | {name: np.where(hidden, padding, 1 - padding).astype(mask.dtype)}
                effect = self._effect(trial, name, shown, on_itself)
                if effect > 0 and self._effect(trial, name, hidden, on_itself) < 0.01 * effect:
                    found.append(Mask(name, padding))
            if len(found) == 1:
                return found[0]
        return None

    def mask_of(self, feed: Arrays) -> Mask | None:
        if self._mask:
            x = feed[self._mask.name]
            return self._mask if x.ndim == 2 and _is_binary(x) else None
        # The order only saves time.
        for name in sorted(feed, key=lambda name: "mask" not in name.lower()):
            x = feed[name]
            trial = name, tuple(size >= _SHORTEST for size in x.shape)
            is_new = x.ndim == 2 and any(trial[1]) and trial not in self._no_masks
            if is_new and _is_binary(x) and self.outputs(feed):
                if mask := self._as_mask(feed, name):
                    self._mask = mask
                    return mask
                self._no_masks.add(trial)
        return None

    def unpadded(self, feed: Arrays) -> Arrays:
        """With every position marked as real."""
        if not (mask := self.mask_of(feed)):
            return feed
        return feed | {mask.name: np.full_like(feed[mask.name], 1 - mask.padding)}

    def sample(self, feed: Arrays, batch: Batch | None = None) -> Sample:
        sample = Sample(feed)
        sample.batch = batch
        if mask := self.mask_of(feed):
            sample.mask_name, sample.real = mask.name, feed[mask.name] != mask.padding
        else:
            for name, x in feed.items():  # a square one may say which tokens see which
                if (
                    x.ndim == 2
                    and x.shape[0] != x.shape[1]
                    and len(feed) > 1
                    and is_additive_mask(x)
                ):
                    sample.mask_name, sample.real = name, x == 0
        return sample
