"""The orthogonal matrices that spread a loud channel over its neighbours."""

import functools

import numpy as np

from ...problems.kinds.norm import hadamard

BLOCK = 32  # neighbouring channels of the residual stream that are mixed


def signs(size: int) -> np.ndarray:
    """Fixed, but irregular: a plain Hadamard matrix would gather what channels share into one."""
    return np.where(np.sin(np.arange(1, size + 1) ** 2) < 0, -1, 1).astype("float32")


def signed_hadamard(size: int) -> np.ndarray:
    """Of `size` rows, in blocks of the largest power of two that divides it."""
    block = size & -size
    matrix = np.kron(np.eye(size // block), hadamard(block) / np.sqrt(block))
    return (signs(size)[:, None] * matrix).astype("float32")


@functools.cache
def stream_rotation() -> np.ndarray:
    """It keeps a row's mean, so LayerNorm commutes with it, and its entries are nearly one size."""
    mean = np.full((BLOCK, BLOCK), 1 / BLOCK)
    others = np.linalg.eigh(mean)[1][:, :-1]  # the directions with a mean of zero
    matrix = signed_hadamard(BLOCK).astype("float64")
    for _ in range(500):
        left, _, right = np.linalg.svd(others.T @ matrix.clip(-0.2, 0.2) @ others)
        matrix = mean + others @ left @ right @ others.T
    return matrix.astype("float32")


def in_blocks(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Each block of neighbouring columns times the matrix."""
    return (x.reshape(-1, len(matrix)) @ matrix).reshape(x.shape)
