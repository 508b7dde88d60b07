"""run a model on the arrays of an .npz file"""

import argparse

from ..driver.compile import compile_plan
from ..runtime.model import load
from ..support import npz
from ..support.errors import Int8CudaError
from ..support.gpu import choose_gpu, require_device
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, or_compiled=True)
    parser.add_argument("--inputs", required=True, metavar="IN.npz")
    parser.add_argument("--outputs", required=True, metavar="OUT.npz")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs the NumPy reference"
    )


def main(args: argparse.Namespace) -> None:
    common.check_output(args.outputs, args)
    inputs, on_cpu = common.read_inputs(args), args.device == "cpu"
    if common.is_compiled(args):
        if on_cpu:
            raise Int8CudaError(
                "a compiled file runs only on a GPU. For --device cpu, give the ONNX file."
            )
        outputs = load(args.model)(inputs)
    else:
        plan = common.plan_of(args, choose_gpu(args.arch, or_default=True), inputs)
        inputs = plan.signature.host_arrays(inputs)
        if not on_cpu:
            require_device("Run the NumPy reference instead with --device cpu.")
        outputs = plan.run_reference(inputs) if on_cpu else compile_plan(plan)(inputs)
    npz.write_arrays(args.outputs, outputs)
    where = "the NumPy reference on the CPU" if on_cpu else require_device("").name
    print(
        f"ran on {where}; wrote {', '.join(outputs)} to {args.outputs}",
        file=common.message_stream(args.outputs),
    )
