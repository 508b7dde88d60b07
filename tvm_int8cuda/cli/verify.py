"""compare with onnxruntime: each kernel on its intermediate tensors, then the whole model"""

import argparse
import dataclasses

from ..codegen.plan import make_plan
from ..driver.verify import verify
from ..importer.loading import load_onnx
from ..importer.outputs import keep_only
from ..support.errors import Int8CudaError
from ..support.gpu import choose_gpu, devices, require_device
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("--inputs", metavar="IN.npz", help="default: random ones")
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        help="default: the GPU, or the NumPy reference if there is none",
    )


def main(args: argparse.Namespace) -> None:
    model, inputs = load_onnx(args.model), args.inputs and common.read_inputs(args)
    on_gpu = args.device == "cuda" or (args.device is None and bool(devices()))
    where = require_device("Use --device cpu.").name if on_gpu else "the NumPy reference on the CPU"
    gpu, options = choose_gpu(args.arch, or_default=True), common.options_of(args, inputs)
    plan = make_plan(model, gpu, options)
    inputs = plan.signature.host_arrays(inputs or plan.signature.sample())
    if options.max_shapes:
        fixed = {name: array.shape for name, array in inputs.items()}
        plan = make_plan(model, gpu, dataclasses.replace(options, shapes=fixed, max_shapes=None))

    found = verify(keep_only(model, options.only_outputs).model, plan, inputs, on_gpu)
    shown = [c for c in found if c.kernel != "tvm" or not c.agrees]
    rows = [("ok" if c.agrees else "WRONG", c.kernel, c.summary, c.operator) for c in shown]
    common.print_table(("", "ran on", "against onnxruntime", "up to"), rows)
    if wrong := next((c for c in found if not c.agrees), None):
        cause = (
            "Every operator agrees, so the model amplifies rounding: try --float fp32, or real --inputs."
            if wrong.kernel == "whole model"
            else "Try --float fp32 or other --backends, and report it."
        )
        raise Int8CudaError(
            f"on {where}, the first to disagree is {wrong.operator} ({wrong.summary}). {cause}"
        )
    print(f"on {where}, all {len(found)} comparisons agree with onnxruntime")
