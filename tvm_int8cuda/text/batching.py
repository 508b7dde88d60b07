"""How texts are grouped: into windows for the tokenizer, and those into batches for the GPU."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

# Each thread takes a window from text to vectors. Only a few may tokenize at once, or all would
# share the cores, finish together, and leave the tokenizer idle while they use the GPU.
THREADS, TOKENIZING = 6, 2
_WINDOW = range(256, 1024 + 1)  # texts
_WINDOW_CHARACTERS, _FEWEST = 1 << 20, 32  # fewer texts would leave cores idle
_PLANNED_TOKENS = 1 << 16  # a compiled model has room for this many
_FIRST_LENGTH, _GROWTH, _MOST_TEXTS = 512, 8, 512
_ROUND_TO = 8  # fewer shapes come more often, and a frequent one gets its own CUDA graph


@dataclass(frozen=True)
class Limits:
    """Of one compiled model."""

    texts: int
    length: int


def limits_for(most: int) -> list[Limits]:
    """Memory is planned for the most texts at the greatest length. So a model of long texts is
    compiled more than once, or its batches of short ones would be tiny."""
    lengths = [min(most, _FIRST_LENGTH)]
    while lengths[-1] < most:
        lengths.append(min(most, lengths[-1] * _GROWTH))
    return [Limits(min(max(_PLANNED_TOKENS // n, 1), _MOST_TEXTS), n) for n in lengths]


def windows(items: list[Any]) -> Iterator[slice]:
    """Of texts or pairs. Long ones make smaller windows, as tokens take much memory."""
    most, start = min(max(len(items) // (2 * THREADS), _WINDOW[0]), _WINDOW[-1]), 0
    while start < len(items):
        # A smaller first one puts the threads out of step.
        some = items[start : start + (most if start or len(items) <= most else most // 2)]
        sizes = map(len, some) if isinstance(some[0], str) else (len(a) + len(b) for a, b in some)
        count = max(bisect.bisect(list(itertools.accumulate(sizes)), _WINDOW_CHARACTERS), _FEWEST)
        yield slice(start, start := start + min(count, len(some)))


def padded(longest: int, limits: list[Limits]) -> tuple[int, Limits]:
    """The length that a batch is padded to, and what runs it."""
    fitting = next(each for each in limits if each.length >= longest)
    return min(longest + -longest % _ROUND_TO or _ROUND_TO, fitting.length), fitting


def batches(
    lengths: np.ndarray, limits: list[Limits], budget: int, most_texts: int | None
) -> Iterator[tuple[np.ndarray, int, Limits]]:
    """Each batch's rows, its padded length, and what runs it. Rows of like length go together, and
    a batch of more than one has at most `budget` tokens with its padding."""
    order, start = np.argsort(-lengths), 0
    while start < len(order):
        width, fitting = padded(int(lengths[order[start]]), limits)
        count = min(fitting.texts, max(budget // width, 1), most_texts or fitting.texts)
        yield order[start : start + count], width, fitting
        start += count
