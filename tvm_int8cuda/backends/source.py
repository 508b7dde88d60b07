"""The few lines of C++ that are generated around a kernel's template."""

from collections.abc import Iterable, Mapping

from ..problems import Epilogue, Problem
from ..problems.steps import STEPS

C_TYPES = {
    "int8": "int8_t", "uint8": "uint8_t", "int32": "int32_t", "int64": "int64_t",
    "float16": "__half", "float32": "float", None: "void",
}  # fmt: skip


def arguments_struct(problem: Problem) -> str:
    """The only place that knows the order of a launcher's tensors and sizes."""
    values = [f"tensors[{i}]" for i in range(len(problem.slots))]
    values += [f"sizes[{i}]" for i in range(len(problem.sizes))]
    return f"""#include <cstdint>
namespace int8cuda {{
namespace {{
struct Arguments {{
  void {", ".join(f"*{slot}" for slot in problem.slots)};
  int64_t {", ".join(problem.sizes)};
  static Arguments from(void* const* tensors, const int64_t* sizes) {{
    return {{{", ".join(values)}}};
  }}
}};
}}
}}
"""


def step_structs(names: Iterable[str]) -> str:
    return "".join(
        f"""struct {name}_step {{
  static constexpr Operand kOperand = Operand::{STEPS[name].operand or "none"};
  using Byte = {C_TYPES[STEPS[name].byte]};
  template <bool kPrecise>
  __device__ static float apply(float v, float x, float y, float operand) {{
    return {STEPS[name].cuda};
  }}
}};
"""
        for name in dict.fromkeys(names)
    )


def config_struct(
    types: Mapping[str, str], values: Mapping[str, int | bool], struct: str = "Config"
) -> str:
    lines = [f"  using {name} = {value};" for name, value in types.items()]
    for name, value in values.items():
        c_type = "bool" if isinstance(value, bool) else "int"
        lines.append(f"  static constexpr {c_type} k{name} = {str(value).lower()};")
    return "\n".join(["namespace {", f"struct {struct} {{", *lines, "};", "}"])


def _folds_gelu(e: Epilogue) -> bool:
    """See folded_gelu() in include/gelu.cuh. An fp32 output gets the exact form."""
    alone = e.steps in (("gelu",), ("gelu", "gain")) and not (e.gate or e.mixed_residual)
    return alone and e.out_dtype != "float32"


def product_struct(
    e: Epilogue, types: Mapping[str, str], values: Mapping[str, int], float_sums: bool = False
) -> str:
    """A config struct with the type Epilogue."""
    traits = config_struct(
        {
            "Out": C_TYPES[e.out_dtype],
            "Residual": C_TYPES[e.residual_dtype or "float32"],
            "Copy": C_TYPES[e.copy.dtype if e.copy else None],
        },
        {
            "Offset": e.offset or e.a_params,
            "RowTerm": e.b_zero,
            "OutZero": e.out_zero,
            "Range": e.range,
            "Table": e.table,
            "RowScales": e.row_scales,
            "GroupScales": e.group_scales,
            "OutScales": e.out_scales,
            "Ragged": e.ragged,
            "CopyOfBytes": bool(e.copy and e.copy.of_bytes),
            "CopyZero": bool(e.copy and e.copy.zero),
            "ResidualFirst": e.residual_part.first if e.residual_part else 0,
            "ResidualWidth": e.residual_part.width if e.residual_part else 0,
            "MixedResidual": e.mixed_residual,
            "FoldsGelu": _folds_gelu(e),
            "FloatSums": float_sums or e.group_scales,
            "ColumnsPerOutput": e.columns_per_output,
            **dict(zip(("FirstOddStep", "FirstPairStep"), e.gate or (0, 0), strict=True)),
        },
        "Traits",
    )
    arguments = ", ".join(["Traits", *(f"{step}_step" for step in e.steps)])
    config = config_struct({**types, "Epilogue": f"int8cuda::Epilogue<{arguments}>"}, values)
    return f"{step_structs(e.steps)}{traits}\n{config}"


def wgmma_atom(columns: int, a_dtype: str, b_dtype: str, a_in_registers: bool = False) -> str:
    if a_dtype == "float16":
        k_major = "cute::SM90::GMMA::Major::K"
        return f"cute::SM90::GMMA::MMA_64x{columns}x16_F32F16F16_SS<{k_major}, {k_major}>"
    signs = "".join("S8" if dtype == "int8" else "U8" for dtype in (a_dtype, b_dtype))
    return f"cute::SM90::GMMA::MMA_64x{columns}x32_S32{signs}_{'R' if a_in_registers else 'S'}S_TN"
