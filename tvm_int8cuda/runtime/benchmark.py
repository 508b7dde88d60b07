"""Timing a loaded model, whole and kernel by kernel."""

import statistics
import time
from typing import Any

from ..problems import Arrays
from .failures import explained
from .model import Model


def latency(model: Model, inputs: Arrays, seconds: float = 0.5) -> float:
    """The median time of a call, with inputs and outputs on the GPU, and the GPU kept busy."""
    session = model._start()
    call = session.bound(inputs)
    times: list[float] = []
    with explained():
        for _ in range(5):
            call()
        began = time.perf_counter()
        while len(times) < 5 or time.perf_counter() < began + seconds:
            session.wait()
            start = time.perf_counter()
            for _ in range(20):
                call()
            session.wait()
            times.append((time.perf_counter() - start) / 20)
    return statistics.median(times)


def profile(model: Model, inputs: Arrays) -> list[dict[str, Any]]:
    """Each distinct kernel, timed by itself on the data that it gets in the model."""
    # Where one call makes several launches, the last is its main one.
    entries = {
        entry["call"]: entry for entry in model._build_for_gpu()[1]["kernels"] if "call" in entry
    }
    entries |= {name: {"op": name, "backend": "cuda"} for name in ("copy", "check_faults")}
    rows: dict[str, dict[str, Any]] = {}
    for name, seconds in model._start().time_commands(inputs):
        entry = entries.get(name, {"op": name.removeprefix("tvmgen_default_"), "backend": "tvm"})
        key = entry["op"] + entry.get("problem", "")
        rows.setdefault(key, {**entry, "microseconds": seconds * 1e6, "count": 0})["count"] += 1
    total = sum(row["microseconds"] * row["count"] for row in rows.values())
    full_size = all(inputs[n].shape == s.largest_shape for n, s in model._signature.inputs.items())

    def per_microsecond(row: dict[str, Any], key: str, unit: float) -> float | None:
        """The report counts operations and bytes only for the largest shapes."""
        return row[key] / row["microseconds"] / unit if full_size and row.get(key) else None

    return [
        {
            key: row.get(key, "")
            for key in ("op", "backend", "problem", "config", "count", "microseconds")
        }
        | {
            "share": row["microseconds"] * row["count"] / total,
            "tops": per_microsecond(row, "operations", 1e6),
            "gigabytes_per_second": per_microsecond(row, "bytes", 1e3),
        }
        for row in rows.values()
    ]
