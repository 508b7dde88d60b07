"""Matrix products and convolutions, of bytes or of floats, with their epilogues."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from ...support import dims
from ...support.dims import Dim, Shape
from ..base import BYTES, RANGE, Arrays, Problem, Spec, middle
from ..epilogue import MIX_BLOCK, Epilogue
from ..rows import GROUP, LIVE, RULE, live_only, sample_operands, with_unwritten_rows
from ..steps import STEPS
from ..window import Window

P = TypeVar("P", bound="Product")


def exact_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a[..., m, k] · b[..., n, k] of bytes. BLAS is exact while sums fit the mantissa."""
    exact = "float32" if a.shape[-1] * 255 * 255 < 2**24 else "float64"
    return (a.astype(exact) @ np.swapaxes(b, -1, -2).astype(exact)).astype("int64")


@dataclass(frozen=True, kw_only=True)
class Product(Problem):
    """out[batch, m, n] = epilogue(a[batch, m, k] · b[batch, n, k])."""

    slots: ClassVar[tuple[str, ...]] = (
        *("a", "b", "scale", "bias", "offset", "a_params", "b_sums", "b_zero", "a_sums"),
        *("residual", "scalars", "out", "range", "table", "packed"),
        *("a_scales", "rule", "out_scales", "live", "gain", "copy", "copy_scalars", "mix"),
    )

    a_dtype: str = "int8"
    b_dtype: str = "int8"
    constant_b: bool = False  # it is known at compile time, and so may be packed or read early
    epilogue: Epilogue = Epilogue()

    @property
    @abstractmethod
    def extents(self) -> tuple[Dim, Dim, Dim, Dim]:
        """batch, m, n, k."""

    @property
    @abstractmethod
    def operand_shapes(self) -> tuple[Shape, Shape]: ...

    @abstractmethod
    def rows_of_a(self, operands: Arrays) -> np.ndarray: ...

    def with_epilogue(self: P, **changes: Any) -> P:
        return replace(self, epilogue=replace(self.epilogue, **changes))

    @property
    def is_float(self) -> bool:
        """Both operands are then float16, or both float32, and the sums are float32."""
        return self.a_dtype not in BYTES

    @property
    def batches(self) -> tuple[Dim, Dim]:
        """Of a and of b."""
        return 1, 1

    @property
    def inputs(self) -> dict[str, Spec]:
        (_, m, n, k), e = self.extents, self.epilogue
        a_shape, b_shape = self.operand_shapes
        specs = {"a": Spec(a_shape, self.a_dtype), "b": Spec(b_shape, self.b_dtype)}
        if e.out_dtype != "int32":
            specs["scale"] = specs["bias"] = Spec((n,), "float32")
        if any(STEPS[step].operand == "gain" for step in e.steps):
            specs["gain"] = Spec((n,), "float32")
        if e.offset:
            specs["offset"] = Spec((n,), "int32")
        if e.a_params:
            specs["a_params"] = Spec((2,), "float32")
            specs["b_sums"] = Spec((self.batches[1], n), "int32")
        if e.b_zero:
            specs["b_zero"] = Spec((n,), "int32")
            specs["a_sums"] = Spec((self.batches[0], m), "int32")
        if e.residual_dtype:
            width = e.residual_part.width if e.residual_part else n
            specs["residual"] = Spec((self.extents[0], m, width), e.residual_dtype)
        if e.mixed_residual:
            specs["mix"] = Spec((n, MIX_BLOCK), "float16")
        if e.scalar_count:
            specs["scalars"] = Spec((e.scalar_count,), "float32")
        if e.table or "lookup" in e.steps:
            specs["table"] = Spec((256,), e.out_dtype if e.table else "uint8")
        if e.copy:
            specs["copy_scalars"] = Spec((3,), "float32")
        if e.row_scales or e.group_scales:
            groups = dims.largest(k) // GROUP if e.group_scales else 1
            specs["a_scales"] = Spec((self.batches[0], m, groups), "float32")
        if e.out_scales:
            specs["rule"] = RULE
        if e.ragged:
            specs["live"] = LIVE
        return specs

    @property
    def outputs(self) -> dict[str, Spec]:
        batch, m, n, _ = self.extents
        n = dims.largest(n) // 2 if self.epilogue.gate else n
        specs = {"out": Spec((batch, m, n), self.epilogue.out_dtype)}
        if copy := self.epilogue.copy:
            specs["copy"] = replace(specs["out"], dtype=copy.dtype)
        if self.epilogue.out_scales:
            specs["out_scales"] = Spec((batch, m, dims.largest(n) // GROUP), "float32")
        return specs | ({"range": RANGE} if self.epilogue.range else {})

    @property
    def sizes(self) -> dict[str, Dim]:
        a_batched, b_batched = (int(batch != 1) for batch in self.batches)
        extents = dict(zip(("batch", "m", "n", "k"), self.extents, strict=True))
        return extents | {"a_batched": a_batched, "b_batched": b_batched}

    @property
    def operations(self) -> Dim:
        batch, m, n, k = self.extents
        return 2 * batch * m * n * k

    def evaluate(self, operands: Arrays) -> Arrays:
        _, m, n, k = map(dims.largest, self.extents)
        a, b = self.rows_of_a(operands), operands["b"].reshape(-1, n, k)
        if self.epilogue.group_scales:
            scales = live_only(operands["a_scales"], operands).astype("float64")
            scaled = a * scales.repeat(GROUP, -1)
            sums = scaled @ b.swapaxes(1, 2).astype("float64")
        elif self.is_float:
            with np.errstate(all="ignore"):
                sums = a.astype("float32") @ b.astype("float32").swapaxes(1, 2)
        else:
            sums = exact_product(a, b)
        return with_unwritten_rows(self.epilogue.apply(sums, k, operands), operands, m)

    def sample(self, rng: np.random.Generator) -> Arrays:
        (_, m, n, k), e = map(dims.largest, self.extents), self.epilogue
        drawn = super().sample(rng)
        drawn |= sample_operands(m)
        if "a_scales" in drawn:
            drawn["a_scales"] = rng.uniform(0.3, 1.7, drawn["a_scales"].shape).astype("float32")
        drawn["a_params"] = np.array([0.5, middle(self.a_dtype) + 3], "float32")
        drawn["b_zero"] = rng.integers(-5, 6, n, "int32") + middle(self.b_dtype)
        drawn["offset"] = rng.integers(-999, 999, n, "int32")
        if e.a_params:
            drawn["b_sums"] = drawn["b"].reshape(-1, n, k).sum(-1, "int32")
        if e.b_zero:
            drawn["a_sums"] = self.rows_of_a(drawn).sum(-1, "int32")

        a_mean = 0 if e.a_params else middle(self.a_dtype)
        b_mean = 0 if e.b_zero else middle(self.b_dtype)
        spread = (74 + a_mean) * (74 + b_mean) * k**0.5 + a_mean * b_mean * k
        spread = k**0.5 if self.is_float else spread
        # A curve is interesting near 0, and bytes up to 127.
        gain = 40 if e.out_dtype in BYTES else 1
        early_gain = 1.5 if any(STEPS[step].is_curve for step in e.steps) or e.gate else gain
        drawn["scale"] = (rng.uniform(0.5, 1.5, n) * early_gain / spread).astype("float32")
        drawn["bias"] = (rng.standard_normal(n) * early_gain / 2).astype("float32")
        of_bytes = e.residual_dtype in BYTES
        residual = (gain / 93.7, middle(e.residual_dtype or "") - 9) if of_bytes else (gain, 0)
        if e.mixed_residual:
            drawn["mix"] *= early_gain / (74 if of_bytes else 1) / MIX_BLOCK**0.5
        arguments = {"lookup": (0.7310, 30), "clip": (-2 * gain, gain), "residual": residual}
        arguments |= dict.fromkeys(("scale", "as_int8", "as_uint8", "gain"), (0.7310, 0))
        pairs = [x for step in e.steps for x in arguments.get(step, (gain, STEPS[step].usual_y))]
        stored = "uint8" if e.table else e.out_dtype
        drawn["scalars"] = np.array([*pairs, middle(stored) - 7], "float32")
        drawn["table"] = np.abs(np.arange(256).astype("int8").astype(int)).astype("uint8")
        if e.copy:
            copy_scalars = 29.3 / gain, middle(e.out_dtype) + 5, middle(e.copy.dtype) - 3
            drawn["copy_scalars"] = np.array(copy_scalars, "float32")
        if e.table:  # neighbours differ by one step, which is as far as an output may be off
            drawn["table"] = (rng.choice((-1, 1), 256).cumsum() + 64).astype(e.out_dtype)
        return {name: drawn[name] for name in self.inputs}


@dataclass(frozen=True)
class Gemm(Product):
    op = "gemm"

    m: Dim
    n: Dim
    k: Dim
    batch: Dim = 1
    shared: str | None = None  # "a" or "b": that operand has a batch of 1, which is broadcast

    @property
    def extents(self) -> tuple[Dim, Dim, Dim, Dim]:
        return self.batch, self.m, self.n, self.k

    @property
    def batches(self) -> tuple[Dim, Dim]:
        return (1 if self.shared == "a" else self.batch), (1 if self.shared == "b" else self.batch)

    @property
    def operand_shapes(self) -> tuple[Shape, Shape]:
        return (self.batches[0], self.m, self.k), (self.batches[1], self.n, self.k)

    def packed(self, rows: Dim) -> tuple["Gemm", tuple[str, ...]] | None:
        ragged = self.with_epilogue(ragged=True)
        fits = (self.batch, self.m) == (1, rows)
        return (ragged, ("a", "a_sums", "a_scales", "residual")) if fits else None

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "Gemm"]]]:
        if self.batch != 1:
            return super().typical_sizes()
        # One tuning record serves whether padding is kept or skipped.
        return self.with_epilogue(ragged=False).ladder("m", [128 << i for i in range(8)])

    def rows_of_a(self, operands: Arrays) -> np.ndarray:
        return operands["a"]

    def __str__(self) -> str:
        extents = " x ".join(map(str, self.extents[self.batch == 1 :]))
        return f"{extents} {self.a_dtype}*{self.b_dtype} > {self.epilogue}"


