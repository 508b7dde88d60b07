"""For TVM 0.19: imports an int8 ONNX model, tunes it, builds it, and compares it with onnxruntime."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import autotvm, relay
from tvm.contrib.graph_executor import GraphModule

import tvm_int8cuda
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.onnx_runtime import run_onnxruntime
from tvm_int8cuda.driver.verify.outputs import check_outputs
from tvm_int8cuda.support.gpu import choose_gpu, devices


def imported(model: Path, inputs: dict[str, np.ndarray], importer: str) -> Any:
    shapes = {name: array.shape for name, array in inputs.items()}
    if importer == "ours":
        return tvm_int8cuda.relay_from_onnx(model, shapes)
    mod, _ = relay.frontend.from_onnx(onnx.load(model), shapes)
    return relay.transform.FakeQuantizationToInteger()(relay.transform.InferType()(mod))


def tune(task: Any, trials: int, log: Path) -> None:
    option = autotvm.measure_option(
        autotvm.LocalBuilder(timeout=120), autotvm.LocalRunner(timeout=60)
    )
    callbacks = [autotvm.callback.log_to_file(str(log))]
    # The first config is the one that is built with no log, so the log cannot make things worse.
    autotvm.tuner.GridSearchTuner(task).tune(1, option, callbacks=callbacks)
    if trials := min(trials, len(task.config_space)) - 1:
        autotvm.tuner.XGBTuner(task, plan_size=8).tune(trials, option, callbacks=callbacks)


def agrees_with_onnxruntime(
    model: Path, inputs: dict[str, np.ndarray], outputs: list[np.ndarray]
) -> bool:
    """As `verify` judges it. No fixed bar would do, as rounding alone moves some models' outputs far."""
    plan = make_plan(
        model,
        choose_gpu(None, or_default=True),
        Options(shapes={name: x.shape for name, x in inputs.items()}),
    )
    theirs = run_onnxruntime(onnx.load(model), inputs, set())
    found = check_outputs(plan, inputs, dict(zip(theirs, outputs, strict=True)), theirs)
    for each in found:
        print(
            f"{'ok' if each.agrees else 'WRONG'}  {each.operator} against onnxruntime: {each.summary}"
        )
    return all(each.agrees for each in found)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", type=Path, help="an .npz file, with an array for each input")
    parser.add_argument("--importer", choices=("ours", "tvm"), default="ours")
    parser.add_argument("--trials", type=int, default=32, help="for each task")
    parser.add_argument("--log", type=Path, default=Path("autotvm.log"), help="is added to")
    args = parser.parse_args(argv)
    if not devices():
        parser.error("no NVIDIA GPU was found, and tuning needs one")
    inputs = dict(np.load(args.inputs))

    target = tvm_int8cuda.target()
    mod = tvm_int8cuda.partition_for_int8cuda(imported(args.model, inputs, args.importer), target)

    args.log.touch()
    for task in autotvm.task.extract_from_program(mod, {}, target):
        print(f"{task.name} has {len(task.config_space)} configs", flush=True)
        if args.trials > 0:
            tune(task, args.trials, args.log)

    with autotvm.apply_history_best(str(args.log)), tvm.transform.PassContext(opt_level=3):
        library = relay.build(mod, target=target)

    executor = GraphModule(library["default"](tvm.cuda()))
    executor.run(**{name: x for name, x in inputs.items() if executor.get_input_index(name) >= 0})
    outputs = [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]
    print(f"{executor.benchmark(tvm.cuda(), number=100).median * 1e6:.0f} us a call")
    return 0 if agrees_with_onnxruntime(args.model, inputs, outputs) else 1


if __name__ == "__main__":
    sys.exit(main())
