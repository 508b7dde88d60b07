"""The long run of the graph generator. Run it from the repository's root.

    python -m python_tests.generator.long_run reference --count 4000
    python -m python_tests.generator.long_run reference --kinds padding scores
    python -m python_tests.generator.long_run compile --count 100 --arch sm_75 sm_86 sm_90
    python -m python_tests.generator.long_run gpu --count 100

`reference` runs each plan with NumPy for its kernels, and `llvm` runs what is written for TVM on the
CPU. `compile` needs no GPU. The last three put many graphs side by side in one model; where that
crashes, they halve it until the graph at fault stands alone. All cores are used.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from python_tests.generator import LAYERS, NETWORKS, SCALES, draw
from python_tests.generator.case import MODES
from python_tests.generator.lookalikes import LOOKALIKES
from python_tests.generator.together import faults, side_by_side
from tvm_int8cuda.codegen.plan import Options, Plan, make_plan
from tvm_int8cuda.driver.compile import compile_plan
from tvm_int8cuda.support.gpu import Gpu

KINDS = NETWORKS + LAYERS + LOOKALIKES + SCALES
REPORT_EVERY = 200  # graphs


def _on_llvm(plan: Plan) -> Any:
    from python_tests.llvm_runner import built_for_llvm  # TVM is slow to import
    from tvm_int8cuda.codegen.relax.emit import to_module

    run, signature = built_for_llvm(to_module(plan.graph, plan.strategy)), plan.signature
    return lambda feeds: dict(
        zip(signature.outputs, run(*map(feeds.get, signature.inputs)), strict=True)
    )


def check(job: tuple[str, str, tuple, list[int]]) -> list[str]:
    """A line for each graph that fails."""
    way, arch, kinds, seeds = job
    cases = [draw(seed, kinds) for seed in seeds]
    try:
        model, options = side_by_side(cases)
        plan = make_plan(model, Gpu.named(arch), Options(**options))
        if way in ("reference", "llvm"):
            return faults(cases, plan.run_reference if way == "reference" else _on_llvm(plan))
        compiled = compile_plan(plan)
        return faults(cases, compiled) if way == "gpu" else []
    except Exception as error:  # whatever it is, it is a finding
        place = traceback.extract_tb(error.__traceback__)[-1]
        crash = f"{type(error).__name__} at {place.filename}:{place.lineno}: {str(error)[-600:]}"
    if len(seeds) == 1:
        return [f"{cases[0]} for {arch}: {crash}"]
    apart = check((way, arch, kinds, seeds[::2])) + check((way, arch, kinds, seeds[1::2]))
    return apart or [f"graphs {seeds} for {arch}, only together: {crash}"]


def groups(seeds: list[int], kinds: tuple, most: int) -> Iterator[list[int]]:
    for mode in MODES:
        alike = [seed for seed in seeds if draw(seed, kinds).mode is mode]
        yield from (alike[at : at + most] for at in range(0, len(alike), most))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("way", choices=("reference", "llvm", "compile", "gpu"))
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of --first and --count")
    parser.add_argument("--arch", nargs="+", default=["sm_90"])
    parser.add_argument("--together", type=int, default=20, help="graphs in one model")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    names = sorted({kind.__name__ for kind in KINDS})
    parser.add_argument(
        "--kinds", nargs="+", choices=names, default=names, help="changes the seeds"
    )
    args = parser.parse_args()
    seeds = args.seeds or list(range(args.first, args.first + args.count))
    most = 1 if args.way == "reference" else args.together
    kinds = tuple(kind for kind in KINDS if kind.__name__ in args.kinds)
    batches = sorted(groups(seeds, kinds, most))
    jobs = [(args.way, arch, kinds, group) for arch in args.arch for group in batches]
    failed, done, start = 0, 0, time.monotonic()
    # The processes fill the cores already, and threads within each would fight over them.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        for (*_, group), lines in zip(jobs, pool.map(check, jobs), strict=True):
            failed, done = failed + len(lines), done + len(group)
            if lines:
                print(*lines, sep="\n", flush=True)
            if most > 1 or done % REPORT_EVERY == 0:
                print(
                    f"{done} done in {time.monotonic() - start:.0f} s, {failed} failed", flush=True
                )
    print(f"{args.way}: {len(seeds)} graphs for {', '.join(args.arch)}, and {failed} failures")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
