"""GEMMs with a norm or with attention's heads inside, for the list in kernel_cases.py."""

from python_tests.attention_cases import heads
from tvm_int8cuda.problems import Epilogue, Gemm, HeadedGemm, Norm, NormedGemm, Term


def _norms(case):
    def normed(m, n, k, residual, out="int8", opens_board=True, ragged=False, **more):
        mixed = more.pop("mixed", False)
        steps = ("residual",) * bool(residual and not mixed)
        epilogue = Epilogue(
            "float32", steps=steps, residual_dtype=residual, ragged=ragged, mixed_residual=mixed
        )
        norm = Norm(m, n, (Term("float32", m),), None, out, ragged=ragged, **more)
        return NormedGemm(Gemm(m, n, k, constant_b=True, epilogue=epilogue), norm, opens_board)

    large = {"tile_m": 128, "tile_n": 128, "ping_pong": True, "multicast": 2}
    yield case(None, normed(7001, 768, 400, "int8"), **large)
    shifted = normed(7001, 768, 144, "uint8", "uint8", ragged=True, out_zero=True)
    yield case(None, shifted, tile_m=128, tile_n=192)
    yield case(None, normed(130, 768, 1536, "int8", opens_board=False), split=4)
    yield case(None, normed(1, 96, 48, None), tile_n=32)
    yield case(None, normed(5000, 384, 384, "float16", centres=False), occupancy=2)
    yield case(None, normed(7001, 768, 400, "int8", mixed=True, ragged=True), **large)
    yield case(None, normed(3001, 384, 400, "float16", sum_dtype="float16"), tile_m=128, tile_n=96)
    held = {"stationary": True, "tile_n": 192, "row_cluster": False}
    yield case(None, normed(9001, 768, 400, "int8"), **held)
    clustered = {"tile_m": 64, "tile_n": 192, "row_cluster": True, "stationary": False}
    yield case(None, normed(30001, 384, 144, "int8", mixed=True, ragged=True), **clustered)
    # No GPU holds these blocks all at once, so it takes two passes.
    yield case(None, normed(1500, 768, 1536, "int8"), tile_n=32, split=4)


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
