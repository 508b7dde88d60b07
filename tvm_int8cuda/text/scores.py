"""The little arithmetic on finished vectors and scores that a call's arguments choose."""

from collections.abc import Callable

import numpy as np


def normalized(vectors: np.ndarray) -> np.ndarray:
    if len(vectors) == 1:  # with fewer calls of NumPy, as a lone text waits for each
        return vectors / max(float(vectors[0] @ vectors[0]) ** 0.5, 1e-12)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.maximum(lengths, 1e-12)[:, None]


def softmax(scores: np.ndarray) -> np.ndarray:
    raised = np.exp(scores - scores.max(1, keepdims=True))
    return raised / raised.sum(1, keepdims=True)


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Softmax": softmax,
}


def similarities(kind: str, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if kind in ("euclidean", "manhattan"):
        from scipy.spatial.distance import cdist

        return -cdist(first, second, kind.replace("manhattan", "cityblock")).astype("float32")
    return normalized(first) @ normalized(second).T if kind == "cosine" else first @ second.T
