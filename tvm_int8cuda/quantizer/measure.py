"""The centred cosine: how well outputs keep what tells one sample from another.

The plain cosine is near 1 whenever outputs share a large part, even if all else is lost. So the float
outputs' mean is taken off both sides first, and a quiet part of an output is also judged alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

Outputs: TypeAlias = Sequence[np.ndarray] | np.ndarray  # one output's value for each sample

FEW_SAMPLES = 8
_MIN_VALUES = 16  # rows with fewer, such as scores, are joined and compared as one vector
# How much the samples' outputs vary, as a share of their size.
_ALIKE, _SAME = 0.02, 0.001
# A part is quiet if it is this much quieter than all the rest, or is most of the output and this much
# quieter than the loudest.
_GAP, _MAJORITY_GAP, _SILENT = 6, 16, 1e-6
_LEAST_SHARE = 0.05
_LOUD_ROW = 8  # times the median row
_FILL = -5e3  # masks leave values below this


@dataclass(frozen=True)
class Agreement:
    cosine: float  # the mean over samples, in the worst part of the output
    least: float  # the worst sample's
    uncertainty: float  # two standard errors of the mean
    part: str | None = None  # the worst part, unless that is the whole
    top_answers: float | None = None  # the share that are equal
    rank_correlation: float | None = None  # Spearman's, for one score
    caveat: str | None = None  # why the samples cannot be trusted to judge

    def __str__(self) -> str:
        words = f"{self.cosine:.4f} (least {self.least:.4f})"
        words += f" in its quiet part ({self.part})" if self.part else ""
        if self.top_answers is not None:
            words += f", equal top answers {self.top_answers:.1%}"
        if self.rank_correlation is not None:
            words += f", rank correlation {self.rank_correlation:.3f}"
        return words


def _rows(samples: Sequence[np.ndarray], by_position: bool) -> list[np.ndarray]:
    """Each sample as rows of one shape. An axis whose size varies holds positions, which are rows."""
    shapes = [x.shape for x in samples]
    if len(set(map(len, shapes))) > 1:
        return [x.reshape(-1) for x in samples]
    sizes = list(zip(*shapes, strict=True))
    outer = [i for i, each in enumerate(sizes) if len(set(each)) > 1 or (by_position and not i)]
    row = [each[0] for i, each in enumerate(sizes) if i not in outer and each[0] != 1]
    moved = (np.moveaxis(x, outer, range(len(outer))) for x in samples)
    return [x.reshape(int(np.prod(x.shape[: len(outer)])), *row) for x in moved]


def _dots(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", x.reshape(len(x), -1), y.reshape(len(y), -1), dtype="float64")


def _cosine(x: np.ndarray, y: np.ndarray, owners: np.ndarray, floor: float) -> Agreement:
    """`owners` has each row's sample. A row of `y` is taken to have `floor` as its least energy."""
    both, mine, theirs = _dots(x, y), _dots(x, x), _dots(y, y)
    if floor and 4 * x.var(0).sum() < y.var(0).sum():  # the floor excuses noise, and not this
        floor = 0
    shared = max(floor - theirs.mean(), 0) + 1e-150
    both, mine, theirs = both + shared, mine + shared, theirs + shared
    # A cosine alone would not see that all values have shrunk or grown.
    gain = 2 * np.sqrt(mine.sum()) * np.sqrt(theirs.sum()) / (mine.sum() + theirs.sum())
    counts = np.bincount(owners)
    if y[0].size < _MIN_VALUES:
        mean = least = gain * both.sum() / np.sqrt(mine.sum()) / np.sqrt(theirs.sum())
        losses = np.bincount(owners, mine + theirs - 2 * both)[counts > 0]
    else:
        cosines = np.bincount(owners, both / np.sqrt(mine) / np.sqrt(theirs))
        losses = 1 - gain * cosines[counts > 0] / counts[counts > 0]
        mean, least = 1 - losses.mean(), 1 - losses.max()
    relative_error = losses.std() / (losses.mean() or 1) / max(len(losses) - 1, 1) ** 0.5
    return Agreement(float(mean), float(least), float(2 * abs(relative_error * (1 - mean))))


