"""How CUDA spells a Program's types and elementwise lines."""

# Narrow integers are held in an int, and halves in a float.
REGISTERS = {
    "bool": "bool", "float16": "float", "float32": "float", "int64": "int64_t",
    **dict.fromkeys(("int8", "uint8", "int16", "uint16", "int32"), "int"),
}  # fmt: skip
STORED = {"bool": "bool", "float16": "__half", "float32": "float"} | {
    dtype: f"{dtype}_t" for dtype in REGISTERS if "int" in dtype
}

# Of the arguments x, y and z. scalars.cuh has the functions that CUDA lacks.
CUDA = {
    "add": "x + y",
    "subtract": "x - y",
    "multiply": "multiply(x, y)",
    "divide": "x / y",
    "floor_mod": "floor_mod(x, y)",
    "power": "powf(x, y)",
    "maximum": "Max::apply(x, y)",
    "minimum": "Min::apply(x, y)",
    "where": "x ? y : z",
    "equal": "x == y",
    "less": "x < y",
    "less_equal": "x <= y",
    "logical_and": "x && y",
    "logical_or": "x || y",
    "logical_not": "!x",
    "isnan": "x != x",
    "negative": "-x",
    "abs": "abs(x)",
    "sign": "x > 0 ? 1 : x < 0 ? -1 : x",
    "relu": "Max::apply(x, decltype(x){})",
    "sigmoid": "__fdividef(1.0f, 1.0f + __expf(-x))",
    "exp": "__expf(x)",
    "gelu": "0.5f * x * (1.0f + erff(x * 0.70710678f))",
    "gelu_tanh": "0.5f * x * (1.0f + tanhf(x * fmaf(0.035677408f, x * x, 0.79788456f)))",
    "round": "rintf(x)",
    **{op: f"{op}f(x)" for op in ("sqrt", "log", "tanh", "sin", "cos", "floor", "ceil", "erf")},
    "cast": "x",
    "quotient": "quotient(x, y, z)",
    "steps": "__fadd_rn(x, kRounder) - (kRounder - y)",
    "round_to_half": "round_to_half(x)",
}