@dataclass(frozen=True)
class Conv2d(Product):
    """NHWC by OHWI, in one group."""

    op = "conv2d"

    images: Dim
    height: Dim
    width: Dim
    channels: int
    filters: int
    window: Window
    pad_value: int = 0  # the zero point; the epilogue's a_params overrides it
    # One scale serves all filters, and a first rounding in the epilogue is to 256 values or fewer.
    # It changes no result, so tuning records do not tell problems apart by it.
    per_tensor: bool = False

    @property
    def extents(self) -> tuple[int, Dim, int, int]:
        out_height, out_width = self.window.output(self.height, self.width)
        depth = self.window.taps * self.channels
        return 1, self.images * out_height * out_width, self.filters, depth

    @property
    def operand_shapes(self) -> tuple[Shape, Shape]:
        image = self.images, self.height, self.width, self.channels
        return image, (self.filters, *self.window.size, self.channels)

    @property
    def sizes(self) -> dict[str, Dim]:
        window = self.window.sizes(self.operand_shapes[0])
        return super().sizes | window | {"pad_value": self.pad_value}

    def typical_sizes(self) -> tuple[Dim, list[tuple[int, "Conv2d"]]]:
        size, ladder = self.ladder("images", (1, 4, 16))
        if not dims.symbols([self.height, self.width]):
            return size, ladder
        # Free sides add two smaller sizes: the fewest images at half and a quarter of each side.
        fewest, rungs = ladder[0][1], [typical for _, typical in ladder]
        for parts in (2, 4)[: max(4 - len(ladder), 0)]:
            height, width = (
                max(dims.largest(side) // parts, dims.bounds(side)[0])
                for side in (self.height, self.width)
            )
            rungs.insert(0, replace(fewest, height=height, width=width))
        return self.extents[1], [(dims.largest(each.extents[1]), each) for each in rungs]

    @property
    def padded_pixels(self) -> Dim:
        top, left, bottom, right = self.window.padding
        return self.images * (self.height + top + bottom) * (self.width + left + right)

    @property
    def is_pointwise(self) -> bool:
        """Whether the image, as it lies in memory, is the matrix `a`."""
        return self.window.size == self.window.stride == (1, 1) and not any(self.window.padding)

    @property
    def pads_with_zero(self) -> bool:
        return not any(self.window.padding) or not (self.pad_value or self.epilogue.a_params)

    def sample(self, rng: np.random.Generator) -> Arrays:
        drawn = super().sample(rng)
        if self.per_tensor and "scale" in drawn:
            drawn["scale"][:] = drawn["scale"][0]
        return drawn

    def rows_of_a(self, operands: Arrays) -> np.ndarray:
        pad_value = int(operands["a_params"][1]) if self.epilogue.a_params else self.pad_value
        return self.window.patches(operands["a"], pad_value).reshape(1, -1, self.extents[3])

    def __str__(self) -> str:
        image, (rows, columns) = " x ".join(map(str, self.operand_shapes[0])), self.window.size
        filters = f"{self.filters} filters {rows}x{columns}/{self.window.stride[1]}"
        return f"{image}, {filters} {self.a_dtype}*{self.b_dtype} > {self.epilogue}"
