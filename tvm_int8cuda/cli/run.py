"""run a model on the arrays of an .npz file"""

import argparse

from ..driver.compile import compile_plan
from ..driver.devices import device_name, gpu_for
from ..support import npz
from ..support.errors import Int8CudaError
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, or_compiled=True)
    parser.add_argument("--inputs", required=True, metavar="IN.npz")
    parser.add_argument("--outputs", required=True, metavar="OUT.npz")
    parser.add_argument(
        "--device",
        choices=("cuda", "vulkan", "cpu"),
        help="cpu runs the NumPy reference (default: what the model is compiled for)",
    )


def main(args: argparse.Namespace) -> None:
    common.check_output(args.outputs, args)
    inputs, on_cpu = common.read_inputs(args), args.device == "cpu"
    if common.is_compiled(args):
        if on_cpu:
            raise Int8CudaError(
                "a compiled file runs only on a GPU. For --device cpu, give the ONNX file."
            )
        model, where = common.loaded_on_device(
            args, "Without one, run the ONNX file with --device cpu."
        )
        outputs = model(inputs)
    else:
        plan = common.plan_of(args, gpu := gpu_for(args.device, args.arch), inputs)
        inputs, where = plan.signature.host_arrays(inputs), "the NumPy reference on the CPU"
        if not on_cpu:
            where = device_name(gpu, "Run the NumPy reference instead with --device cpu.")
        outputs = plan.run_reference(inputs) if on_cpu else compile_plan(plan)(inputs)
    npz.write_arrays(args.outputs, outputs)
    print(
        f"ran on {where}; wrote {', '.join(outputs)} to {args.outputs}",
        file=common.message_stream(args.outputs),
    )
