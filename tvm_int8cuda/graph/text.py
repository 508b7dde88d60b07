"""A graph as text, with a line for each node."""

import numpy as np

from .ir import Graph, Node


def _attribute(name: str, value: object) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 8 else "..."
    return f"{name}={value}"


def as_text(graph: Graph) -> str:
    numbers = {node: f"%{i}" for i, node in enumerate(graph.nodes())}
    inputs = {node: name for name, node in graph.inputs.items()}

    def line(node: Node) -> str:
        parts = [numbers[each] for each in node.inputs]
        parts += [_attribute(name, value) for name, value in node.attrs.items()]
        kind = f": {node.dtype}{list(node.shape)}" if node.dtype else ""
        name = inputs.get(node, node.name)
        comment = f"  # {name!r}" if name else ""
        return f"{numbers[node]}{kind} = {node.op}({', '.join(parts)}){comment}"

    outputs = [f"output {name!r} = {numbers[node]}" for name, node in graph.outputs.items()]
    return "\n".join([*map(line, numbers), *outputs, ""])
