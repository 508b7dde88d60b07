"""Single operators on every type that ONNX allows them, with the values at its edges."""

import numpy as np
from onnx import helper

from python_tests.generator.drawing import LAST

FLOATS = ("float16", "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
NUMBERS = (*FLOATS, *SIGNED, "uint8", "uint16")
SUMMED = ("float16", "float32", "float64", "int32", "int64")
SHAPE = ["batch", "length", 3]


def _operand(b, dtype, shape=SHAPE, edges=(), nonzero=False):
    """Small multiples of a half, so that sums are exact and ties are common."""

    def draw(rng, sizes):
        low, high = {"bool": (0, 2), "uint8": (0, 10), "uint16": (0, 10)}.get(dtype, (-9, 10))
        values = rng.integers(low, high, sizes)
        values = np.where(values == 0, 1 if nonzero else 0, values) / (2 if dtype in FLOATS else 1)
        if edges and dtype in FLOATS:
            values = np.where(rng.random(sizes) < 0.2, rng.choice(edges, sizes), values)
        return values.astype(dtype)

    return b.free_input(shape, draw)


def unary(b):
    op = b.option(
        *("Abs", "Neg", "Sign", "Relu", "Round", "Floor", "Ceil"),
        *("Exp", "Log", "Sqrt", "Sin", "Cos"),
        *("Tanh", "Sigmoid", "Erf", "Gelu", "Reciprocal", "IsNaN", "HardSwish"),
    )
    types = {"Abs": NUMBERS, "Sign": NUMBERS, "Neg": (*FLOATS, *SIGNED), "Relu": (*FLOATS, "int8")}
    edges = {"IsNaN": (np.nan,), "Gelu": (), "HardSwish": ()}.get(op, (np.inf, -np.inf, 100))
    return getattr(b, op)(_operand(b, b.option(*types.get(op, FLOATS)), edges=edges))


def binary(b):
    op = b.option("Add", "Sub", "Mul", "Div", "Max", "Min", "Less", "GreaterOrEqual", "Equal")
    dtype = b.option(*NUMBERS, "bool") if op == "Equal" else b.option(*NUMBERS)
    other = _operand(b, dtype, b.pick(SHAPE, [3], ["length", 1]), (np.inf,), nonzero=op == "Div")
    return getattr(b, op)(_operand(b, dtype), other)


def modulo(b):
    dtype = b.option(*NUMBERS)
    divisor = _operand(b, dtype, edges=(np.inf, -np.inf), nonzero=True)
    return b.Mod(_operand(b, dtype), divisor, fmod=1 if dtype in FLOATS else b.pick(0, 1))


def power(b):
    dtype = b.option(*SUMMED)
    return b.Pow(_operand(b, dtype), np.asarray(b.pick(0, 1, 2, 3), dtype))


def cast(b):
    source, target = b.option(*NUMBERS, "bool"), b.option(*NUMBERS, "bool")
    x = _operand(b, source)
    x = b.Abs(x) if source in FLOATS and target[0] == "u" else x  # else the result is undefined
    return b.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))


def reduction(b):
    op = b.option("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ArgMax")
    compares = op in ("ReduceMax", "ReduceMin", "ArgMax")
    dtype = b.option(*SUMMED, "int8", "uint8") if compares else b.option(*SUMMED)
    x, keep = _operand(b, dtype, edges=(-np.inf,) if compares else ()), b.pick(0, 1)
    if op == "ArgMax":
        return b.ArgMax(x, axis=b.pick(0, 1, 2), keepdims=keep)
    if op == "ReduceSum" or (compares and dtype in FLOATS):
        x = b.pick(x, b.Slice(x, [1], [LAST], [1]))  # which may leave nothing
    return getattr(b, op)(x, b.pick([1], [2], [0, 1], [0, 2], [0, 1, 2]), keepdims=keep)


def running_sum(b):
    x = _operand(b, b.option(*SUMMED[1:]), edges=(np.inf,))
    return b.CumSum(x, np.int64(b.pick(0, 1, -1)), exclusive=b.pick(0, 1), reverse=b.pick(0, 1))


def rearranged(b):
    dtype = b.option(*NUMBERS, "bool")
    x, indices = _operand(b, dtype), b.free_input([2, 2], lambda rng, s: rng.integers(-3, 3, s))
    ways = {
        "Transpose": lambda: b.Transpose(x, perm=b.rng.permutation(3).tolist()),
        "Tile": lambda: b.Tile(x, b.pick([1, 2, 1], [2, 1, 3], [1, 0, 1])),
        "Gather": lambda: b.Gather(x, b.pick(indices, [2, 0], -1), axis=2),
        "last token": lambda: b.Gather(x, b.Sub(b.Gather(b.Shape(x), 1), 1), axis=1),
        "Trilu": lambda: b.Trilu(x, np.int64(b.pick(0, -1)), upper=b.pick(0, 1)),
        "Where": lambda: b.Where(_operand(b, "bool", ["length", 1]), x, _operand(b, dtype, [3])),
        "Pad": lambda: b.Pad(
            x, [0, 1, 0, 1, 0, 2], b.pick(np.ones((), dtype), _operand(b, dtype, []))
        ),
        "Concat": lambda: b.Concat(x, _operand(b, dtype, ["batch/2", "length/2", 2]), x, axis=2),
        "Flatten": lambda: b.Flatten(b.Pad(x, [0, 1, 0, 0, 0, 0]), axis=b.pick(0, 1, 2)),
        "Shape": lambda: b.Shape(b.Slice(x, [1], [-1], [1], [2])),
    }
    return ways[b.option(*ways)]()


def integer_product(b):
    """With zero points of every shape that broadcasts."""
    k, n, rows = b.pick(5, 16), b.pick(1, 16), b.pick(1, 16)
    left, right = b.pick("int8", "uint8"), b.pick("int8", "uint8")
    a = b.free_input(["batch", rows, k], lambda rng, s: rng.integers(0, 256, s).astype(left))
    a_zero = b.bytes(b.pick((), (rows, 1), (1, rows, 1), (rows, k), (1, k)), left)
    b_zero = b.bytes(b.pick((), (n,), (1, n), (k, n)), right)
    b.choices.append(f"{a_zero.shape} {b_zero.shape}")
    return b.MatMulInteger(a, b.bytes((k, n), right), a_zero, b_zero)


def quantizer(b):
    dtype, zero = b.option("float32", "float16"), b.option("int8", "uint8", "int16", "uint16")
    scale, zero = np.asarray(b.pick(1, [0.25, 1, 2]), dtype), np.asarray(3, zero)
    zero = np.broadcast_to(zero, scale.shape)
    values = b.QuantizeLinear(_operand(b, dtype, edges=(-4000, 4000)), scale, zero, axis=2)
    return b.pick(values, b.DequantizeLinear(values, scale, zero, axis=2))


def operator(b):
    b.is_exact = True
    kinds = unary, unary, binary, modulo, power, cast, reduction, reduction, running_sum, rearranged
    return [b.choose(*kinds, rearranged, integer_product, quantizer)(b)]
