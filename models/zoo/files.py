"""Exporting the zoo's models to ONNX, and quantizing them."""

from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization as q

import tvm_int8cuda
from models.export import INPUTS_ONLY, PRODUCTS, SYMMETRIC, Reader
from models.zoo.catalogue import MODELS, load, sample

_LAYERS = ["MatMul", "Gemm", "Conv"]
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},  # ours, with no samples
    "calibrated": {},  # ours, with samples, which convolutions need. The others are onnxruntime's.
    "dynamic": {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gather"]},
    # The feed-forward's down projections stay float, as a trained MPNet needs for accuracy.
    "dynamic-floatdown": {"per_channel": True},
    # What Optimum's dynamic quantizer gives: attention's products are quantized too.
    "optimum": {"per_channel": True, "extra_options": {"MatMulConstBOnly": False}},
    "qdq": PRODUCTS | {"extra_options": INPUTS_ONLY},
    # Attention stays float.
    "qdq-linear": PRODUCTS | {"extra_options": INPUTS_ONLY | {"MatMulConstBOnly": True}},
    "qdq-inputs": {
        "per_channel": True,
        "op_types_to_quantize": _LAYERS,
        "extra_options": SYMMETRIC | {"OpTypesToExcludeOutputQuantization": _LAYERS},
    },
    "qdq-all": {"per_channel": True, "extra_options": SYMMETRIC},
    "qdq-default": {},
    "qoperator": {"quant_format": q.QuantFormat.QOperator, "activation_type": q.QuantType.QUInt8},
}


@torch.no_grad()
def export(name: str, layers: int, path: Path, opset: int = 17, dynamo: bool = False) -> None:
    """The batch is free, and so is a text's length, as `seq`, and a line's `width`."""
    feeds = sample(name, 2, 1)
    axes = {0: "batch", 1: "seq"} if "input_ids" in feeds else {0: "batch"}
    if MODELS[name].free_width:
        axes[3] = "width"
    free = (
        {"dynamic_shapes": (tuple(axes for _ in feeds),), "external_data": False}
        if dynamo
        else {"dynamic_axes": dict.fromkeys(feeds, axes) | {"output": {0: "batch"}}}
    )
    torch.onnx.export(
        load(name, layers),
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=list(feeds),
        output_names=["output"],
        opset_version=opset,
        dynamo=dynamo,
        **free,
    )


def _left_in_float(recipe: str, graph: onnx.GraphProto) -> list[str]:
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    weights = {n.name: shapes.get(n.input[1]) for n in graph.node if n.op_type == "MatMul"}
    return {
        "qdq-linear": [name for name, shape in weights.items() if not shape],
        "dynamic-floatdown": [name for name, s in weights.items() if s and s[0] > s[1]],
    }.get(recipe, [])


def quantize(name: str, recipe: str, floats: Path, path: Path) -> None:
    if recipe in ("default", "calibrated"):
        samples = [sample(name, 1, seed) for seed in (1, 2)] if recipe == "calibrated" else None
        # Random convolutions magnify any noise, so the usual bar would leave many in float.
        onnx.save(tvm_int8cuda.quantize(floats, samples, min_cosine=0 if samples else None), path)
        return
    # Given a path, onnxruntime writes beside it, where another recipe may be at work.
    model = onnx.load(floats)
    options = RECIPES[recipe] | {"nodes_to_exclude": _left_in_float(recipe, model.graph)}
    if recipe.startswith(("dynamic", "optimum")):
        q.quantize_dynamic(model, path, **options)
    else:
        q.quantize_static(model, path, Reader(sample(name, 2, seed) for seed in (1, 2)), **options)
