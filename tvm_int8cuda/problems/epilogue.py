"""All that follows a product inside its kernel."""

from dataclasses import dataclass

import numpy as np

from .base import Arrays, enabled, floats, range_of, store
from .rows import GROUP, live_only, quantize_groups
from .steps import NUMPY, STEPS
from .window import Part

MIX_BLOCK = 32  # kMixBlock in include/mixed_residual.cuh


@dataclass(frozen=True)
class Copy:
    """A second output, for a reader with a scale of its own. With copy_scalars = (gain, from, to):

    copy = store((value - from) * gain, zero=to)
    """

    dtype: str
    of_bytes: bool = False  # the value is the byte in `out`; else it is the float, and `from` is 0
    zero: bool = False  # otherwise `to` is 0


@dataclass
class BoundStep:
    """An entry of STEPS, with the values of its two scalars."""

    name: str
    x: float = 0
    y: float = 0


def step_scalars(steps: list[BoundStep], out_zero: float) -> np.ndarray:
    """The operand "scalars" of an epilogue with these steps."""
    return floats([*((step.x, step.y) for step in steps), out_zero])


def _mixed(residual: np.ndarray, mix: np.ndarray) -> np.ndarray:
    matrices = mix.astype("float32").reshape(-1, MIX_BLOCK, MIX_BLOCK)
    blocks = residual.astype("float32").reshape(-1, len(matrices), MIX_BLOCK).swapaxes(0, 1)
    return (blocks @ matrices.swapaxes(1, 2)).swapaxes(0, 1).reshape(residual.shape)


