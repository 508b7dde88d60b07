"""time a model on the GPU"""

import argparse
import json

from ..driver.compile import compile_plan
from ..runtime.benchmark import latency, profile
from ..runtime.model import load
from ..runtime.ragged import ragged_masks
from ..support.errors import Int8CudaError
from ..support.gpu import choose_gpu, require_device
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, or_compiled=True)
    parser.add_argument(
        "--inputs", metavar="IN.npz", help="default: random ones, of the largest shapes"
    )
    parser.add_argument(
        "--ragged", action="store_true", help="pad the batch so that 55 %% of its tokens are real"
    )
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    parser.add_argument("--json", action="store_true")


def main(args: argparse.Namespace) -> None:
    inputs = args.inputs and common.read_inputs(args)
    gpu = choose_gpu(args.arch, or_default=True)
    plan = None if common.is_compiled(args) else common.plan_of(args, gpu, inputs)
    device = require_device("Timing needs one.")
    model = compile_plan(plan) if plan else load(args.model)
    inputs = inputs or model._signature.sample()
    if args.ragged:
        if not (masks := ragged_masks(model._signature, model._signature.host_arrays(inputs))):
            raise Int8CudaError(
                "the model has no padding mask among its inputs. Leave out --ragged."
            )
        inputs |= masks
    microseconds = latency(model, inputs) * 1e6
    kernels = profile(model, inputs) if args.profile else []
    on_tvm = sum(kernel["share"] for kernel in kernels if kernel["backend"] == "tvm")
    if args.json:
        shapes = {name: array.shape for name, array in inputs.items()}
        result = {"device": device.name, "shapes": shapes, "microseconds": microseconds}
        result |= {"kernels": kernels, "share_on_tvm": on_tvm} if args.profile else {}
        print(json.dumps(result, indent=2))
        return
    if kernels:
        figures, names = (
            ("microseconds", "tops", "gigabytes_per_second"),
            ("op", "backend", "problem"),
        )
        rows = [
            (k["count"], 100 * k["share"], *(k[key] for key in figures + names)) for k in kernels
        ]
        common.print_table(("count", "share %", "us each", "TOPS", "GB/s", *names), rows)
        print(f"{on_tvm:.1%} of the kernels' time is on TVM's default schedules")
    print(f"{microseconds:.1f} us a call on {device.name}")
