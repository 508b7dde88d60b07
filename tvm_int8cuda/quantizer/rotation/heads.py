"""Finding each attention, and which columns of which layer are the heads of its V.

Between a projection and attention, exporters only move elements, but in many ways. So one run with
numbered columns shows where they go.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...problems import Arrays
from ..network import Network, readers, with_subgraphs
from ..running import Runner
from .parts import Linear, only_reader

Use = tuple[ir.Node | None, int]  # no node reads a model's output
_MOVES = ("Reshape", "Transpose", "Split", "Slice", "Gather", "Squeeze", "Unsqueeze", "Expand")


@dataclass(frozen=True)
class Attention:
    """The input of `out` is averages, over tokens, of columns of `v` that nothing else reads."""

    v: Linear
    heads: np.ndarray  # those columns, as [heads, size]
    out: Linear
    sources: np.ndarray  # for each column of the input of `out`, its place in heads.ravel()


def _varying(net: Network) -> set[ir.Value]:
    """The tensors that depend on more of the inputs than their shapes."""
    found = set(net.graph.inputs)
    for node in net.graph:
        inputs = (value for each in with_subgraphs(node) for value in each.inputs)
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(inputs):
            found.update(node.outputs)
    return found


def _weighing(softmax: ir.Node) -> ir.Node | None:
    """The product that reads the probabilities, past reshapes and PyTorch's guard against NaN."""
    x = softmax.outputs[0]
    ops = {node.op_type: node for node in readers(x)}
    if len(readers(x)) == 2 and set(ops) == {"IsNaN", "Where"} and ops["Where"].inputs[2] is x:
        if only_reader(ops["IsNaN"].outputs[0]) == ops["Where"]:
            x = ops["Where"].outputs[0]
    while (node := only_reader(x)) and node.op_type == "Reshape":
        x = node.outputs[0]
    return node if node and node.op_type == "MatMul" and node.inputs[0] is x else None


def _averages(net: Network, linears: Mapping[ir.Node, Linear]) -> Iterator[tuple[ir.Node, Linear]]:
    """Each product with a softmax, and the layer that alone reads it."""
    for node in net.graph:
        if node.op_type == "Softmax" and (product := _weighing(node)):
            x = product.outputs[0]
            while (reader := only_reader(x)) and reader.op_type in ("Reshape", "Transpose"):
                x = reader.outputs[0]
            if reader and reader in linears and node.attributes.get_int("axis", -1) in (-1, 3):
                yield product, linears[reader]


def _uses(linear: Linear, varying: set[ir.Value]) -> dict[Use, ir.Value]:
    """What reads the layer's output, however that was moved on the way."""
    found, queue = {}, [linear.output]
    for x in queue:
        for node, place in x.uses():
            is_fixed = varying.isdisjoint(node.inputs[1:]) and node.graph is x.graph
            if node.op_type in _MOVES and is_fixed:
                queue += node.outputs
            elif node.op_type != "Shape":
                found[node, place] = x
        if x.is_graph_output():
            found[None, len(found)] = x
    return found


def _attention(
    v: Linear, out: Linear, values: np.ndarray, others: list[np.ndarray], context: np.ndarray
) -> Attention | None:
    """From the numbers of V's columns in the product's operand, its other uses, and the result."""
    if not values.size or values.ndim < 3 or (values != values[..., :1, :]).any():
        return None
    size = values.shape[-1]
    heads = np.unique(values[..., 0, :].reshape(-1, size), axis=0).astype("int64")
    places = np.full(v.columns, -1)
    places[heads.ravel()] = range(heads.size)
    is_shared = any((places[each.astype("int64")] >= 0).any() for each in others)
    if is_shared or (places >= 0).sum() < heads.size or out.rows % size:
        return None
    # An average of equal rows is that row. A row that is masked throughout may be zeros.
    rows = np.rint(context.reshape(-1, out.rows))
    numbers = rows.max(0)
    is_whole = (numbers.reshape(-1, 1, size) == heads).all(2).any(1).all()
    if not is_whole or (rows[rows.any(1)] != numbers).any():
        return None
    return Attention(v, heads, out, places[numbers.astype("int64")])


def find_attentions(
    net: Network, linears: Mapping[ir.Node, Linear], feed: Arrays
) -> list[Attention]:
    varying = _varying(net)
    uses = {linear: _uses(linear, varying) for linear in linears.values()}
    source = {use: linear for linear, found in uses.items() for use in found}
    candidates = [
        (source[product, 1], (product, 1), out)
        for product, out in _averages(net, linears)
        if (product, 1) in source
    ]
    if not candidates:
        return []
    numbered, shown = net.copy(), [out.input.name for *_, out in candidates]
    for v in {v: None for v, *_ in candidates}:
        shown += [x.name for x in uses[v].values()]
        output = numbered.values[v.output.name]
        numbers = numbered.replace(output)
        inputs = np.arange(v.columns, dtype="float32"), numbered.add("Shape", [output], "numbers")
        numbered.add("Expand", inputs, "numbers", numbers)
    numbered.clean_up()
    seen = Runner(numbered, shown)(feed)
    found = []
    for v, use, out in candidates:
        others = [seen[x.name] for each, x in uses[v].items() if each != use]
        found.append(_attention(v, out, seen[uses[v][use].name], others, seen[out.input.name]))
    return list(filter(None, found))
