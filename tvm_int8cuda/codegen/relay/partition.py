"""Partitions a Relay module: its main function is read, fused and written back."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relay

from ...graph.ir import Graph
from ...passes import canonicalize, fuse
from ...strategy.selection import Strategy
from .emit import Emitter
from .lift import lift_outputs


def read(params: Sequence[Any], outputs: Sequence[Any]) -> Graph:
    graph = lift_outputs(params, dict(zip(map(str, range(len(outputs))), outputs, strict=True)))
    canonicalize(graph)
    return graph


def fused(graph: Graph, strategy: Strategy, floats: str) -> Graph:
    fuse(graph, strategy, floats)
    return graph


def emitted(graph: Graph, strategy: Strategy, params: Sequence[Any]) -> list[Any]:
    for note in graph.notes:
        warnings.warn(f"int8cuda: {note}", stacklevel=1)
    emitter = Emitter(strategy, use_qnn=True)
    emitter.values.update(zip(graph.inputs.values(), params, strict=True))
    return emitter.emit(graph)


def bound(module: Any, params: Mapping[str, Any]) -> Any:
    result = tvm.IRModule(dict(module.functions.items()), module.type_definitions)
    result["main"] = relay.build_module.bind_params_by_name(module["main"], params)
    return result


def partition(module: Any, strategy: Strategy, floats: str) -> Any:
    module = relay.transform.InferType()(module)
    main = module["main"]
    graph = fused(read(main.params, [main.body]), strategy, floats)
    (body,) = emitted(graph, strategy, main.params)
    if not any(graph.find("kernel")):
        return module
    result = tvm.IRModule(dict(module.functions.items()), module.type_definitions)
    result["main"] = relay.Function(main.params, body, attrs=main.attrs)
    strategy.warn_if_records_are_unused()
    return relay.transform.InferType()(result)
