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
  template <bool kPrecise>
  __device__ static float apply(float v, float x, float y, float operand) {{
    return {STEPS[name].cuda};
  }}
}};
"""
        for name in dict.fromkeys(names)
    )


def config_struct(types: Mapping[str, str], values: Mapping[str, int | bool]) -> str:
    lines = [f"  using {name} = {value};" for name, value in types.items()]
    for name, value in values.items():
        c_type = "bool" if isinstance(value, bool) else "int"
        lines.append(f"  static constexpr {c_type} k{name} = {str(value).lower()};")
    return "\n".join(["namespace {", "struct Config {", *lines, "};", "}"])


def _epilogue_type(e: Epilogue) -> str:
    flags = (e.offset or e.a_params, e.b_zero, e.out_zero, e.range, e.table)
    arguments = [
        C_TYPES[e.out_dtype],
        C_TYPES[e.residual_dtype or "float32"],
        *(str(flag).lower() for flag in flags),
        *(f"{step}_step" for step in e.steps),
    ]
    return f"int8cuda::Epilogue<{', '.join(arguments)}>"


def product_struct(epilogue: Epilogue, types: Mapping[str, str], values: Mapping[str, int]) -> str:
    """A config struct with the type Epilogue."""
    types = {**types, "Epilogue": _epilogue_type(epilogue)}
    return step_structs(epilogue.steps) + config_struct(types, values)


def wgmma_atom(columns: int, a_dtype: str, b_dtype: str, a_in_registers: bool = False) -> str:
    signs = "".join("S8" if dtype == "int8" else "U8" for dtype in (a_dtype, b_dtype))
    return f"cute::SM90::GMMA::MMA_64x{columns}x32_S32{signs}_{'R' if a_in_registers else 'S'}S_TN"
