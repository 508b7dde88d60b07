"""Convolutions in which not every filter reads all of one image."""

from dataclasses import dataclass

import numpy as np

from ...support import dims
from ...support.dims import Dim, Shape
from ..base import Arrays, Spec
from ..window import Part
from .product import Conv2d, exact_product

PART_SLOTS = ("a", "a1", "a2", "a3", "a4", "a5", "a6", "a7")  # Parts in backends/include/parts.cuh


@dataclass(frozen=True, kw_only=True)
class GroupedConv2d(Conv2d):
    """Each of `groups` equal runs of filters reads its own run of channels."""

    op = "grouped_conv2d"

    groups: int

    @property
    def extents(self) -> tuple[int, Dim, int, int]:
        batch, m, n, k = super().extents
        return batch, m, n, k // self.groups

    @property
    def operand_shapes(self) -> tuple[Shape, Shape]:
        image, filters = super().operand_shapes
        return image, (*filters[:3], self.channels // self.groups)

    @property
    def sizes(self) -> dict[str, Dim]:
        return super().sizes | {"groups": self.groups}

    @property
    def is_pointwise(self) -> bool:
        return False

    def evaluate(self, operands: Arrays) -> Arrays:
        _, m, n, k = map(dims.largest, self.extents)
        patches = self.rows_of_a(operands).reshape(m, self.window.taps, self.groups, -1)
        rows = patches.transpose(2, 0, 1, 3).reshape(self.groups, m, k)
        filters = operands["b"].reshape(self.groups, -1, k)
        if rows.dtype.kind == "f":
            sums = rows.astype("float32") @ filters.astype("float32").swapaxes(1, 2)
        else:
            sums = exact_product(rows, filters)
        return self.epilogue.apply(sums.swapaxes(0, 1).reshape(1, m, n), k, operands)

    def __str__(self) -> str:
        return super().__str__().replace(" filters ", f" filters in {self.groups} groups ")


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv2d(Conv2d):
    """One filter for each channel. The kernel subtracts b_zero itself, so there are no a_sums."""

    op = "depthwise_conv2d"

    @property
    def extents(self) -> tuple[int, Dim, int, int]:
        return *super().extents[:3], self.window.taps

    @property
    def operand_shapes(self) -> tuple[Shape, Shape]:
        image, filters = super().operand_shapes
        return image, (*filters[:3], 1)

    @property
    def inputs(self) -> dict[str, Spec]:
        return {name: spec for name, spec in super().inputs.items() if name != "a_sums"}

    @property
    def operations(self) -> Dim:
        return 0

    def evaluate(self, operands: Arrays) -> Arrays:
        _, m, n, k = map(dims.largest, self.extents)
        weights = operands["b"].reshape(n, k).T.astype("int32")
        weights = weights - operands["b_zero"] if self.epilogue.b_zero else weights
        patches = self.rows_of_a(operands).reshape(m, k, n)
        sums = np.einsum("mkn,kn->mn", patches, weights).astype("int64")
        return self.epilogue.apply(sums[None], k, operands | {"a_sums": np.zeros(m, "int32")})


@dataclass(frozen=True, kw_only=True)
class JoinedConv2d(Conv2d):
    """Its image is the parts side by side, so a Split or Concat before it moves no memory."""

    slots = (*Conv2d.slots, *PART_SLOTS[1:])

    parts: tuple[Part, ...]

    @property
    def is_pointwise(self) -> bool:
        return False

    @property
    def inputs(self) -> dict[str, Spec]:
        return super().inputs | {
            slot: Spec((self.images, self.height, self.width, part.width), self.a_dtype)
            for slot, part in zip(PART_SLOTS, self.parts, strict=False)
        }

    def rows_of_a(self, operands: Arrays) -> np.ndarray:
        runs = [part.of(operands[slot]) for slot, part in zip(PART_SLOTS, self.parts, strict=False)]
        return super().rows_of_a(operands | {"a": np.concatenate(runs, -1)})

    def __str__(self) -> str:
        joined = " + ".join(map(Part.describe, self.parts))
        return super().__str__().replace(f", {self.filters} f", f" ({joined}), {self.filters} f")
