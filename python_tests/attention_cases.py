"""Attention's variants, for the list in kernel_cases.py, and ragged operands for them."""

import dataclasses

import numpy as np

from tvm_int8cuda.problems import Attention, Epilogue, Gemm, PrepareHeads, ProjectedAttention
from tvm_int8cuda.problems.kinds.attention import UNBOUNDED
from tvm_int8cuda.problems.kinds.relative import RelativeScores

CAUSAL = (UNBOUNDED, 0)
WGMMA, WGMMA_FP16 = {"kind": "attention_wgmma"}, {"kind": "attention_halves"}
TMA = {"kind": "attention_tma"}
RESIDENT = {"kind": "attention", "one_chunk": True}
STREAMED = {"kind": "attention", "one_chunk": False}


def attention(batch, length, size, dtype, out=None, masked=True, heads=4, group=1, **more):
    q, k = heads * size, heads // group * size
    probabilities = "float16" if dtype == "float16" else "uint8"
    return Attention(
        *(batch, heads, length, length, size, dtype, probabilities, out or dtype),
        **{"mask": (batch, 1, 1) if masked else None, **more},
        widths=(q + 2 * k,) * 3,
        offsets=(0, q, q + k),
        group=group,
    )


def rounding_weights(problem, dtype):
    return dataclasses.replace(problem, probability_dtype=dtype)


def projected(problem, k=256, a_dtype="int8", **epilogue):
    e = Epilogue(problem.dtype, ragged=problem.ragged, **epilogue)
    rows, columns = problem.batch * problem.keys, problem.widths[0]
    gemm = Gemm(rows, columns, k, a_dtype=a_dtype, constant_b=True, epilogue=e)
    return ProjectedAttention(gemm, problem, may_overflow=e.row_scales or e.a_params)


def rotating(problem, shared_angles=False, **more):
    a = problem.attention
    turned = heads(a.head_size, "float32", a.dtype, (a.heads,) * 3, a.batch, a.keys, **more)
    turned = dataclasses.replace(turned, rotary_size=a.head_size, ragged=a.ragged)
    gemm = problem.gemm.with_epilogue(out_dtype="float32")
    may_overflow = a.dtype == "float16" and not shared_angles
    return ProjectedAttention(gemm, a, may_overflow, turned, shared_angles)


def heads(size, dtype, out, counts, batch=3, length=37, **more):
    offsets = tuple(size * sum(counts[:i]) for i in range(len(counts)))
    widths = (size * sum(counts),) * len(counts)
    return PrepareHeads(batch, length, size, dtype, out, counts, widths, offsets, 2, **more)