def _is_tail(part: np.ndarray, whole: np.ndarray) -> bool:
    """Improbable classes and channels that are nearly always off carry no answer."""
    if np.count_nonzero(part) < min(_MIN_VALUES, part.size / 2):
        return True
    return bool(whole.min() >= 0 and whole.max() <= 1 and part.max() > 20 * np.median(part))


def _quiet_parts(centred: np.ndarray, values: np.ndarray, axis: int) -> Iterator[np.ndarray]:
    """Sets of indices along the axis, each quieter than the last."""
    others = tuple(i for i in range(centred.ndim) if i != axis)
    loudness = np.sqrt(np.square(centred, dtype="float64").mean(others))
    order = np.argsort(-loudness, kind="stable")
    order = order[loudness[order] > _SILENT * loudness.max()]
    half = len(order) / 2
    # Among a few values, some are small by chance.
    trusts_gaps = centred.size / centred.shape[axis] >= FEW_SAMPLES
    while len(order) > 1:
        levels = loudness[order]
        below_gap = (levels[1:] * _GAP < levels[:-1]) & trusts_gaps
        is_most = np.arange(len(order) - 1, 0, -1) >= half
        starts = np.flatnonzero(below_gap | (is_most & (levels[1:] * _MAJORITY_GAP < levels[0])))
        quiet = order[starts[0] + 1 :] if starts.size else order[:0]
        if not quiet.size or _is_tail(values.take(quiet, axis), values.take(order, axis)):
            return
        # A few quiet channels in the middle of a wide vector are ones that training switched off.
        ends = np.sort(quiet)[[0, -1]]
        is_appended = np.ptp(ends) < quiet.size and (ends[0] == 0 or ends[1] == loudness.size - 1)
        if is_appended or quiet.size >= _LEAST_SHARE * loudness.size:
            yield np.sort(quiet)
        order = quiet


def _part_name(indices: np.ndarray, size: int) -> str:
    first, last = indices[0], indices[-1]
    if last - first >= len(indices):
        return f"{len(indices)} of {size} along an axis"
    which = f"indices {first} to {last}" if last > first else f"index {first}"
    return f"{which} of {size} along an axis"


def _centred_cosine(
    have: np.ndarray, want: np.ndarray, others: np.ndarray, owners: np.ndarray, least_spread: float
) -> tuple[Agreement, float]:
    """Also gives how much the rows vary."""
    seen = np.concatenate([want, others]) if len(others) else want
    has_fills = bool(np.any(want > _FILL / 5))
    counted = np.isfinite(seen) & ((seen > _FILL) | (not has_fills))
    # A very loud row, such as a first token, would leave all others with its opposite in common.
    sizes = _dots(*[np.where(counted, seen, 0)] * 2)
    is_usual = sizes <= (_LOUD_ROW**2 * np.median(sizes) or np.inf)
    weighed = counted & np.expand_dims(is_usual, tuple(range(1, seen.ndim)))
    mean = np.sum(seen, 0, "float64", where=weighed) / np.maximum(weighed.sum(0), 1)
    seen = np.where(counted, seen, mean := mean.astype("float32"))
    is_alike = ~counted[: len(want)] & np.isclose(have, want, 1e-2, equal_nan=True)
    if not np.isfinite(have := np.where(is_alike, mean, have)).all():
        return Agreement(0, 0, 0), 1
    centred = seen - mean
    spread = float(np.sqrt(_dots(centred, centred).sum() / (_dots(seen, seen).sum() or 1)))
    if spread < _SAME:  # nothing would be left
        mean, centred = np.zeros_like(mean), seen
    x, y = have - mean, centred[: len(want)]

    def floor(shared: np.ndarray) -> float:
        return least_spread**2 * float(np.square(shared, dtype="float64").sum())

    found = [_cosine(x, y, owners, floor(mean))]
    for axis in range(1, y.ndim):
        for part in _quiet_parts(centred, seen, axis):
            least = floor(mean.take(part, axis - 1))
            quiet = _cosine(x.take(part, axis), y.take(part, axis), owners, least)
            found.append(replace(quiet, part=_part_name(part, y.shape[axis])))
    return min(found, key=lambda each: each.cosine), spread


