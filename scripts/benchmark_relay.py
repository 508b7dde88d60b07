"""For TVM 0.19: runs an int8 BERT through relay.build in each way, and in stock TVM with cuBLAS."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import autotvm, relay
from tvm.contrib.graph_executor import GraphModule

import tvm_int8cuda
from tvm_int8cuda.codegen.plan import read_graph
from tvm_int8cuda.codegen.signature import signature_of
from tvm_int8cuda.driver.verify import cosine, run_onnxruntime
from tvm_int8cuda.problems import Arrays
from tvm_int8cuda.support.gpu import devices

STOCK, PLAIN, PARTITIONED = "stock -libs=cublas", "plain relay.build", "partitioned"
POOR, TUNED = "from a poor config", "after XGBTuner"


def partitioned(args: argparse.Namespace) -> Any:
    module = tvm_int8cuda.relay_from_onnx(args.model, args.shapes)
    return tvm_int8cuda.partition_for_int8cuda(module, tvm_int8cuda.target())


def tune(args: argparse.Namespace, log: Path) -> None:
    """The largest tasks, each from the config that its backend guesses to be the worst."""
    option = autotvm.measure_option(
        autotvm.LocalBuilder(timeout=120, n_parallel=4, do_fork=True),
        autotvm.LocalRunner(timeout=60, cooldown_interval=0),
    )
    found = autotvm.task.extract_from_program(partitioned(args), {}, tvm_int8cuda.target())
    for task in sorted(found, key=lambda task: -task.flop)[: args.tasks]:
        tuner, count = autotvm.tuner.XGBTuner(task, 8, num_threads=1), len(task.config_space)
        tuner.trials = [count - 1]
        tuner.tune(
            min(args.trials, count), option, callbacks=[autotvm.callback.log_to_file(str(log))]
        )


def records(way: str, log: Path) -> list[Any]:
    found = list(autotvm.record.load_from_file(str(log))) if way in (POOR, TUNED) else []
    firsts = {given.task.workload: (given, result) for given, result in reversed(found)}
    return list(firsts.values()) if way == POOR else found


def build(way: str, args: argparse.Namespace, log: Path, library: Path) -> None:
    target = tvm_int8cuda.target()
    if way == STOCK:
        target = tvm.target.Target(f"cuda -arch={target.arch} -libs=cublas", host="llvm")
    whole = way in (STOCK, PLAIN)
    module = tvm_int8cuda.relay_from_onnx(args.model, args.shapes) if whole else partitioned(args)
    with autotvm.apply_history_best(records(way, log)), tvm.transform.PassContext(opt_level=3):
        relay.build(module, target=target).export_library(str(library))


def load_cublas() -> None:
    if not tvm.get_global_func("tvm.contrib.cublas.matmul", allow_missing=True):
        import cuda_addon  # of the tests' build of TVM

        cuda_addon.load_cublas()


def measure(library: Path, inputs: Arrays) -> tuple[float, np.ndarray]:
    """Microseconds, and the output."""
    executor = GraphModule(tvm.runtime.load_module(str(library))["default"](tvm.cuda()))
    executor.run(**inputs)
    return executor.benchmark(tvm.cuda(), number=50).median * 1e6, executor.get_output(0).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shapes", default="input_ids:8x128")
    parser.add_argument("--trials", type=int, default=32, help="of XGBTuner, for each task")
    parser.add_argument("--tasks", type=int, default=4, help="how many of the largest to tune")
    parser.add_argument("--log", type=Path, help="an AutoTVM log to add to, and to build from")
    args = parser.parse_args()
    load_cublas()
    inputs = signature_of(read_graph(args.model, args.shapes)).sample()
    (expected,) = run_onnxruntime(onnx.load(args.model), inputs, set()).values()
    with tempfile.TemporaryDirectory() as folder:
        log = args.log or Path(folder, "log")
        if args.trials:
            tune(args, log)
        print(devices()[0].name, "\n\n| Way | µs | Cosine to onnxruntime |\n| --- | --- | --- |")
        tuned = [POOR, TUNED] if log.exists() else []
        for i, way in enumerate([STOCK, PLAIN, PARTITIONED, *tuned]):
            build(way, args, log, library := Path(folder, f"{i}.so"))
            microseconds, output = measure(library, inputs)
            print(f"| {way} | {microseconds:.0f} | {cosine(output, expected):.4f} |", flush=True)


if __name__ == "__main__":
    main()