@dataclass(frozen=True)
class Epilogue:
    """For row m and column n, in wrapping int32 and then in fp32:

    sum = product + offset[n] - b_zero[n] * a_sums[m] - a_zero * (b_sums[n] - K * b_zero[n])
    out = store(steps(sum * a_scale * scale[n] + bias[n]))

    An int32 output is `sum` itself. With a step "bias", the bias is added there instead.
    With row_scales, a_scale is a_scales[m]. With group_scales, each GROUP columns of a's row have
    a scale, and `sum` is the float sum of their scaled products.
    Step i takes x = scalars[2i] and y = scalars[2i + 1].

    A gate (i, j) pairs the columns. The even ones go through steps[:i], the odd ones through
    steps[i:j], and the product of each such pair through the rest.

    A mixed residual is multiplied by a block-diagonal matrix, and added along with the bias:
    column n gets the sum over i of residual[m, n - n % MIX_BLOCK + i] * mix[n, i].
    """

    out_dtype: str = "int32"
    offset: bool = False  # an integer bias, and what constant zero points fold into
    a_params: bool = False  # a_scale and a_zero come as a tensor; otherwise they are 1 and 0
    b_zero: bool = False
    steps: tuple[str, ...] = ()
    residual_dtype: str | None = None
    out_zero: bool = False  # bytes have a zero point, the last of the scalars
    range: bool = False  # also gather the output's minimum and maximum
    table: bool = False  # store uint8, and write what the operand "table" has at that index
    row_scales: bool = False
    group_scales: bool = False
    out_scales: bool = False  # store int8, and a scale for each GROUP columns: see rows.py
    ragged: bool = False  # see rows.py
    gate: tuple[int, int] | None = None
    copy: Copy | None = None
    residual_part: Part | None = None  # the residual is these columns of a wider matrix
    mixed_residual: bool = False  # it has no step, no scale and no zero point; `mix` is constant

    def __post_init__(self) -> None:
        if unknown := set(self.steps) - set(STEPS):
            raise ValueError(
                f"unknown epilogue steps {sorted(unknown)}; steps.py has {list(STEPS)}"
            )
        if self.mixed_residual and (
            self.gate or self.residual_part or {"bias", "residual"} & set(self.steps)
        ):
            raise ValueError("a mixed residual allows no gate, late bias or other residual")

    @property
    def columns_per_output(self) -> int:
        return 2 if self.gate else 1

    @property
    def scalar_count(self) -> int:
        return 2 * len(self.steps) + 1 if self.steps or self.out_zero else 0

    def __str__(self) -> str:
        first = ("ragged", "offset", "a_params", "b_zero", "row_scales", "group_scales")
        flags = [name for name in first if getattr(self, name)]
        out = [self.out_dtype, *enabled(range=self.range, scales=self.out_scales)]
        last = [*enabled(table=self.table), "+".join([*out, self.copy.dtype] if self.copy else out)]
        flags += enabled(mixed_residual=self.mixed_residual)
        steps = list(self.steps)
        if self.gate:
            sides = steps[: self.gate[0]], steps[self.gate[0] : self.gate[1]]
            steps[: self.gate[1]] = [" * ".join(f"({' > '.join(s) or 'linear'})" for s in sides)]
        return " > ".join([*flags, *steps, *last])

    def _run(
        self, values: np.ndarray, steps: slice, columns: slice, operands: Arrays
    ) -> np.ndarray:
        for i, name in list(enumerate(self.steps))[steps]:
            step, (x, y) = STEPS[name], operands["scalars"][2 * i : 2 * i + 2]
            operand = None
            if step.operand == "residual":
                whole, part = operands["residual"], self.residual_part
                operand = (part.of(whole) if part else whole).reshape(values.shape)
                operand = operand.astype("float32") - y
            elif step.operand == "table":
                operand = operands["table"][np.rint(values).astype("int32") % 256] - y
            elif step.operand:
                operand = operands[step.operand][columns]
            with np.errstate(over="ignore"):  # a huge mask may be the residual
                values = step.formula(NUMPY, values, x, y, operand)
        return values

    def _stepped(self, values: np.ndarray, operands: Arrays) -> np.ndarray:
        if not self.gate:
            return self._run(values, np.s_[:], np.s_[:], operands)
        (i, j), even, odd = self.gate, np.s_[::2], np.s_[1::2]
        first = self._run(values[..., even], np.s_[:i], even, operands)
        second = self._run(values[..., odd], np.s_[i:j], odd, operands)
        return self._run(first * second, np.s_[j:], even, operands)

    def apply(self, sums: np.ndarray, k: int, operands: Arrays) -> Arrays:
        """`sums` is [batch, m, n]: int64, or floats from float operands or group_scales."""
        _, m, n = sums.shape
        b_zero = operands["b_zero"].astype("int64") if self.b_zero else 0
        a_scale, a_zero = operands["a_params"] if self.a_params else (np.float32(1), 0)
        if self.offset:
            sums = sums + operands["offset"]
        if self.b_zero:
            sums = sums - b_zero * operands["a_sums"].reshape(-1, m, 1)
        if self.a_params:
            b_sums = operands["b_sums"].reshape(-1, 1, n).astype("int64")
            sums = sums - int(a_zero) * (b_sums - k * b_zero)
        sums = sums if sums.dtype.kind == "f" else sums.astype("int32")
        if self.out_dtype == "int32":
            return {"out": sums}

        values = sums.astype("float32") * (operands["scale"] * a_scale)
        if self.row_scales:
            values *= live_only(operands["a_scales"].reshape(-1, m, 1), operands)
        if "bias" not in self.steps:
            values += operands["bias"]
        if self.mixed_residual:
            values += _mixed(live_only(operands["residual"], operands), operands["mix"])
        values = live_only(self._stepped(values, operands), operands)
        if self.out_scales:
            out, scales = quantize_groups(values, GROUP, operands["rule"])
            return {"out": out, "out_scales": scales}
        zero = operands["scalars"][-1] if self.out_zero else 0
        stored = store(values, "uint8" if self.table else self.out_dtype, zero)
        results = {"out": operands["table"][stored] if self.table else stored}
        if self.copy:
            gain, source_zero, zero = operands["copy_scalars"]
            source = results["out"] - source_zero if self.copy.of_bytes else values
            results["copy"] = store(source * gain, self.copy.dtype, zero * self.copy.zero)
        return results | ({"range": range_of(values)} if self.range else {})
