"""TVM 0.19's tensor-core schedules as AutoTVM tasks of ours, with a space that is safe for bytes."""

import functools
from typing import Any

from tvm import autotvm, te, topi
from tvm.topi.utils import get_const_tuple

from ...backends.tir.configs import FRAGMENTS
from ...support.names import NAME

# TVM pads a row in shared memory by 8 elements. WMMA needs multiples of 16 bytes, so with bytes such a
# kernel faults, and takes AutoTVM's runner down with it.
ROW_PADDINGS = [0, 16]
STATIC_SHARED_BYTES = 48 * 1024


def _is_sound(op: str, m: int, n: int, k: int, entities: dict[str, Any]) -> bool:
    knobs = {name: entity.val for name, entity in entities.items()}
    if op == "batch_matmul" and knobs["block_row_warps"] != knobs["block_col_warps"]:
        return False  # TVM binds the two to one thread axis, and fails to lower
    rows = knobs["wmma_m"] * knobs["warp_row_tiles"] * knobs["block_row_warps"]
    columns = dict(FRAGMENTS)[knobs["wmma_m"]] * knobs["warp_col_tiles"] * knobs["block_col_warps"]
    depth = 16 * knobs["chunk"]
    shared = (rows + columns) * (depth + knobs["offset"]) + 4 * rows * (columns + knobs["offsetCS"])
    # The schedule has no bounds checks inside a tile, and AutoTVM checks no results.
    return shared <= STATIC_SHARED_BYTES and not (m % rows or n % columns or k % depth)


def _template(op: str) -> tuple[Any, Any]:
    # Without their decorators, which tie them to TVM's own task.
    compute = getattr(topi.cuda, f"{op}_tensorcore").__wrapped__
    stock_schedule = getattr(topi.cuda, f"schedule_{op}_tensorcore").__wrapped__

    def schedule(cfg: Any, outs: Any) -> Any:
        outs = [outs] if isinstance(outs, te.Tensor) else list(outs)
        if cfg.is_fallback:
            cfg = autotvm.ConfigSpace()  # or TVM would borrow a config that was tuned for fp16
        scheduled = stock_schedule(cfg, outs)
        cfg.define_knob("offset", ROW_PADDINGS)
        _, a, b, *_ = autotvm.task.get_workload(outs)
        (m, k), n = get_const_tuple(a[1][-2:]), int(b[1][-2])
        cfg.multi_filter(functools.partial(_is_sound, op, m, n, k))
        return scheduled

    name = f"{op}_tensorcore.{NAME}"
    return (
        autotvm.register_topi_compute(name, compute),
        autotvm.register_topi_schedule(name, schedule),
    )


TEMPLATES = {op: _template(op) for op in ("dense", "batch_matmul")}