def _evened(scores: np.ndarray, shares: np.ndarray) -> np.ndarray:
    evened = np.interp(scores, np.quantile(scores, shares), shares)
    return (evened - evened.mean())[:, None]


def _among_close_scores(have: np.ndarray, want: np.ndarray) -> Agreement:
    """A few scores far from the rest would hide the order of those that lie close together.

    So each quarter of the scores is stretched to the same width.
    """
    shares = np.linspace(0, 1, 5)
    shares = shares[np.unique(np.quantile(want, shares), return_index=True)[1]]
    found = _cosine(_evened(have, shares), _evened(want, shares), np.arange(len(want)), 0)
    return replace(found, part="the order of scores that lie close")


def _rank_correlation(have: np.ndarray, want: np.ndarray) -> float:
    from scipy.stats import spearmanr  # slow, and no other command needs it

    return float(spearmanr(have, want).statistic) if np.ptp(have) > 0 else 0.0


def is_discrete(output: np.ndarray) -> bool:
    """Indices and flags, which are equal or not. Bytes are pixels, or quantized values."""
    return output.dtype.kind != "f" and output.dtype.name not in ("int8", "uint8")


def compare(
    have: Outputs,
    want: Outputs,
    *,
    by_position: bool = False,
    is_classifier: bool = False,
    others: Outputs = (),
    least_spread: float = 0,
) -> Agreement:
    """How well `have` agrees with `want`, which is the float model's.

    With `by_position`, each sample's first axis holds its tokens. `others` are more float outputs,
    which only help to find the mean. Outputs are taken to vary by `least_spread` of their size.
    """
    count, caveat = len(want), None
    if count < FEW_SAMPLES:
        caveat = f"too few samples to judge: {count}, where it takes {FEW_SAMPLES} or more"
    if any(np.shape(x) != np.shape(y) for x, y in zip(have, want, strict=True)):
        return Agreement(0, 0, 0, caveat="its shape differs from the float model's")
    rows = _rows([np.asarray(each) for each in (*have, *want, *others)], by_position)
    owners = np.repeat(np.arange(count), [len(each) for each in rows[:count]])
    x, y = np.concatenate(rows[:count]), np.concatenate(rows[count : 2 * count])
    if not y.size:
        return Agreement(1, 1, 0, caveat="it is empty on these samples")
    if is_discrete(y):
        share = float(np.mean(x == y))
        return Agreement(share, share, 0, top_answers=share, caveat=caveat)
    x, y, more = (
        each.astype("float32", copy=False)
        for each in (x, y, np.concatenate([y[:0], *rows[2 * count :]]))
    )
    result, spread = _centred_cosine(x, y, more, owners, least_spread)
    if spread < _SAME:
        caveat = caveat or "the samples are too alike to judge: they all give the same output"
        caveat += ", so this is only the plain cosine"
    elif spread < max(_ALIKE, least_spread) and not caveat:
        caveat = f"the samples are too alike to judge well: their outputs vary by {spread:.1%}"
    if y.shape == (count,) and count > 2 and np.ptp(y) > 0:
        if count >= FEW_SAMPLES and not least_spread and spread >= _SAME and result.cosine > 0:
            result = min(result, _among_close_scores(x, y), key=lambda each: each.cosine)
        result = replace(result, rank_correlation=_rank_correlation(x, y))
    elif is_classifier and y.ndim > 1:
        result = replace(result, top_answers=float(np.mean(x.argmax(-1) == y.argmax(-1))))
    return replace(result, caveat=caveat)