# Each is a problem, an architecture, and the fields of the config that is wanted.
VARIANTS = [
    (attention(3, 100, 64, "int8", band=CAUSAL, group=2, bias=(1, 4)), 90, WGMMA),
    (
        attention(3, 700, 40, "uint8", "float16", band=(64, 64), zero_points=True, range=True),
        80,
        STREAMED,
    ),
    (attention(4, 333, 256, "float16", band=CAUSAL, group=4, bias=(2, 1)), 75, STREAMED),
    (attention(90, 120, 64, "float16", range=True), 90, WGMMA_FP16 | {"one_chunk": True}),
    (attention(3, 900, 128, "float16", "int8", band=(70, 9), group=2), 90, WGMMA_FP16),
    (
        attention(3, 201, 32, "float16", "float32", bias=(1, 4), empty_rows_zero=True),
        90,
        WGMMA_FP16,
    ),
    (attention(40, 400, 64, "float16", "int8"), 90, TMA),
    (attention(2, 1100, 32, "float16", "uint8", group=2, out_zero=True), 90, TMA),
    (attention(3, 77, 64, "float16", range=True), 90, TMA),
    (attention(30, 196, 64, "float16", "int8", False, grid=(14, 14)), 90, TMA),
    (attention(1, 1088, 64, "float16", masked=False, grid=(17, 64), range=True), 90, TMA),
    (attention(3, 99, 32, "float16", masked=False, grid=(9, 11)), 90, TMA),
    (attention(3, 196, 80, "float16", masked=False, grid=(14, 14)), 80, RESIDENT),
    (attention(2, 160, 48, "float16", masked=False, grid=(5, 32)), 75, STREAMED),
    (rounding_weights(attention(3, 100, 32, "float16", "int8"), "int8"), 90, RESIDENT),
    (rounding_weights(attention(3, 300, 64, "float16"), "uint8"), 75, STREAMED),
    (projected(attention(150, 128, 64, "float16", "int8"), 768), 90, {"teams": 2}),
    (projected(attention(700, 20, 32, "int8"), 384), 90, {"teams": 3}),
    (projected(rounding_weights(attention(5, 50, 64, "int8"), "int8")), 90, {"cluster": 2}),
    (
        projected(attention(9, 90, 32, "float16", range=True), 400, "uint8", a_params=True),
        90,
        {"warpgroups": 2},
    ),
    (projected(attention(5, 50, 64, "float16", "int8", bias=(1, 4))), 90, {"cluster": 2}),
    (
        rotating(projected(attention(90, 41, 32, "int8", band=CAUSAL)), interleaved=True),
        90,
        {"teams": 3},
    ),
    (heads(64, "float16", "int8", (12, 12, 12), rotary_size=64), 90, {}),
    (heads(80, "float32", "float16", (4, 1), norm="rms", rotary_size=40, ragged=True), 80, {}),
    (
        heads(
            24,
            "uint8",
            "uint8",
            (3, 3, 1),
            norm="layer",
            rotary_size=16,
            interleaved=True,
            tables=3,
        ),
        75,
        {},
    ),
    (RelativeScores(3, 4, 128, 64, "int8", 512, (768, 768), (0, 256)), 90, {}),
    (RelativeScores(5, 2, 157, 40, "float16", 157, (80, 96), (0, 16), ragged=True), 75, {}),
]
RAGGED = [
    (attention(150, 128, 64, "int8", "float16", False, ragged=True, range=True), 90, WGMMA),
    (attention(7, 300, 64, "int8", ragged=True, band=(20, 20), bias=(1, 4)), 90, WGMMA),
    (attention(9, 128, 24, "float16", ragged=True, range=True), 86, RESIDENT | {"key_warps": 2}),
    (attention(7, 500, 64, "int8", ragged=True, band=CAUSAL), 80, STREAMED),
    (attention(150, 128, 64, "float16", masked=False, ragged=True, range=True), 90, WGMMA_FP16),
    (attention(7, 500, 64, "float16", ragged=True, band=(64, 64), bias=(1, 4)), 90, WGMMA_FP16),
    (attention(50, 300, 64, "float16", "int8", ragged=True), 90, TMA),
    (attention(7, 1100, 32, "float16", masked=False, ragged=True, range=True), 90, TMA),
    (projected(attention(300, 128, 64, "float16", "int8", ragged=True)), 90, {"teams": 2}),
    (
        projected(attention(500, 60, 32, "float16", "int8", False, ragged=True), row_scales=True),
        90,
        {"teams": 3},
    ),
    (
        rotating(projected(attention(60, 128, 64, "float16", "int8", ragged=True, band=(20, 9)))),
        90,
        {"teams": 2},
    ),
    (
        rotating(projected(attention(70, 128, 64, "float16", "int8", ragged=True)), True),
        90,
        {"teams": 2},
    ),
    (projected(attention(7, 128, 32, "int8", ragged=True)), 90, {"cluster": 2}),
]


def ragged_operands(problem, rng):
    """Tokens with holes among them, an empty sequence, a full one, and garbage after the last."""
    operands, problem = problem.sample(rng), getattr(problem, "attention", problem)
    real = rng.random((problem.batch, problem.keys)) < rng.random((problem.batch, 1))
    real[2], real[3], real[-1] = False, True, False
    places = np.flatnonzero(real)
    operands["starts"] = np.cumsum([0, *real.sum(1)]).astype("int32")
    if "places" in operands:
        operands["places"][:] = 2**31 - 1
        operands["places"][: len(places)] = places
    if "live" in operands:
        operands["live"] = operands["starts"][-1:]
    for name in operands.keys() & {"q", "k", "v", "a", "a_scales"}:
        rows = operands[name].reshape(real.size, -1)
        rows[len(places) :] = np.nan if rows.dtype.kind == "f" else 127
    return operands
