"""Configs, guards and the choice among them for depthwise.cuh."""

from dataclasses import dataclass

import numpy as np

from ...problems import DepthwiseConv2d
from ...support import dims
from ...support.gpu import Gpu
from ..base import Backend, Config, Kernel, ceil_div
from ..source import C_TYPES, product_struct

MOST_COLUMNS = 256  # a filter's row is unrolled
_MOST_PIXELS = 128  # that a thread loads, if it has more than one line of outputs
_TILES = ((4, 4), (2, 4), (2, 7), (7, 2), (4, 2), (2, 2), (1, 7), (1, 4), (1, 2), (1, 1))


@dataclass(frozen=True)
class Depthwise(Config):
    kind = "depthwise"

    tile_y: int  # output pixels that a thread takes
    tile_x: int


def _is_dilated(problem: DepthwiseConv2d) -> bool:
    return problem.window.dilation != (1, 1)


def _footprint(problem: DepthwiseConv2d, c: Depthwise) -> tuple[int, int]:
    """The lines that a thread loads, and the pixels in each."""
    w = problem.window
    pitch = w.size[1] if _is_dilated(problem) else w.stride[1]
    return (c.tile_y - 1) * w.stride[0] + w.size[0], (c.tile_x - 1) * pitch + w.size[1]


def _estimate(problem: DepthwiseConv2d, c: Depthwise, gpu: Gpu) -> float:
    """Cycles, roughly."""
    (rows, columns), (lines, span) = problem.window.size, _footprint(problem, c)
    height, width = map(dims.largest, problem.window.output(problem.height, problem.width))
    tiles = dims.largest(problem.images) * ceil_div(height, c.tile_y) * ceil_div(width, c.tile_x)
    warps = tiles * ceil_div(problem.channels, 4) / 32 / (4 * gpu.sm_count)  # for each scheduler
    words, outputs = ceil_div(columns, 4), 4 * c.tile_y * c.tile_x
    instructions = 150 + lines * (4 * span + 6 * words * c.tile_x) + outputs * (rows * words + 6)
    return instructions * (warps + 2)


def _has_plain_columns(problem: DepthwiseConv2d) -> bool:
    """A scale, a bias, perhaps an offset, and nothing else."""
    return "scale" in problem.inputs and not {"a_params", "b_zero", "gain"} & set(problem.inputs)


def _pack(b: np.ndarray) -> np.ndarray:
    """[rows, words, channels, 4 taps], with zeros up to whole words and fours of channels."""
    channels, rows, columns, _ = b.shape
    padded = np.pad(b[..., 0], ((0, -channels % 4), (0, 0), (0, -columns % 4)))
    return np.ascontiguousarray(padded.reshape(len(padded), rows, -1, 4).transpose(1, 2, 0, 3))


class FusedDepthwise(Backend[DepthwiseConv2d, Depthwise]):
    name = "cuda"
    takes = (DepthwiseConv2d,)
    config_kinds = (Depthwise,)

    def refusal(self, problem: DepthwiseConv2d, gpu: Gpu) -> str | None:
        if reason := super().refusal(problem, gpu):
            return reason
        if not problem.constant_b or problem.b_dtype != "int8":
            return "the filters are not constant"
        if problem.epilogue.gate or problem.epilogue.residual_part:
            return "it has no gate, and reads a whole residual"
        if max(problem.window.size[1], problem.window.stride[1]) > MOST_COLUMNS:
            return f"the filters or their stride are more than {MOST_COLUMNS} pixels wide"
        if max(dims.largest(dims.product(s.shape)) for s in problem.outputs.values()) >= 2**31:
            return "it has 2^31 or more outputs"
        return None

    def configs(
        self, problem: DepthwiseConv2d, gpu: Gpu, typical: DepthwiseConv2d
    ) -> list[Depthwise]:
        def fits(c: Depthwise) -> bool:
            lines, span = _footprint(problem, c)
            if c.tile_y == 1:
                return c.tile_x == 1 or span <= _MOST_PIXELS
            return not _is_dilated(problem) and lines * span <= _MOST_PIXELS

        legal = filter(fits, (Depthwise(*tile) for tile in _TILES))
        return sorted(legal, key=lambda c: _estimate(typical, c, gpu))

    def kernel(self, problem: DepthwiseConv2d, config: Depthwise, gpu: Gpu) -> Kernel:
        w, e, aligned = problem.window, problem.epilogue, problem.channels % 4 == 0
        lines, span = _footprint(problem, config)
        values = {
            "Rows": w.size[0],
            "Columns": w.size[1],
            "StrideY": w.stride[0],
            "StrideX": w.stride[1],
            "Dilated": _is_dilated(problem),
            "TileY": config.tile_y,
            "TileX": config.tile_x,
            "UnrolledLines": lines if lines * span <= _MOST_PIXELS else 1,
            "Occupancy": 4 if lines * span <= 64 else 3,
            "Aligned": aligned,
            "WeightZero": e.b_zero,
            "PlainColumns": aligned and _has_plain_columns(problem),
        }
        definitions = product_struct(e, {"A": C_TYPES[problem.a_dtype]}, values)
        return Kernel(problem, "conv/depthwise.cuh", "depthwise<Config>", definitions, pack=_pack)
