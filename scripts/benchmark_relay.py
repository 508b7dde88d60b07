"""For TVM 0.19: runs an int8 BERT through relay.build in each way, and in stock TVM with cuBLAS."""

import argparse
import contextlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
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

WAYS = ("stock -libs=cublas", "tensorcore", "cublas", "partitioned")


def tune(task: Any, trials: int, log: Path) -> None:
    option = autotvm.measure_option(
        autotvm.LocalBuilder(timeout=60), autotvm.LocalRunner(timeout=20)
    )
    callbacks = [autotvm.callback.log_to_file(str(log))]
    autotvm.tuner.RandomTuner(task).tune(trials, option, callbacks=callbacks)


def build(way: str, args: argparse.Namespace, library: Path) -> None:
    module = tvm_int8cuda.relay_from_onnx(args.model, args.shapes)
    log = args.log if args.log and way == "tensorcore" else library.with_suffix(".log")
    target = tvm_int8cuda.target(backends=way if way in ("tensorcore", "cublas") else None)
    log.touch()
    if way.startswith("stock"):
        target = tvm.target.Target(f"cuda -arch={target.arch} -libs=cublas", host="llvm")
        if not tvm.get_global_func("tvm.contrib.cublas.matmul", allow_missing=True):
            import cuda_addon  # of the tests' build of TVM

            cuda_addon.load_cublas()
    elif way == "partitioned":
        module = tvm_int8cuda.partition_for_int8cuda(module, target)
    elif way == "tensorcore" and args.trials:
        for task in autotvm.task.extract_from_program(module, {}, target):
            if task.name.endswith("_tensorcore.int8cuda"):
                tune(task, args.trials, log)
    with autotvm.apply_history_best(str(log)), tvm.transform.PassContext(opt_level=3):
        relay.build(module, target=target).export_library(str(library))


def measure(library: Path, inputs: Arrays) -> tuple[float, np.ndarray]:
    """Microseconds, and the output."""
    executor = GraphModule(tvm.runtime.load_module(str(library))["default"](tvm.cuda()))
    executor.run(**inputs)
    return executor.benchmark(tvm.cuda(), number=10).median * 1e6, executor.get_output(0).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shapes", default="input_ids:8x128")
    parser.add_argument("--trials", type=int, default=64, help="of AutoTVM, for each task")
    parser.add_argument("--log", type=Path, help="an AutoTVM log to add to, and to build from")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder, jobs = stack.enter_context(tempfile.TemporaryDirectory()), []
        for i, way in enumerate(WAYS):
            # A process for each, so that one that fails on the GPU leaves the others' figures.
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            library = Path(folder, f"{i}.so")
            built = stack.enter_context(process).submit(build, way, args, library)
            jobs.append((way, process, library, built))
        inputs = signature_of(read_graph(args.model, args.shapes)).sample()
        (expected,) = run_onnxruntime(onnx.load(args.model), inputs, set()).values()
        wait([built for *_, built in jobs])
        print(devices()[0].name, "\n\n| Way | µs | Cosine to onnxruntime |\n| --- | --- | --- |")
        for way, process, library, built in jobs:
            measured = process.submit(measure, library, inputs)
            if failure := built.exception() or measured.exception():
                print(f"| {way} | failed: {str(failure)[-300:]} | |", flush=True)
                continue
            microseconds, output = measured.result()
            print(f"| {way} | {microseconds:.0f} | {cosine(output, expected):.4f} |", flush=True)


if __name__ == "__main__":
    main()
