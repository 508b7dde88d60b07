"""The long run of the graph generator. Run it from the repository's root.

    python -m python_tests.generator.long_run reference --count 2000
    python -m python_tests.generator.long_run compile --count 100 --arch sm_75 sm_86 sm_90
    python -m python_tests.generator.long_run gpu --count 100

`reference` runs each plan with NumPy for its kernels, and `llvm` runs what is written for TVM on the
CPU. `compile` needs no GPU. The last three put many graphs side by side in one model; where that
crashes, they halve it until the graph at fault stands alone.
"""

import argparse
import multiprocessing
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from python_tests.generator import draw
from python_tests.generator.case import MODES
from python_tests.generator.together import faults, side_by_side
from tvm_int8cuda.codegen.plan import Options, Plan, make_plan
from tvm_int8cuda.driver.compile import compile_plan
from tvm_int8cuda.support.gpu import Gpu


def _on_llvm(plan: Plan) -> Any:
    from python_tests.llvm_runner import built_for_llvm  # TVM is slow to import
    from tvm_int8cuda.codegen.relax.emit import to_module

    run, signature = built_for_llvm(to_module(plan.graph, plan.strategy)), plan.signature
    return lambda feeds: dict(
        zip(signature.outputs, run(*map(feeds.get, signature.inputs)), strict=True)
    )


def check(job: tuple[str, str, list[int]]) -> list[str]:
    """A line for each graph that fails."""
    way, arch, seeds = job
    cases = [draw(seed) for seed in seeds]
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
    apart = check((way, arch, seeds[::2])) + check((way, arch, seeds[1::2]))
    return apart or [f"graphs {seeds} for {arch}, only together: {crash}"]


def groups(seeds: list[int], most: int) -> Iterator[list[int]]:
    for mode in MODES:
        alike = [seed for seed in seeds if draw(seed).mode is mode]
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
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    seeds = args.seeds or list(range(args.first, args.first + args.count))
    most = 1 if args.way == "reference" else args.together
    jobs = [(args.way, arch, group) for arch in args.arch for group in groups(seeds, most)]
    failed = 0
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        for (_, arch, group), lines in zip(jobs, pool.map(check, jobs), strict=True):
            failed += len(lines)
            if lines:
                print(*lines, sep="\n", flush=True)
            elif most > 1:
                print(f"{len(group)} pass for {arch}", flush=True)
    print(f"{args.way}: {len(seeds)} graphs for {', '.join(args.arch)}, and {failed} failures")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
