"""What relay.build made, as a list of calls on tensors whose memory can be the caller's.

TVM's graph executor can only run all of its calls at once, and so can neither leave some out of a
CUDA graph nor time one by itself.
"""

import collections
import ctypes
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm._ffi.runtime_ctypes import DataType, TVMArray

_RESHAPE = "__nop"


@dataclass(frozen=True)
class Call:
    name: str
    function: Any
    tensors: Sequence[Any]
    is_outer: bool  # it touches an input or an output, whose address changes from call to call

    def __call__(self) -> None:
        self.function(*self.tensors)


def address_of(array: Any) -> int:
    return (array.handle.contents.data or 0) + array.handle.contents.byte_offset


def view(address: int, shape: Sequence[int], dtype: str, device: Any) -> Any:
    """A tensor of TVM's that does not own its memory."""
    extents = (ctypes.c_int64 * len(shape))(*shape)
    described = TVMArray(address, device, len(shape), DataType(dtype), extents)
    tensor = tvm.nd.NDArray(ctypes.pointer(described), is_view=True)
    tensor.described = described  # which keeps it alive
    return tensor


class RelayGraph:
    """Its tensors are numbered as in the graph's JSON. A reshape shares the memory of its source."""

    def __init__(self, factory: Any, inputs: int, device: Any) -> None:
        graph = json.loads(factory["get_graph_json"]())
        nodes, first = graph["nodes"], graph["node_row_ptr"]
        shapes, dtypes, plan = (graph["attrs"][key][1] for key in ("shape", "dltype", "storage_id"))
        source, named, calls = list(range(len(shapes))), {}, []
        for i, node in enumerate(nodes):
            read = [first[producer] + index for producer, index, _ in node["inputs"]]
            if node["op"] == "null":
                named[node["name"]] = first[i]
            elif node["attrs"]["func_name"] == _RESHAPE:
                source[first[i]] = source[read[0]]
            else:
                calls.append((node["attrs"]["func_name"], [*read, *range(first[i], first[i + 1])]))

        # The caller's tensors are the inputs, of which TVM drops the unused, and then the outputs.
        places = {named[f"input{i}"]: i for i in range(inputs) if f"input{i}" in named}
        self._tensors = [view(0, *each, device) for each in zip(shapes, dtypes, strict=True)]
        sizes = [math.prod(s) * np.dtype(t).itemsize for s, t in zip(shapes, dtypes, strict=True)]
        self._copied: list[
            tuple[int, Any, int]
        ] = []  # outputs that no call computes for them alone
        for place, (producer, index, _) in enumerate(graph["heads"], inputs):
            tensor = source[first[producer] + index]
            if tensor in places or tensor in named.values():
                self._copied.append((place, self._tensors[tensor], sizes[tensor]))
            else:
                places[tensor] = place

        needed = collections.Counter[int]()
        for tensor in set(source) - places.keys():
            needed[plan[tensor]] = max(needed[plan[tensor]], sizes[tensor], 1)
        self._memory = {key: tvm.nd.empty((size,), "uint8", device) for key, size in needed.items()}
        self._outer: list[tuple[Any, int]] = []
        for tensor, root in zip(self._tensors, source, strict=True):
            if root in places:
                self._outer.append((tensor.described, places[root]))
            else:
                tensor.described.data = address_of(self._memory[plan[root]])
        for name, weights in factory["get_graph_params"]().items():
            if name in named:
                weights.copyto(self._tensors[named[name]])

        self._library = factory.imported_modules[0]  # the factory has a host copy of the weights
        self.calls = [
            Call(
                name,
                self._library.get_function(name, query_imports=True),
                [self._tensors[each] for each in used],
                any(source[each] in places for each in used),
            )
            for name, used in calls
        ]

    def point_at(self, addresses: Sequence[int]) -> list[tuple[int, int, int]]:
        """Takes those of the inputs and outputs. Gives the copies to make: to, from, and bytes."""
        for described, place in self._outer:
            described.data = addresses[place]
        return [(addresses[place], address_of(x), size) for place, x, size in self._copied if size]
