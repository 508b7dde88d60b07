"""GEMMs with a norm or with attention's heads inside, for the list in kernel_cases.py."""

from python_tests.attention_cases import heads
from tvm_int8cuda.problems import Epilogue, Gemm, HeadedGemm, Norm, NormedGemm, Term


def _norms(case):
    def normed(m, n, k, epilogue, out=None, quantized=None, opens_board=True, **more):
        norm = Norm(m, n, (Term("float32", m),), out, quantized, ragged=epilogue.ragged, **more)
        return NormedGemm(Gemm(m, n, k, constant_b=True, epilogue=epilogue), norm, opens_board)

    def added(dtype, **more):
        return Epilogue("float32", steps=("residual",), residual_dtype=dtype, **more)

    static = added("int8")
    yield case(None, normed(7001, 768, 400, static, None, "int8"), tile_m=128, ping_pong=True)
    yield case(None, normed(7001, 768, 144, static, None, "uint8", out_zero=True), multicast=2)
    yield case(None, normed(130, 768, 1536, static, "float32", opens_board=False), split=4)
    yield case(None, normed(1, 96, 48, Epilogue("float32"), "float16", "int8"), tile_n=32)
    dynamic = added("float16", a_params=True, ragged=True)
    yield case(None, normed(5000, 384, 384, dynamic, "float16", range=True), occupancy=2)
    by_token = {"smoothed": True, "row_scales": True}
    grouped = added("float16", group_scales=True, ragged=True)
    yield case(None, normed(5000, 768, 384, grouped, "float16", "int8", **by_token), consumers=2)
    pre_norm = {"centres": False, "sum_dtype": "float32"}
    yield case(None, normed(3000, 1024, 256, added("float32"), None, "int8", **pre_norm))


def _heads(case):
    def headed(size, out, counts, batch=47, **more):
        tail = heads(size, "float32", out, counts, batch, 77, **more)
        epilogue = Epilogue("float32", ragged=tail.ragged)
        gemm = Gemm(batch * 77, size * sum(counts), 208, constant_b=True, epilogue=epilogue)
        return HeadedGemm(gemm, tail)

    large = {"tile_m": 128, "tile_n": 128, "ping_pong": True}
    yield case(None, headed(64, "int8", (12, 12, 12), rotary_size=64), **large, multicast=2)
    normed = headed(128, "uint8", (8, 4, 4), rotary_size=128, norm="rms", ragged=True)
    yield case(None, normed, **large)
    turned = {"rotary_size": 32, "interleaved": True, "tables": 2}
    yield case(None, headed(32, "float16", (4, 2), 2, **turned, norm="layer"), tile_n=64)
    yield case(None, headed(64, "float16", (3, 3, 3), rotary_size=64), tile_n=192)


def tail_cases(case):
    return [*_norms(case), *_heads(case)]
