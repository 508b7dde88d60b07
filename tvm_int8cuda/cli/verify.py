"""compare with onnxruntime: each kernel on the same operands, then the whole model"""

import argparse
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..codegen.plan import Plan, make_plan
from ..driver.devices import device_name, gpu_for
from ..driver.verify import Verifier, fixed_shape_plan
from ..driver.verify.cases import cases_for, shapes_of
from ..driver.verify.closeness import Comparison
from ..driver.verify.outputs import WHOLE_MODEL
from ..importer.loading import load_onnx
from ..importer.outputs import keep_only
from ..runtime.container import holds_code
from ..support.errors import Int8CudaError
from ..support.gpu import devices
from . import common

if TYPE_CHECKING:
    from ..quantizer.accuracy.cost import Cost

LAYERS_SHOWN = 5


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    add = parser.add_argument
    add("--inputs", metavar="IN.npz", help="default: random ones, with padding")
    add(
        "--device",
        choices=("cuda", "vulkan", "cpu"),
        help="default: the GPU, or the NumPy reference if there is none",
    )
    add("--against", metavar="FLOAT.onnx", help="also report what quantization cost")
    add(
        "--min-cosine",
        type=float,
        metavar="COSINE",
        help="with --against, fail below this centred cosine (default: 0.98)",
    )


def _show(found: Sequence[Comparison], verbose: bool) -> None:
    """Inner tensors that agree are only counted, unless it is verbose."""
    counts = Counter[str]()
    rows = []
    for c in found:
        if verbose or not c.agrees or c.kernel == WHOLE_MODEL:
            rows.append(("ok" if c.agrees else "WRONG", c.kernel, c.summary, c.against, c.operator))
        else:
            counts[c.against] += 1
    for against, count in counts.items():
        print(f"inner tensors that agree with {against}: {count} (-v lists them)")
    common.print_table(("", "ran on", "result", "against", "up to"), rows)


def _advice(wrong: Comparison, plan: Plan) -> str:
    if wrong.kernel != WHOLE_MODEL:
        return "Try --float fp32 or other --backends, and report it."
    if plan.graph.packing and plan.graph.packing.is_visible:
        return "If this output reads the padded positions, use --padding keep. Else report it."
    return "The model may amplify rounding: try --float fp32, or real --inputs. Else report it."


def _show_cost(cost: "Cost", least: float, has_real_inputs: bool) -> None:
    print("\nwhat quantization cost" + ("" if has_real_inputs else ", on made-up inputs") + ":")
    rows = [(str(agreement), name) for name, agreement in cost.outputs.items()]
    common.print_table(("mean cosine to float, centred", "output"), rows)
    for caveat in cost.caveats:
        print(f"note: {caveat}")
    if cost.layers:
        worst = [(f"{cosine:.5f}", label) for label, cosine in cost.layers[:LAYERS_SHOWN]]
        common.print_table(("cosine on exact inputs", "the layers that lose most"), worst)
    else:
        print("the two files share no layer's name, so the layers cannot be compared")
    name, least_alike = min(cost.outputs.items(), key=lambda each: each[1].cosine)
    if least_alike.cosine < least:
        cure = "Quantize" if has_real_inputs else "Check with real --inputs, or quantize"
        raise Int8CudaError(
            f"output {name!r} has a centred cosine of {least_alike.cosine:.4f} to the float model's, below "
            f"{least}. {cure} it again: `tvm-int8cuda quantize FLOAT.onnx`, with samples like these."
        )


def main(args: argparse.Namespace) -> None:
    if holds_code(args.model):
        raise Int8CudaError(
            f"{args.model} is compiled, and verify needs the ONNX file, for onnxruntime to run. "
            "Give that file, with the options that you compiled it with."
        )
    if args.against:
        from ..quantizer.accuracy import bar_for
        from ..quantizer.accuracy.cost import FloatModel

        least = bar_for(args.min_cosine)
    elif args.min_cosine is not None:
        raise Int8CudaError("--min-cosine needs the float model. Give --against FLOAT.onnx.")
    whole, given = load_onnx(args.model), common.read_inputs(args) if args.inputs else None
    gpu = gpu_for(args.device, args.arch)
    on_gpu = args.device != "cpu" and bool(args.device or gpu.is_vulkan or devices())
    where = device_name(gpu, "Use --device cpu.") if on_gpu else "the NumPy reference on the CPU"
    options = common.options_of(args, given)
    plan = make_plan(whole, gpu, options)
    model, cases = keep_only(whole, options.only_outputs).model, cases_for(plan.signature, given)
    floats = FloatModel(args.against, model, options.only_outputs) if args.against else None

    verifier, count = Verifier(model, plan, on_gpu), 0
    for inputs in cases:
        sizes = (f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes_of(inputs).items())
        print(f"at {', '.join(sizes)}", flush=True)
        fixed = fixed_shape_plan(whole, plan, options, inputs) if inputs is cases[0] else None
        found = verifier.check(inputs, fixed)
        _show(found, args.verbose)
        if wrong := next((c for c in found if not c.agrees), None):
            raise Int8CudaError(
                f"on {where}, the first to disagree is {wrong.operator} ({wrong.summary}). "
                + _advice(wrong, plan)
            )
        count += len(found)
    print(f"on {where}, all {count} comparisons agree with onnxruntime")
    if floats:
        _show_cost(floats.cost(cases[0], verifier.run, given is None), least, given is not None)
    else:
        print("what quantization cost was not checked: for that, add --against FLOAT.onnx")
