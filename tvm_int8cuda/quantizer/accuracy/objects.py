"""The rows in which a detector such as DETR finds an object.

It gives a box for each of its queries, and most of them say "no object". Training never constrains
those boxes, so the least noise moves them far, and nobody reads them.
"""

from collections.abc import Collection, Sequence

import numpy as np

from ...problems import Arrays

_LEAST_ROWS = 3  # of each sample, so that one with no object is judged too


def boxes_and_scores(outputs: Arrays, classifiers: Collection[str]) -> dict[str, str]:
    """For each output of boxes, the one that scores the classes of the same rows."""
    shapes = {name: np.shape(y) for name, y in outputs.items()}
    return {
        boxes: scores
        for boxes, shape in shapes.items()
        if boxes not in classifiers and len(shape) == 3 and shape[-1] == 4
        for scores in sorted(classifiers)
        if shapes[scores][:-1] == shape[:-1] and shapes[scores][-1] > 1
    }


def _margins(scores: np.ndarray, background: int | None) -> np.ndarray:
    """Above 0 where a row holds an object."""
    if background is None:  # each class has a sigmoid of its own
        return scores.max(-1)
    return np.delete(scores, background, -1).max(-1) - scores[..., background]


def object_rows(samples: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A mask for each sample, from the float model's scores. "No object" is the first or the last
    class, if most rows have that answer."""
    answers = np.concatenate([each.argmax(-1).ravel() for each in samples])
    ends = 0, samples[0].shape[-1] - 1
    background = next((end for end in ends if np.mean(answers == end) > 0.5), None)
    found = []
    for scores in samples:
        margins = _margins(scores, background)
        likeliest = np.sort(margins, None)[-_LEAST_ROWS:].min(initial=np.inf)
        found.append(~(margins <= 0) | (margins >= likeliest))
    return found
