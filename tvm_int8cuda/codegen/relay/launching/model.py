"""What relay.build made, as commands for our executor. They call our launchers directly."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ....problems import Spec
from ....runtime.signature import Signature
from ...faults import can_fault
from ...model_source import ALIGNMENT, Buffer, Memory, ModelSource, braced, tensor_argument
from .commands import CommandList

_RESHAPE = "__nop"
_MOST_SCRATCH_BUFFERS = 256  # of one function; each may waste up to ALIGNMENT


def called_functions(built: Any) -> set[str]:
    nodes = json.loads(built.get_graph_json())["nodes"]
    return {node["attrs"]["func_name"] for node in nodes if node["op"] != "null"} - {_RESHAPE}


def _add_ours(model: ModelSource, name: str, ours: CommandList, given: list[Buffer]) -> None:
    for command in ours.commands:
        kernel, slots = command.choice.kernels[0], [*command.choice.problem.slots, "workspace"]
        *tensors, workspace = ("@" if slot in command.places else "nullptr" for slot in slots)
        places = [command.places[slot] for slot in slots if slot in command.places]
        arguments = f"{braced(tensors)}, {braced(command.sizes)}, {workspace}"
        # Only the workspace has offsets. Other buffers stay shared, as outputs are placed later.
        buffers = [Buffer(given[i].memory, offset) if offset else given[i] for i, offset in places]
        text = f"call_ours({kernel.name}, {arguments}, f.stream)"
        model.add(name, text, buffers, kernel.recordable)


def model_source(
    built: Any, signature: Signature, ours: Mapping[str, CommandList]
) -> tuple[str, Iterable[np.ndarray]]:
    """Also gives the weights. `ours` has our functions' commands. The inputs are input0, input1..."""
    problems = (choice.problem for each in ours.values() for choice in each.choices)
    model = ModelSource(signature, can_fault(problems, signature.narrows))
    graph = json.loads(built.get_graph_json())
    nodes, first = graph["nodes"], graph["node_row_ptr"]
    shapes, dtypes, storage = (graph["attrs"][key][1] for key in ("shape", "dltype", "storage_id"))
    sizes = [
        Spec(tuple(shape), dtype).largest_bytes for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    named = {f"input{i}": memory for i, memory in enumerate(model.inputs)}
    for name, weight in sorted((str(name), x) for name, x in built.get_params().items()):
        named[name] = model.weight(weight)

    # Tensors are numbered as in the graph's JSON.
    planned = {key: Memory(0) for key in storage}
    buffers, calls = [Buffer(planned[key]) for key in storage], []
    for i, node in enumerate(nodes):
        read = [first[producer] + index for producer, index, _ in node["inputs"]]
        if node["op"] == "null":
            buffers[first[i]] = Buffer(named[node["name"]])
        elif node["attrs"]["func_name"] == _RESHAPE:
            buffers[first[i]] = buffers[read[0]]
        else:
            calls.append((node["attrs"]["func_name"], [*read, *range(first[i], first[i + 1])]))

    declared, scratch = dict[str, str](), Memory(0)
    metadata = {str(name): info for name, info in built.function_metadata.items()}
    for name, used in calls:
        given = [buffers[tensor] for tensor in used]
        if name in ours:
            declared |= {choice.kernels[0].name: "Launcher" for choice in ours[name].choices}
            _add_ours(model, name, ours[name], given)
            continue
        declared[name] = "int8cuda::PackedFunction"
        if size := max(map(int, metadata[name].workspace_sizes.values())):
            size += _MOST_SCRATCH_BUFFERS * ALIGNMENT
        scratch.bytes = max(scratch.bytes, size)
        tensors = braced(tensor_argument(dtypes[tensor], shapes[tensor]) for tensor in used)
        text = f"call_tvm({name}, f, {tensors}, @, {size})"
        model.add(name, text, [*given, Buffer(scratch)], recordable=False)
    model.finish([buffers[first[producer] + index] for producer, index, _ in graph["heads"]])
    for buffer, size in zip(buffers, sizes, strict=True):
        buffer.memory.bytes = max(buffer.memory.bytes, size, 1)
    declarations = "".join(f'extern "C" {kind} {name};\n' for name, kind in declared.items())
    header = '#include "codegen/relay/launching/call_tvm.cuh"\n'
    return header + declarations + model.text(), model.weights()
