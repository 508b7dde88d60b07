"""For TVM 0.19: runs an int8 BERT through relay.build in each way, and in stock TVM with cuBLAS."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
import tvm
from tvm import autotvm, relay
from tvm.contrib.graph_executor import GraphModule

import tvm_int8cuda
from tvm_int8cuda.gpu import devices
from tvm_int8cuda.plan import read_graph
from tvm_int8cuda.signature import Signature
from tvm_int8cuda.verification import cosine, run_onnxruntime

WAYS = ("stock -libs=cublas", "tensorcore", "cublas", "partitioned")


def build(way: str, model: Path, shapes: str, trials: int, library: Path) -> None:
    module, log = tvm_int8cuda.relay_from_onnx(model, shapes), library.with_suffix(".log")
    target = tvm_int8cuda.target(backends=way if way in ("tensorcore", "cublas") else None)
    log.touch()
    if way.startswith("stock"):
        target = tvm.target.Target(f"cuda -arch={target.arch} -libs=cublas", host="llvm")
    elif way == "partitioned":
        module = tvm_int8cuda.partition_for_int8cuda(module, target)
    elif way == "tensorcore":
        option = autotvm.measure_option(
            autotvm.LocalBuilder(timeout=60), autotvm.LocalRunner(timeout=20)
        )
        for task in autotvm.task.extract_from_program(module, {}, target):
            if task.name == "dense_tensorcore.cuda":
                autotvm.tuner.RandomTuner(task).tune(
                    trials, option, callbacks=[autotvm.callback.log_to_file(str(log))]
                )
        print(
            f"AutoTVM: {sum(not r.error_no for _, r in autotvm.record.load_from_file(str(log)))} valid trials"
        )
    with autotvm.apply_history_best(str(log)), tvm.transform.PassContext(opt_level=3):
        relay.build(module, target=target).export_library(str(library))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shapes", default="input_ids:8x128")
    parser.add_argument("--trials", type=int, default=64, help="of AutoTVM, for each dense task")
    args = parser.parse_args()
    if not tvm.get_global_func("tvm.contrib.cublas.matmul", allow_missing=True):
        import cuda_addon  # of the tests' build of TVM

        cuda_addon.load_cublas()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(len(WAYS), multiprocessing.get_context("spawn")) as pool,
    ):
        libraries = {way: Path(folder, f"{i}.so") for i, way in enumerate(WAYS)}
        builds = [
            pool.submit(build, way, args.model, args.shapes, args.trials, path)
            for way, path in libraries.items()
        ]
        inputs = Signature.of(read_graph(args.model, args.shapes)).sample()
        (expected,) = run_onnxruntime(onnx.load(args.model), inputs, set()).values()
        failures = [future.exception() for future in builds]
        print(f"{devices()[0].name}\n\n| Way | µs | Cosine to onnxruntime |\n| --- | --- | --- |")
        for (way, path), failure in zip(libraries.items(), failures, strict=True):
            if failure:
                print(f"| {way} | did not build: {str(failure)[-300:]} | |")
                continue
            executor = GraphModule(tvm.runtime.load_module(str(path))["default"](tvm.cuda()))
            executor.run(**inputs)
            microseconds = executor.benchmark(tvm.cuda(), number=20).median * 1e6
            similarity = cosine(executor.get_output(0).numpy(), expected)
            print(
                f"| {way} | {microseconds:.0f} | {similarity:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
