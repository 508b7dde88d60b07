"""Int8 GEMMs on cuBLASLt."""

from dataclasses import dataclass

from ...problems import Epilogue, Gemm, Product
from ...support import dims
from ...support.gpu import Gpu
from ...toolchain.libraries import find_library, missing_library
from ..base import Backend, Config, Kernel, alignment, plain_int8_refusal, workspace_bytes
from ..source import product_struct

LIBRARY_WORKSPACE = 4 << 20
# Per-channel scale and bias to int8, with or without ReLU, is all that cuBLASLt fuses for int8.
_FUSED = (Epilogue("int8"), Epilogue("int8", steps=("relu",)))


@dataclass(frozen=True)
class Algorithm(Config):
    kind = "cublaslt"

    rank: int = 0  # in cuBLASLt's own order of preference
    fused: bool = False  # otherwise the epilogue is one following kernel


class Cublas(Backend[Gemm, Algorithm]):
    name = "cublas"
    takes = (Product,)
    config_kinds = (Algorithm,)

    def refusal(self, problem: Product, gpu: Gpu) -> str | None:
        if reason := plain_int8_refusal(problem):
            return reason
        if not isinstance(problem, Gemm):
            return "it has no convolutions"
        if not gpu.has_int8_tensor_cores:
            return f"cuBLASLt 13 does not run on {gpu.name}"
        if problem.epilogue.group_scales or problem.epilogue.out_scales:
            return "it has no scales for groups of columns"
        if min(alignment(problem.n), alignment(problem.k)) < 4:
            return "N and K must be multiples of 4"
        return None if find_library("cublas").include else missing_library("cublas")

    def configs(self, problem: Gemm, gpu: Gpu, typical: Gemm) -> list[Algorithm]:
        can_fuse = (
            problem.epilogue in _FUSED
            and problem.a_dtype == problem.b_dtype == "int8"
            and problem.batch == 1
            and alignment(problem.n) == alignment(problem.k) == 16
        )
        modes = (True, False) if can_fuse else (False,)
        return [Algorithm(rank, fused) for fused in modes for rank in range(3)]

    def kernel(self, problem: Gemm, config: Algorithm, gpu: Gpu) -> Kernel:
        shift_a, shift_b = problem.a_dtype == "uint8", problem.b_dtype == "uint8"
        needs_pass = not config.fused and (shift_a or shift_b or problem.epilogue != Epilogue())
        a_rows, b_rows = (dims.product(shape[:2]) for shape in problem.operand_shapes)
        buffers = [
            LIBRARY_WORKSPACE,
            4 * problem.batch * problem.m * problem.n if needs_pass else 0,
            *((a_rows * problem.k, 4 * b_rows) if shift_a else ()),
            *((b_rows * problem.k, 4 * a_rows) if shift_b else ()),
        ]
        values = {
            "Rank": config.rank,
            "Fused": config.fused,
            "Relu": "relu" in problem.epilogue.steps,
            "Pass": needs_pass,
            "ShiftA": shift_a,
            "ShiftB": shift_b,
        }
        return Kernel(
            problem,
            "cublas/gemm_cublas.cuh",
            "gemm_cublas<Config>",
            product_struct(problem.epilogue, {}, values),
            workspace_bytes(buffers),
            libraries=("cublas",),
            recordable=False,
            prepares=shift_a or shift_b,
            finishes=needs_pass,
        )
