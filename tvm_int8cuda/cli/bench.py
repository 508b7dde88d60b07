"""time a model on the GPU"""

import argparse
import json

from ..driver.compile import compile_plan
from ..driver.devices import device_name, gpu_for
from ..runtime.benchmark import latency, profile
from ..runtime.ragged import ragged_masks
from ..support.errors import Int8CudaError
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, or_compiled=True)
    parser.add_argument(
        "--inputs", metavar="IN.npz", help="default: random ones, of the largest shapes"
    )
    parser.add_argument(
        "--ragged", action="store_true", help="pad the batch so that 55 %% of its tokens are real"
    )
    parser.add_argument(
        "--device", choices=("cuda", "vulkan"), help="default: what the model is compiled for"
    )
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    parser.add_argument("--json", action="store_true")


def main(args: argparse.Namespace) -> None:
    inputs = args.inputs and common.read_inputs(args)
    if common.is_compiled(args):
        model, device = common.loaded_on_device(args, "Timing needs one.")
    else:
        plan = common.plan_of(args, gpu := gpu_for(args.device, args.arch), inputs)
        device = device_name(gpu, "Timing needs one.")
        model = compile_plan(plan)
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
        result = {"device": device, "shapes": shapes, "microseconds": microseconds}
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
    print(f"{microseconds:.1f} us a call on {device}")
