"""TVM 0.19's tensor-core schedules as AutoTVM tasks of ours, with a space that is safe for bytes."""

from typing import Any

from tvm import autotvm, te, topi
from tvm.topi.utils import get_const_tuple

from ..backends.tir import FRAGMENTS
from ..plugin import NAME

# TVM pads a row in shared memory by 8 elements. WMMA needs multiples of 16 bytes, so with bytes such a
# kernel faults, and takes AutoTVM's runner down with it.
ROW_PADDINGS = [0, 16]


def _guard(cfg: Any, outs: list[Any]) -> None:
    """The schedule has no bounds checks inside a tile, and AutoTVM checks no results."""
    _, a, b, *_ = autotvm.task.get_workload(outs)
    (m, k), n = get_const_tuple(a[1][-2:]), b[1][-2]
    height = cfg["wmma_m"].val
    rows = height * cfg["warp_row_tiles"].val * cfg["block_row_warps"].val
    columns = dict(FRAGMENTS)[height] * cfg["warp_col_tiles"].val * cfg["block_col_warps"].val
    if m % rows or n % columns or k % (16 * cfg["chunk"].val):
        cfg.raise_error("the tile does not divide the problem")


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
        _guard(cfg, outs)
        return scheduled

    name = f"{op}_tensorcore.{NAME}"
    return (
        autotvm.register_topi_compute(name, compute),
        autotvm.register_topi_schedule(name, schedule),
    )


TEMPLATES = {op: _template(op) for op in ("dense", "batch_matmul")}
