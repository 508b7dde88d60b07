"""An ONNX model in a form that is cheap to copy and to edit: its nodes, and its constants as arrays."""

import copy
import graphlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..support.errors import Int8CudaError

Operand = str | np.ndarray | np.generic


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH)


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and all that the nodes in its branches read."""
    inner = [name for graph in subgraphs(node) for each in graph.node for name in reads(each)]
    return [name for name in (*node.input, *inner) if name]


class Network:
    """Constants are never changed in place, so copies share them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.constants = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        self.nodes = [copy.deepcopy(node) for node in graph.node]
        self.inputs = [copy.deepcopy(v) for v in graph.input if v.name not in self.constants]
        self.outputs = [copy.deepcopy(v) for v in graph.output]
        self.opset = next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
        self._header = helper.make_model(
            onnx.GraphProto(name=graph.name or "model"),
            opset_imports=model.opset_import,
            ir_version=max(model.ir_version, 7),  # from 4 on, weights need not be inputs
        )
        self._header.metadata_props.extend(model.metadata_props)
        self._names = {*self.constants, *(value.name for value in self.inputs)}
        self._names |= {name for n in self.nodes for name in (n.name, *n.output, *reads(n))}
        self.tidy()

    def copy(self) -> "Network":
        other = copy.copy(self)
        other.nodes = [copy.deepcopy(node) for node in self.nodes]
        other.constants, other._names = dict(self.constants), set(self._names)
        other.tidy()
        return other

    def tidy(self) -> None:
        """Sorts the nodes, drops what no output needs, and renews `producer` and `readers`."""
        places = {name: i for i, node in enumerate(self.nodes) for name in node.output}
        needs: dict[int, list[int]] = {}
        stack = [places[value.name] for value in self.outputs if value.name in places]
        while stack:
            if (i := stack.pop()) not in needs:
                needs[i] = [places[name] for name in reads(self.nodes[i]) if name in places]
                stack += needs[i]
        order = sorted(needs)
        if any(before >= i for i in order for before in needs[i]):
            try:
                order = list(graphlib.TopologicalSorter(needs).static_order())
            except graphlib.CycleError as error:
                raise Int8CudaError(
                    "the model is damaged: its nodes form a circle. Export it again."
                ) from error
        self.nodes = [self.nodes[i] for i in order]
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                self.readers[name].append(node)
        self.constants = {
            name: array
            for name, array in self.constants.items()
            if name in self.readers or self.is_output(name)
        }

    def is_output(self, name: str) -> bool:
        return any(value.name == name for value in self.outputs)

    def op_behind(self, name: str) -> str | None:
        return self.producer[name].op_type if name in self.producer else None

    def fresh(self, stem: str) -> str:
        name, count = stem, 1
        while name in self._names:
            name, count = f"{stem}_{count}", count + 1
        self._names.add(name)
        return name

    def constant(self, value: Operand, stem: str) -> str:
        if isinstance(value, str):
            return value
        name = self.fresh(stem)
        self.constants[name] = np.asarray(value)
        return name

    def add(
        self, op: str, inputs: Sequence[Operand], stem: str, output: str = "", **attributes: Any
    ) -> str:
        """Appends a node, and gives its output. Arrays among the inputs become constants."""
        name = self.fresh(f"{stem}/{op}")
        operands = [self.constant(each, f"{name}/constant") for each in inputs]
        self.nodes.append(helper.make_node(op, operands, [output or name], name, **attributes))
        return output or name

    def detach(self, name: str) -> str:
        """Renames what a node writes, so that new nodes can compute `name` from it."""
        node, renamed = self.producer[name], self.fresh(f"{name}/before")
        node.output[list(node.output).index(name)] = renamed
        self.producer[renamed] = self.producer.pop(name)
        return renamed

    def rename(self, names: Mapping[str, str]) -> None:
        for node in self.nodes:
            for tensors in (node.input, node.output):
                tensors[:] = [names.get(name, name) for name in tensors]
        self.tidy()

    def to_model(self, outside: int | None = None) -> onnx.ModelProto:
        """Constants of over `outside` bytes are only declared, as external data."""
        model = copy.deepcopy(self._header)
        model.graph.node.extend(self.nodes)
        model.graph.input.extend(self.inputs)
        model.graph.output.extend(self.outputs)
        for name, array in self.constants.items():
            if outside is None or array.nbytes <= outside:
                model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
                continue
            model.graph.initializer.add(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=TensorProto.EXTERNAL,
            ).external_data.add(key="location", value="memory")
        return model
