"""Partitions a Relax module: each run of dataflow bindings is read, fused and written back."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

from tvm import relax

from ...graph.ir import Graph, Node
from ...passes import canonicalize, fuse
from ...strategy.selection import Strategy
from ...support.errors import unknown_name
from .emit import Emitter
from .lift import Lifter


class _Partitioner:
    def __init__(self, module: Any, strategy: Strategy, floats: str) -> None:
        self.builder, self.strategy, self.floats = relax.BlockBuilder(module), strategy, floats
        self.functions: dict[Any, Any] = {}

    def run(self, function: Any, bindings: list[Any], users: Any) -> None:
        lifter = Lifter(dict(function.attrs.get("tir_var_upper_bound", {})))
        for binding in bindings:
            lifter.add(binding)
        defined = {binding.var for binding in bindings}
        results = [
            b.var
            for b in bindings
            if not isinstance(b.var, relax.DataflowVar) or not set(users.get(b.var, ())) <= defined
        ]
        graph = Graph(
            {str(i): node for i, node in enumerate(lifter.inputs.values())},
            {str(i): lifter.nodes[var] for i, var in enumerate(results)},
        )
        canonicalize(graph)
        fuse(graph, self.strategy, self.floats)
        for note in graph.notes:
            warnings.warn(f"int8cuda: {note}", stacklevel=1)
        if not any(graph.find("kernel")):
            for binding in bindings:
                self.builder.emit_normalized(binding)
            return

        emitter = Emitter(self.builder, self.strategy, lifter.symbols, self.functions)
        emitter.values.update((node, var) for var, node in lifter.inputs.items())
        bound = set(lifter.inputs)

        def bind(var: Any, node: Node) -> None:
            """Gives a variable its new value, so that whatever reads it needs no change."""
            if var not in bound:
                bound.add(var)
                self.builder.emit_normalized(relax.VarBinding(var, emitter.value(node)))

        def foreign(node: Node) -> Any:
            for var, operand in zip(node.attrs["reads"], node.inputs, strict=True):
                bind(var, operand)
            bound.add(node.attrs["binding"].var)
            self.builder.emit_normalized(node.attrs["binding"])
            return node.attrs["binding"].var

        emitter.emit(graph, foreign)
        for var, node in zip(results, graph.outputs.values(), strict=True):
            bind(var, node)

    def rewrite(self, function: Any) -> Any:
        blocks = []
        self.builder.begin_scope(function.params)
        for block in function.body.blocks:
            if not isinstance(block, relax.DataflowBlock):
                blocks.append(block)
                continue
            users = relax.analysis.udchain(block)
            self.builder._begin_dataflow_block()
            # A match_cast defines symbols, so nothing may move across one.
            for is_cast, run in itertools.groupby(
                block.bindings, lambda b: isinstance(b, relax.MatchCast)
            ):
                if is_cast:
                    for binding in run:
                        self.builder.emit_normalized(binding)
                else:
                    self.run(function, list(run), users)
            blocks.append(self.builder._end_block())
        self.builder.end_scope()
        body = relax.SeqExpr(blocks, function.body.body)
        rebuilt = relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs
        )
        return self.builder.normalize(rebuilt)


def bound(module: Any, params: Mapping[str, Any]) -> Any:
    known = [each.name for each in module["main"].params]
    for name in params:
        if isinstance(name, str) and name not in known:
            raise unknown_name(name, known)
    return relax.transform.BindParams("main", dict(params))(module)


def partition(module: Any, strategy: Strategy, floats: str) -> Any:
    module = relax.transform.ConvertToDataflow(1)(module)
    partitioner = _Partitioner(module, strategy, floats)
    for name, function in module.functions_items():
        if isinstance(function, relax.Function) and not {"Codegen", "Primitive"} & set(
            function.attrs.keys()
        ):
            partitioner.builder.update_func(name, partitioner.rewrite(function))
    strategy.warn_if_records_are_unused()
    return relax.transform.CanonicalizeBindings()(partitioner.builder.get())
