"""Kernel cases for depthwise, grouped and joined convolutions, and for filters that stay resident."""

from dataclasses import replace

from tvm_int8cuda.problems import (
    Conv2d,
    Copy,
    DepthwiseConv2d,
    Epilogue,
    GroupedConv2d,
    JoinedConv2d,
    Part,
    QuantizePixels,
    Window,
)

POINT, SAME = Window((1, 1)), Window((3, 3), padding=(1, 1, 1, 1))
HALVING = Window((3, 3), (2, 2), padding=(0, 0, 1, 1))
RELU = Epilogue("int8", steps=("relu",))
DYNAMIC = Epilogue("float16", a_params=True, b_zero=True, steps=("hard_swish",), range=True)
# The second layer of a YOLO bottleneck, whose sum goes to the next one and to a Concat.
BOTTLENECK = Epilogue(
    "int8",
    steps=("clip", "lookup", "residual"),
    residual_dtype="int8",
    residual_part=Part(32, 48, 96),
    copy=Copy("uint8", of_bytes=True, zero=True),
)
TWICE = Epilogue("float16", steps=("prelu",), copy=Copy("int8"))


def _depthwise(case):
    def problem(height, width, channels, window, **more):
        return DepthwiseConv2d(
            3, height, width, channels, channels, window, constant_b=True, **more
        )

    shortcut = Epilogue("uint8", True, steps=("residual",), residual_dtype="int8", out_zero=True)
    yield case(None, problem(30, 27, 72, SAME, epilogue=RELU), tile_y=4, tile_x=4)
    yield case(None, problem(14, 15, 32, HALVING, pad_value=-7), 75, tile_y=2, tile_x=4)
    five, seven = Window((5, 5), (2, 2), padding=(2,) * 4), Window((7, 7), padding=(3,) * 4)
    unsigned = {"a_dtype": "uint8", "pad_value": 131}
    yield case(None, problem(13, 9, 40, five, epilogue=shortcut, **unsigned), tile_y=2, tile_x=2)
    yield case(None, problem(7, 16, 96, seven, epilogue=TWICE), tile_y=2, tile_x=7)
    yield case(None, problem(150, 131, 64, SAME, a_dtype="uint8", epilogue=DYNAMIC), tile_y=1)
    yield case(None, problem(11, 19, 7, Window((2, 6), (3, 2), (2, 3), (1, 0, 2, 4))), tile_x=2)
    yield case(None, problem(1, 200, 10, Window((1, 31), padding=(0, 15, 0, 15)), epilogue=TWICE))


def _resident(case):
    def held(height, width, channels, filters, window, arch=90, wanted=(), **more):
        problem = Conv2d(3, height, width, channels, filters, window, constant_b=True, **more)
        return case("cutlass", problem, arch, kind="resident", **dict(wanted))

    yield held(150, 131, 24, 144, POINT, epilogue=RELU)
    yield held(9, 7, 148, 37, POINT, wanted={"chunk": 16})
    yield held(150, 131, 32, 32, SAME, wanted={"fragments": 4}, epilogue=BOTTLENECK)
    yield held(37, 20, 48, 80, HALVING, wanted={"fragments": 2}, pad_value=-9, epilogue=TWICE)
    yield held(99, 70, 16, 64, SAME, wanted={"fragments": 1}, a_dtype="uint8", epilogue=DYNAMIC)
    yield held(11, 19, 20, 48, Window((2, 5), padding=(1, 0, 2, 4)), 75, pad_value=5)


def _groups(case):
    grouped = GroupedConv2d(2, 13, 10, 96, 144, HALVING, 3, constant_b=True, groups=3)
    yield case("cutlass", grouped, kind="resident")
    yield case("cutlass", grouped, kind="mma")
    line = Window((1, 9), dilation=(1, 2), padding=(0, 8, 0, 8))
    halves = {"a_dtype": "float16", "b_dtype": "float16", "epilogue": Epilogue("float32")}
    yield case("cutlass", GroupedConv2d(2, 1, 150, 80, 128, line, groups=2, **halves), 80)


def _parts(case):
    parts = Part(160, 16, 176), Part(32, 0, 32), Part(80, 80, 160)
    joined = JoinedConv2d(3, 19, 14, 272, 32, POINT, constant_b=True, parts=parts)
    thin = replace(joined, channels=48, parts=(Part(32, 32, 64), Part(16, 0, 16)), window=SAME)
    for problem in (joined, replace(thin, epilogue=BOTTLENECK)):
        yield case("cutlass", problem, kind="resident")
        yield case("cutlass", problem, kind="wgmma", tile_n=32)
    yield case("cutlass", replace(joined, window=HALVING, epilogue=TWICE), kind="wgmma")


def _shortcuts(case):
    """Many tiles for each block: with the same columns each time, and with others."""
    for step, filters in (("as_int8", 256), ("as_uint8", 640)):
        shortcut = Epilogue("int8", steps=(step, "residual", "relu"), residual_dtype="int8")
        problem = Conv2d(3, 90, 71, 64, filters, POINT, constant_b=True, epilogue=shortcut)
        yield case("cutlass", problem, tile_m=128, tile_n=128, ping_pong=True, multicast=1)


def _first_layers(case):
    yield case(None, QuantizePixels(3, 37, 150, 3, "int8", (3, 2, 1, 4)))
    yield case(None, QuantizePixels(2, 5, 9, 1, "uint8", (0, 0, 0, 0)), 75)
    staged = Conv2d(3, 41, 37, 4, 48, Window((7, 7), (2, 2)), constant_b=True, epilogue=RELU)
    yield case("cutlass", staged, kind="direct")


def convolution_cases(case):
    kinds = _depthwise, _resident, _groups, _parts, _shortcuts, _first_layers
    return [each for kind in kinds for each in kind(case)]
