"""SAM's terms of attention: each query times a vector for a key's distance along each axis."""

import numpy as np

from ..support.dims import Shape

Grid = tuple[int, int]  # the tokens are its cells, row after row
_TILE = 8  # vectors in one operand of mma


def _tiles(side: int) -> int:
    return -(-(2 * side - 1) // _TILE)


def table_shape(grid: Grid, size: int) -> Shape:
    return sum(map(_tiles, grid)), size // 16, 32, 4


def as_table(vectors: list[np.ndarray]) -> np.ndarray:
    """Each axis has [2 * side - 1, size], by the key's place less the query's, plus side - 1.

    The table holds them in the order in which a warp's lanes read them.
    """
    rows = np.concatenate([np.pad(x, [(0, -len(x) % _TILE), (0, 0)]) for x in vectors])
    split = rows.reshape(-1, _TILE, rows.shape[1] // 16, 2, 4, 2)
    return split.transpose(0, 2, 1, 4, 3, 5).reshape(len(split), -1, 32, 4)


def by_place(vectors: np.ndarray, side: int) -> np.ndarray:
    """[query, key, size], along one axis."""
    at = np.arange(side)
    return vectors[at - at[:, None] + side - 1]


def grid_terms(q: np.ndarray, table: np.ndarray, grid: Grid) -> np.ndarray:
    """[heads, queries, keys], for q of the shape [heads, queries, size]."""
    heads, tokens, size = q.shape
    split = table.astype("float32").reshape(len(table), -1, _TILE, 4, 2, 2)
    rows = split.transpose(0, 2, 1, 4, 3, 5).reshape(-1, size)
    down, across = map(by_place, np.split(rows, [_TILE * _tiles(grid[0])]), grid)
    cells = q.reshape(heads, *grid, size)
    by_row = np.einsum("nhwc,hkc->nhwk", cells, down, optimize=True)
    by_column = np.einsum("nhwc,wkc->nhwk", cells, across, optimize=True)
    return (by_row[..., None] + by_column[..., None, :]).reshape(heads, tokens, tokens)
