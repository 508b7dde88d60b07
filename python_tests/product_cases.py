"""Kernel cases for float products, gates, and the pipelines of the mma.sync kernel."""

from dataclasses import replace

from tvm_int8cuda.problems import Conv2d, Epilogue, Gemm, Window

HALF = {"a_dtype": "float16", "b_dtype": "float16"}
SINGLE = {"a_dtype": "float32", "b_dtype": "float32"}
SWIGLU = Epilogue("int8", steps=("swish",), gate=(1, 1))
# As a file has it that quantizes the results of both products.
ROUNDED = ("clip", "round", "scale")
GEGLU = Epilogue(
    "float16",
    a_params=True,
    steps=(*ROUNDED, "bias", "gelu", "bias", *ROUNDED, "relu"),
    range=True,
    gate=(5, 9),
)


def _floats(case):
    up = Epilogue("int8", steps=("gelu", "gain"))
    down = Epilogue("float16", steps=("residual",), residual_dtype="float16", ragged=True)
    plain, same = Epilogue("float32"), Window((3, 3), padding=(1, 1, 1, 1))
    large = Gemm(2600, 1088, 200, constant_b=True, epilogue=up, **HALF)
    yield case("cutlass", large, tile_m=128, tile_n=128, ping_pong=True, multicast=2)
    yield case("cutlass", replace(large, epilogue=down), tile_m=128, tile_n=256, multicast=1)
    yield case("cutlass", Gemm(130, 96, 768, epilogue=plain, **HALF), tile_n=32, split=3)
    line = Window((1, 3), (1, 2), padding=(0, 1, 0, 1))
    for problem in (
        Gemm(67, 37, 24, batch=3, epilogue=plain, **HALF),
        Conv2d(2, 9, 11, 72, 37, same, constant_b=True, epilogue=plain, **HALF),
        Conv2d(2, 1, 40001, 40, 37, line, constant_b=True, epilogue=plain, **HALF),
    ):
        yield case("cutlass", problem, kind="wgmma", tile_n=32, split=1)
    yield case("cutlass", large, 89, tile_m=128, tile_n=96, depth=64)
    yield case(
        "cutlass", Gemm(67, 37, 45, 3, "a", epilogue=plain, **HALF), 75, tile_m=32, tile_n=32
    )
    stem = Conv2d(2, 1, 40001, 3, 32, line, epilogue=plain, **HALF)
    yield case("cutlass", stem, padded_channels=8, tile_m=64, tile_n=32)
    yield case("cutlass", Gemm(300, 200, 1000, epilogue=plain, **SINGLE), tile_m=128, tile_n=64)
    yield case("cutlass", Conv2d(2, 9, 11, 5, 7, same, epilogue=plain, **SINGLE), 75, tile_m=32)


def _gates(case):
    gated = Gemm(2600, 1152, 400, constant_b=True, epilogue=SWIGLU)
    yield case("cutlass", gated, tile_m=128, tile_n=128, ping_pong=True, multicast=2)
    yield case("cutlass", replace(gated, n=74), 86, tile_m=64, tile_n=32)
    yield case("cutlass", replace(gated, a_dtype="uint8", epilogue=GEGLU), kind="wgmma", tile_n=96)
    per_token = replace(SWIGLU, row_scales=True, out_scales=True, ragged=True)
    yield case("cutlass", replace(gated, n=768, epilogue=per_token), ping_pong=True)
    bilinear = Epilogue("float32", gate=(0, 0))
    yield case("cutlass", replace(gated, m=130, epilogue=bilinear, **HALF), kind="wgmma", tile_n=64)


def _pipelines(case):
    """With a range there are more tiles than blocks."""
    ranged = Gemm(9000, 1600, 208, epilogue=Epilogue("float16", range=True))
    yield case("cutlass", ranged, 89, tile_m=128, tile_n=192, depth=128)
    yield case("cutlass", ranged, 75, tile_m=128, tile_n=96, depth=64)


def _mixed_residuals(case):
    of_bytes = Epilogue("float16", offset=True, residual_dtype="int8", mixed_residual=True)
    down = Gemm(2600, 416, 400, a_dtype="uint8", constant_b=True, epilogue=of_bytes)
    yield case("cutlass", down, tile_m=128, tile_n=128, ping_pong=True, multicast=2)
    yield case("cutlass", replace(down, m=130, k=1536), tile_n=32, split=3)
    yield case("cutlass", down, 89, tile_m=128, tile_n=128)
    of_halves = {"residual_dtype": "float16", "out_dtype": "float32", "ragged": True}
    yield case("cutlass", down.with_epilogue(**of_halves), 75, tile_m=64, tile_n=64)
    yield case("cutlass", down.with_epilogue(**of_halves), tile_m=128, tile_n=256, multicast=1)


def _stationary(case):
    gains = Epilogue("uint8", steps=("gelu", "gain"), out_zero=True, ragged=True)
    up = Gemm(5000, 1664, 400, constant_b=True, epilogue=gains)
    yield case("cutlass", up, stationary=True, tile_n=96, consumers=3)
    yield case("cutlass", replace(up, epilogue=Epilogue(), k=1040), stationary=True, tile_n=128)
    yield case("cutlass", replace(up, m=300), 89)


def product_cases(case):
    return [
        *_stationary(case),
        *_floats(case),
        *_gates(case),
        *_pipelines(case),
        *_mixed_residuals(case),
    ]
