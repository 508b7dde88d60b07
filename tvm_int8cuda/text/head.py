"""Adds a model's pooling and last layers to its ONNX graph, so only vectors leave the GPU."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..hub.extras import require
from ..hub.repository import Repository
from ..problems import Arrays
from .description import Description, Module, lacking, pooling_modes

PREFIX = "text_model/"  # of the names that are added
MASK, PROMPT_LENGTH = "attention_mask", "prompt_length"


class _Writer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph, self._numbers = model.graph, itertools.count()
        self._opset = next(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array, name = np.asarray(value), f"{PREFIX}constant_{next(self._numbers)}"
        array = array.astype("int64" if array.dtype.kind == "i" else "float32")
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        name, names = f"{PREFIX}{op}_{next(self._numbers)}", list(map(self._name, inputs))
        self.graph.node.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def reduce(self, op: str, x: str, keepdims: int = 0) -> str:
        """Along the second axis."""
        if self._opset >= (13 if op == "ReduceSum" else 18):
            return self(op, x, [1], keepdims=keepdims)
        return self(op, x, axes=[1], keepdims=keepdims)

    def floats(self, x: str) -> str:
        return self("Cast", x, to=TensorProto.FLOAT)


def _gelu(op: _Writer, x: str) -> str:
    return op("Mul", op("Mul", x, 0.5), op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0))


_ACTIVATIONS: dict[str, Callable[[_Writer, str], str]] = {
    "Identity": lambda op, x: x,
    "Tanh": lambda op, x: op("Tanh", x),
    "ReLU": lambda op, x: op("Relu", x),
    "LeakyReLU": lambda op, x: op("LeakyRelu", x),
    "Sigmoid": lambda op, x: op("Sigmoid", x),
    "SiLU": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "GELU": _gelu,
}


def _pooled(op: _Writer, hidden: str, mode: str, skips_prompt: bool) -> str | None:
    """Padding is on the right. Each pooling blanks it or reads only the first token, so that the
    compiler can prove that it may be skipped."""
    if mode == "cls" and not skips_prompt:
        return op("Gather", hidden, 0, axis=1)
    mask = op("Reshape", MASK, [0, 0, 1])
    real = op("Cast", mask, to=TensorProto.BOOL)
    weights = op.floats(real)
    length = op("Gather", op("Shape", MASK), 1)
    places = op("Reshape", op.floats(op("Range", 0, length, 1)), [1, -1, 1])
    if mode == "lasttoken":
        last = op("Sub", op.reduce("ReduceSum", weights, 1), 1.5)
        weights = op("Mul", weights, op.floats(op("Greater", places, last)))
    if skips_prompt:
        start = op("Reshape", op.floats(PROMPT_LENGTH), [0, 1, 1])
        is_text = op("Greater", places, op("Sub", start, 0.5))
        weights = op("Mul", weights, op.floats(is_text))
    if mode == "cls":
        weights = op("Mul", weights, op.floats(op("Less", places, op("Add", start, 0.5))))
    if mode == "max":
        lowest = np.finfo("float32").min
        hidden = op("Where", real, hidden, lowest)
        return op.reduce(
            "ReduceMax", op("Where", is_text, hidden, lowest) if skips_prompt else hidden
        )
    hidden = op("Where", real, hidden, 0.0)
    if mode == "weightedmean":
        weights = op("Mul", weights, op("Add", places, 1.0))
    if skips_prompt or mode in ("weightedmean", "lasttoken"):
        hidden = op("Mul", hidden, weights)
    total, count = op.reduce("ReduceSum", hidden), op("Max", op.reduce("ReduceSum", weights), 1e-9)
    return {
        "cls": total,
        "lasttoken": total,
        "mean": op("Div", total, count),
        "weightedmean": op("Div", total, count),
        "mean_sqrt_len_tokens": op("Div", total, op("Sqrt", count)),
    }.get(mode)


def _weights(repository: Repository, module: Module) -> Arrays:
    folder, job = repository.fetch_weights(module.part), f"reading a {module.kind} module"
    if (file := folder / "model.safetensors").exists():
        tensors = require("safetensors.numpy", job, "hub").load_file(file)
        return {name: x.astype("float32") for name, x in tensors.items()}
    tensors = require("torch", job, "hub").load(
        folder / "pytorch_model.bin", "cpu", weights_only=True
    )
    return {name: x.float().numpy() for name, x in tensors.items()}


def _dense(op: _Writer, x: str, repository: Repository, module: Module) -> str:
    named, weights = module.config.get("activation_function", ""), _weights(repository, module)
    activation = named.rpartition(".")[2] if named else "Tanh"
    if activation not in _ACTIVATIONS or (named and not named.startswith("torch.")):
        raise lacking(repository, f"the activation {named}")
    y = op("MatMul", x, weights["linear.weight"].T)
    if "linear.bias" in weights:
        y = op("Add", y, weights["linear.bias"])
    y = _ACTIVATIONS[activation](op, y)
    if "residual.weight" in weights:
        x = op("MatMul", x, weights["residual.weight"].T)
    return op("Add", y, x) if module.config.get("use_residual") else y


def _layer_norm(op: _Writer, x: str, weights: Arrays) -> str:
    centred = op("Sub", x, op.reduce("ReduceMean", x, 1))
    variance = op.reduce("ReduceMean", op("Mul", centred, centred), 1)
    normed = op("Div", centred, op("Sqrt", op("Add", variance, 1e-5)))
    return op("Add", op("Mul", normed, weights["norm.weight"]), weights["norm.bias"])


def _pooling(op: _Writer, hidden: str, repository: Repository, module: Module) -> str:
    if skips_prompt := not module.config.get("include_prompt", True):
        shape: list[str | int] = ["batch", 1]
        op.graph.input.append(
            helper.make_tensor_value_info(PROMPT_LENGTH, TensorProto.INT64, shape)
        )
    parts = {mode: _pooled(op, hidden, mode, skips_prompt) for mode in pooling_modes(module.config)}
    for mode in (mode for mode, part in parts.items() if part is None):
        raise lacking(repository, f"the pooling {mode!r}")
    first, *others = parts.values()
    return op("Concat", first, *others, axis=1) if others else str(first)


def _drop_unread(graph: onnx.GraphProto) -> None:
    """Of the added nodes."""
    read = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if (node := graph.node[index]).name.startswith(PREFIX) and read.isdisjoint(node.output):
            del graph.node[index]
        else:
            read.update(node.input)
    for index in reversed(range(len(graph.initializer))):
        if (name := graph.initializer[index].name).startswith(PREFIX) and name not in read:
            del graph.initializer[index]


def add_head(model: onnx.ModelProto, repository: Repository, description: Description) -> None:
    """The model's only output is the transformer's. It becomes one vector for each text."""
    op = _Writer(model)
    x = op.floats(model.graph.output[0].name)
    feature = "scores" if description.output == "logits" else "sentence_embedding"
    for module in description.head:
        reads = module.config.get("module_input_name") or "sentence_embedding"
        if module.kind == "Pooling":
            x = _pooling(op, x, repository, module)
        elif reads != feature:
            raise lacking(repository, f"a {module.kind} module on {reads}")
        elif module.kind == "Dense":
            x = _dense(op, x, repository, module)
        elif module.kind == "LayerNorm":
            x = _layer_norm(op, x, _weights(repository, module))
        else:
            x = op("Div", x, op("Max", op.reduce("ReduceL2", x, 1), 1e-12))
        feature = module.config.get("module_output_name") or reads
    if feature != ("scores" if description.is_cross_encoder else "sentence_embedding"):
        raise lacking(repository, f"a last module that gives {feature}")
    name = f"{PREFIX}{feature}"
    model.graph.node.append(helper.make_node("Identity", [x], [name], name))
    del model.graph.output[:]
    model.graph.output.append(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", None])
    )
    _drop_unread(model.graph)
