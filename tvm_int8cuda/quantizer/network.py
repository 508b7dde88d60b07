"""An ONNX model in onnx-ir, and the few edits that the recipes are made of."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

Operand: TypeAlias = ir.Value | np.ndarray | np.generic
LARGE = 2**16  # bytes of a constant


def array_of(value: ir.Value | None) -> Any:
    """A constant's array, or None for any other value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.is_initializer()


def is_shared_matrix(value: ir.Value) -> bool:
    return len(value.const_value.shape) > 1 and len(value.uses()) > 1


def label_of(node: ir.Node) -> str:
    return node.name or node.outputs[0].name


def bias_of(node: ir.Node) -> ir.Value | None:
    """The optional third input of a Gemm, a convolution or a norm."""
    return node.inputs[2] if len(node.inputs) > 2 else None


def producer_op(value: ir.Value) -> str | None:
    return None if (node := value.producer()) is None else node.op_type


def readers(value: ir.Value, but: Collection[str] = ()) -> list[ir.Node]:
    """A node for each use of its elements, without the nodes whose output is named in `but`."""
    nodes = (node for node, _ in value.uses())
    return [n for n in nodes if n.op_type != "Shape" and n.outputs[0].name not in but]


def with_subgraphs(node: ir.Node) -> Iterator[ir.Node]:
    """The node, and all that its branches hold."""
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.value.all_nodes()


def branches_of(node: ir.Node) -> list[ir.Graph]:
    return [each.value for each in node.attributes.values()] if node.op_type == "If" else []


def _nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for branch in branches_of(node):
            yield from _nodes(branch)
        yield node


class Network:
    """Arrays are never changed in place, so copies share them."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.opset = model.opset_imports.get("") or model.opset_imports["ai.onnx"]
        self._names = {node.name for node in self.graph.all_nodes()}
        self._names.update(ir.convenience.create_value_mapping(self.graph))
        self.clean_up()

    def copy(self) -> "Network":
        other = copy.copy(self)
        other.model, other._names = self.model.clone(), set(self._names)
        other.graph = other.model.graph
        other.values = ir.convenience.create_value_mapping(other.graph)
        return other

    def nodes(self) -> Iterator[ir.Node]:
        """In order, with what an If's branches hold just before it. A loop's body is left out."""
        return _nodes(self.graph)

    def clean_up(self) -> None:
        """Sorts the nodes, and drops what no output needs. Edits end with this."""
        self.graph.sort()
        # Not RemoveUnusedNodesPass, which also takes a batch norm out of training mode.
        for node in reversed(list(self.nodes())):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                for each in with_subgraphs(node):
                    each.resize_inputs(0)
                node.graph.remove(node)
        for name, value in list(self.graph.initializers.items()):
            if not (value.uses() or value.is_graph_output()):
                del self.graph.initializers[name]
        self.values: dict[str, ir.Value] = ir.convenience.create_value_mapping(self.graph)

    def unique_name(self, stem: str) -> str:
        name, count = stem, 1
        while name in self._names:
            name, count = f"{stem}_{count}", count + 1
        self._names.add(name)
        return name

    def constant(self, operand: Operand, stem: str) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        return self._initializer(ir.Tensor(np.asarray(operand)), stem)

    def derived(
        self,
        source: ir.Value,
        change: Callable[[np.ndarray], np.ndarray],
        word: str,
        shape: Sequence[int] | None = None,
    ) -> ir.Value:
        """A float constant made from another. A large one is computed anew whenever it is read.

        So the weights are in memory only once, however often they are changed.
        """
        old, stem = source.const_value, f"{source.name}/{word}"
        if old.nbytes <= LARGE:
            return self.constant(change(old.numpy()), stem)
        dims = ir.Shape(old.shape if shape is None else shape)
        new = ir.LazyTensor(lambda: ir.Tensor(change(old.numpy())), ir.DataType.FLOAT, dims)
        return self._initializer(new, stem)

    def _initializer(self, tensor: ir.TensorProtocol, stem: str) -> ir.Value:
        value = ir.Value(name=self.unique_name(stem), const_value=tensor)
        value.dtype, value.shape = tensor.dtype, tensor.shape
        self.graph.register_initializer(value)
        return value

    def add(
        self,
        op: str,
        inputs: Sequence[Operand],
        stem: str,
        output: ir.Value | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Appends a node, and returns its output. Arrays among the inputs become constants.

        It goes into the innermost branch that any of its inputs is in.
        """
        name = self.unique_name(f"{stem}/{op}")
        operands = [self.constant(each, f"{name}/constant") for each in inputs]
        output = output or ir.Value(name=name)
        inner = {value.graph for value in (*operands, output)} - {self.graph, None}
        graph = (
            [each for each in self.graph.subgraphs() if each in inner][-1] if inner else self.graph
        )
        graph.append(ir.node(op, operands, attributes, outputs=[output], name=name))
        return output

    def replace(self, old: ir.Value, new: ir.Value | None = None) -> ir.Value:
        """`new` takes the name, type and readers of `old`. By default, nothing computes it yet."""
        new, name = new or ir.Value(), old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name = self.unique_name(f"{name}/before")
        new.name, new.type, new.shape, old.type, old.shape = name, old.type, old.shape, None, None
        self.values[name] = new
        return new

    def to_proto(self) -> onnx.ModelProto:
        model = ir.to_proto(self.model)
        del model.graph.value_info[:]  # edits do not keep the types of inner tensors right
        return model
