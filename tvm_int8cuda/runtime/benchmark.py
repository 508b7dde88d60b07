"""Timing a loaded model, whole and kernel by kernel."""

import statistics
import time
from typing import Any

from ..problems import Arrays
from ..support.tvm_version import is_relay_generation
from .failures import explained
from .model import Model

Rows = dict[str, dict[str, Any]]  # of a profile, by operator and problem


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
            session.device.sync()
            start = time.perf_counter()
            for _ in range(20):
                call()
            session.device.sync()
            times.append((time.perf_counter() - start) / 20)
    return statistics.median(times)


def _rows_under_relay(model: Model, inputs: Arrays, entries: dict[str, Any]) -> Rows:
    from .relay_session import RelaySession

    session = model._start()
    assert isinstance(session, RelaySession)
    rows: Rows = {}
    for name, seconds in session.time_calls(inputs):
        entry = entries.get(name, {"op": name.removeprefix("tvmgen_default_"), "backend": "tvm"})
        key = entry["op"] + entry.get("problem", "")
        rows.setdefault(key, {**entry, "microseconds": seconds * 1e6, "count": 0})["count"] += 1
    return rows


def _rows_under_relax(model: Model, inputs: Arrays, entries: dict[str, Any]) -> Rows:
    from tvm.runtime.vm import VirtualMachine, VMInstrumentReturnKind

    from .relax_session import RelaxSession

    session = model._open(in_vm=True)
    assert isinstance(session, RelaxSession)
    rows: Rows = {}

    def watch(function: Any, name: str, before: bool, result: Any, *arguments: Any) -> Any:
        if name in entries and not before:
            entry = entries[name]
            key = entry["op"] + entry.get("problem", "")
            if key not in rows:
                seconds = session.support("time_call")(
                    session.device.index, function, list(arguments)
                )
                rows[key] = {**entry, "microseconds": seconds * 1e6, "count": 0}
            rows[key]["count"] += 1
        return VMInstrumentReturnKind.NO_OP

    with explained():
        # A new VM's first call runs outside a graph, where each kernel can be watched.
        machine = VirtualMachine(session.module, session.device)
        machine.set_instrument(watch)
        session.bound(inputs, machine["main"])()
    return rows


def profile(model: Model, inputs: Arrays) -> list[dict[str, Any]]:
    """Each distinct kernel, timed by itself on the data that it gets in the model."""
    entries = {entry["call"]: entry for entry in model.inspect()["kernels"] if "call" in entry}
    rows = (_rows_under_relay if is_relay_generation() else _rows_under_relax)(
        model, inputs, entries
    )
    total = sum(row["microseconds"] * row["count"] for row in rows.values())
    full_size = all(inputs[n].shape == s.largest_shape for n, s in model._signature.inputs.items())
    return [
        {
            key: row.get(key, "")
            for key in ("op", "backend", "problem", "config", "count", "microseconds")
        }
        | {
            "share": row["microseconds"] * row["count"] / total,
            "tops": row.get("operations", 0) * full_size / row["microseconds"] / 1e6 or None,
            "gigabytes_per_second": row.get("bytes", 0) * full_size / row["microseconds"] / 1e3
            or None,
        }
        for row in rows.values()
    ]
