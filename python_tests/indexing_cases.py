"""The cases of backends/indexing/, for kernel_cases.py."""

from tvm_int8cuda.problems import NonZero, RoiAlign, SampleGrid, Scatter, Suppress, TopK


def indexing_cases(case):
    yield case(None, TopK(3, 8400, 300, "float32"))
    yield case(None, TopK(700, 9, 9, "float16", smallest=True))
    yield case(None, TopK(2, 5000, 4100, "int64", smallest=True))
    yield case(None, TopK(5, 1024, 1, "uint8"))
    yield case(None, TopK(5, 3000, 77, "int8"), threads=128)
    yield case(None, TopK(2, 300, 200, "float64"))
    yield case(None, Suppress(2, 3, 8400, 300))
    yield case(None, Suppress(1, 2, 4000, 4000, centred=True), threads=256)
    yield case(None, Suppress(3, 4, 40, 5), threads=32)
    for length in (1, 8192, 100_001):
        yield case(None, NonZero(length))
    for dtype, reduction in (
        ("float32", "add"),
        ("float32", "max"),
        ("float64", "min"),
        ("float32", "mul"),
        ("int32", "max"),
        ("int64", "min"),
        ("int64", "add"),
        ("int32", "mul"),
    ):
        yield case(None, Scatter(300, 7, 900, dtype, reduction))
    yield case(None, SampleGrid(2, 500, 3, 32, 333, 100, 13, 29))
    yield case(None, SampleGrid(2, 500, 3, 32, 333, 0, 25, 20, border=True, dtype="float16"))
    yield case(None, SampleGrid(3, 7, 1, 3, 70, 0, 1, 7, aligned=True))
    yield case(None, RoiAlign(2, 20, 31, 8, 30, (7, 5)))
    yield case(None, RoiAlign(2, 20, 31, 3, 30, (2, 3), 2, widens=True))
    yield case(None, RoiAlign(1, 9, 12, 6, 30, (3, 3), takes_max=True))
