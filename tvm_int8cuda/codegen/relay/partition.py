"""Partitions a Relay module: its main function is read, fused and written back."""

import warnings
from typing import Any

import tvm
from tvm import relay

from ...passes import canonicalize, fuse
from ...strategy.selection import Strategy
from .emit import Emitter
from .lift import lift


def partition(module: Any, strategy: Strategy, floats: str) -> Any:
    module = relay.transform.InferType()(module)
    main, graph = module["main"], lift(module["main"])
    canonicalize(graph)
    fuse(graph, strategy, floats)
    for note in graph.notes:
        warnings.warn(f"int8cuda: {note}", stacklevel=1)
    if not any(graph.find("kernel")):
        return module
    result = tvm.IRModule(dict(module.functions.items()), module.type_definitions)
    emitter = Emitter(strategy, use_qnn=True)
    emitter.values.update(zip(graph.inputs.values(), main.params, strict=True))
    result["main"] = relay.Function(main.params, emitter.emit(graph)[0], attrs=main.attrs)
    strategy.warn_if_records_are_unused()
    return relay.transform.InferType()(result)
