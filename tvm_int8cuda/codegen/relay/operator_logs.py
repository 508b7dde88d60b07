"""Logs that were tuned on single operators, applied to a build that fuses them."""

import math
from typing import Any

import numpy as np
from tvm import autotvm

from ...problems import Problem, Product
from ...strategy.choice import Choice
from ...strategy.selection import Strategy
from ...support.names import NAME
from . import tasks
from .operators import LOWER

_BACKEND_OF = {
    **{f"{op}_{name}.{NAME}": name for op in LOWER for name in (*tasks.LIBRARIES, "tensorcore")},
    **{f"{op}_int8.cuda": "dp4a" for op in LOWER},
}


def _applied_records() -> list[tuple[Any, Any]]:
    """The best of each workload, in all logs that are being applied, the fastest first."""
    context, found = autotvm.DispatchContext.current, list[tuple[Any, Any]]()
    while context is not None:
        found += getattr(context, "best_by_targetkey", {}).values()
        context = context._old_ctx
    return sorted(found, key=lambda record: np.mean(record[1].costs))


class LoggedStrategy(Strategy):
    """A product takes the backend and config of the best record for operands of its sizes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        ours = [given for given, _ in _applied_records() if given.task.name.endswith(NAME)]
        # A log with a fused task was made for this kind of build, and needs no carrying over.
        is_fused = any(isinstance(given.task.args[0], str) for given in ours)
        self._best: dict[tuple[int, ...], tuple[str, Any]] = {}
        for given, _ in [] if is_fused else _applied_records():
            if (backend := _BACKEND_OF.get(given.task.name, "")) in self.allowed:
                sizes = tuple(math.prod(shape) for _, shape, _ in given.task.args[:2])
                self._best.setdefault(sizes, (backend, given.config))

    def logged(self, problem: Problem) -> tuple[str, Any]:
        """The backend and AutoTVM's config; no backend if there is no record."""
        operands = (problem.inputs[name] for name in "ab") if isinstance(problem, Product) else ()
        return self._best.get(tuple(math.prod(x.largest_shape) for x in operands), ("", None))

    def choose(self, problem: Problem) -> Choice:
        backend, point = self.logged(problem)
        if backend in tasks.LIBRARIES and (narrowed := Strategy(self.gpu, backend)).takes(problem):
            return tasks.picked(narrowed.choose(problem), point)
        return super().choose(problem)
