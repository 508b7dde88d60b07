"""A GEMM problem as a TVM computation, and the scheduling that both TIR backends share."""

from types import SimpleNamespace
from typing import Any

from tvm import te, tirx
from tvm.s_tir import Schedule

from ...problems import Gemm, Product
from ...problems.base import BYTES
from ...problems.steps import STEPS
from ..base import alignment

_MATH = SimpleNamespace(
    maximum=tirx.max, minimum=tirx.min, rint=te.nearbyint, exp=te.exp, tanh=te.tanh, erf=te.erf
)


def finish(
    problem: Product, t: dict[str, Any], total: Any, entry: Any, row: Any, column: Any, k: Any
) -> Any:
    """The epilogue of one element. `t` has the operands."""
    e = problem.epilogue
    a_entry, b_entry = (entry if batch != 1 else 0 for batch in problem.batches)
    b_zero = t["b_zero"][column] if e.b_zero else 0
    if "packed" in t:
        total += 128 * t["packed"][b_entry, column]
    if e.offset:
        total += t["offset"][column]
    if e.b_zero:
        total -= b_zero * t["a_sums"][a_entry, row]
    if e.a_params:
        total -= t["a_params"][1].astype("int32") * (t["b_sums"][b_entry, column] - k * b_zero)
    if e.out_dtype == "int32":
        return total

    scale = t["scale"][column] * t["a_params"][0] if e.a_params else t["scale"][column]
    value = total.astype("float32") * scale
    if e.row_scales:
        value *= t["a_scales"][a_entry, row, 0]
    if "bias" not in e.steps:
        value += t["bias"][column]
    for i, step in enumerate(e.steps):
        x, y, operand = t["scalars"][2 * i], t["scalars"][2 * i + 1], t["bias"][column]
        if STEPS[step].operand == "table":
            operand = t["table"][te.nearbyint(value).astype("int32") % 256].astype("float32") - y
        if STEPS[step].operand == "gain":
            operand = t["gain"][column]
        if STEPS[step].operand == "residual":
            operand = t["residual"][entry, row, column].astype("float32") - y
        value = STEPS[step].formula(_MATH, value, x, y, operand)
    if e.out_dtype in BYTES:
        low = -128.0 if e.out_dtype == "int8" and not e.table else 0.0
        value = te.nearbyint(value) + (t["scalars"][e.scalar_count - 1] if e.out_zero else 0.0)
        value = tirx.min(tirx.max(value, low), low + 255)
    return t["table"][value.astype("int32")] if e.table else value.astype(e.out_dtype)


def describe(problem: Gemm, padded: tuple[int, ...], shift_a: bool = False) -> Any:
    """Blocks "a_tile", "b_tile", "product" (all `padded`) and "out".

    `shift_a` multiplies uint8 as int8, and makes up for it with the column sums in "packed".
    """
    t = {name: te.placeholder(s.shape, s.dtype, name) for name, s in problem.inputs.items()}
    if shift_a:
        t["packed"] = te.placeholder((problem.batches[1], problem.n), "int32", "packed")
    m, n, k = padded

    def tile(name: str, rows: int, shift: bool) -> Any:
        source = t[name]

        def read(entry: Any, row: Any, at: Any) -> Any:
            # Rows past the end repeat the last one: their results are never stored.
            if rows > int(source.shape[1]):
                row = tirx.min(row, source.shape[1] - 1)
            byte = source[entry if int(source.shape[0]) != 1 else 0, row, at]
            if shift:
                byte = (byte.astype("int32") - 128).astype("int8")
            zero = tirx.const(0, "int8" if shift else str(source.dtype))
            return byte if k == problem.k else tirx.if_then_else(at < problem.k, byte, zero)

        return te.compute((problem.batch, rows, k), read, f"{name}_tile")

    a, b, r = tile("a", m, shift_a), tile("b", n, False), te.reduce_axis((0, k), "r")
    product = te.compute(
        (problem.batch, m, n),
        lambda e, i, j: te.sum(a[e, i, r].astype("int32") * b[e, j, r].astype("int32"), r),
        "product",
    )
    out = te.compute(
        problem.extents[:3],
        lambda e, i, j: finish(problem, t, product[e, i, j], e, i, j, problem.k),
        "out",
    )
    return te.create_prim_func([*t.values(), out])


def bind_to_threads(s: Schedule, block: Any, threads: tuple[int, int], vector: int) -> None:
    """Spreads a block's last two loops over threadIdx.y and threadIdx.x."""
    _, y, x, lanes = s.split(s.fuse(*s.get_loops(block)[-2:]), [None, *threads, vector])
    s.bind(y, "threadIdx.y")
    s.bind(x, "threadIdx.x")
    s.vectorize(lanes)


def load_width(problem: Gemm, tile_k: int, shifted: bool = False) -> int:
    """TVM's CUDA generator can copy 16 bytes at a time, but can compute on only 4."""
    if not shifted and alignment(problem.k, tile_k) == tile_k:
        return 16
    return 4 if alignment(problem.k) >= 4 else 1


def finished(s: Schedule) -> Any:
    return s.mod["main"].with_attr("tirx.is_scheduled", True)
