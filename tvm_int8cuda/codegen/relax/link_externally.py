"""Points a lowered module at functions that we build ourselves."""

from typing import Any

import tvm
from tvm import relax


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, module: Any, external: dict[str, str]) -> None:
        super().__init__(module)
        self.external, self.regions = external, 0

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if isinstance(call.op, relax.GlobalVar) and call.op.name_hint in self.external:
            callee = relax.ExternFunc(self.external[call.op.name_hint])
            return relax.Call(callee, call.args, None, [relax.TupleType([])])
        builtin = getattr(call.op, "name", "") == "relax.call_builtin_with_ctx"
        if not builtin or call.args[0].global_symbol != "vm.builtin.cuda_graph.run_or_capture":
            return call
        # The VM keeps whatever it is asked to allocate once, so it can own a cache of graphs too.
        self.regions += 1
        maker = relax.Tuple(
            [relax.ExternFunc("int8cuda_new_graph_cache"), relax.prim_value(-self.regions)]
        )
        keep = relax.ExternFunc("vm.builtin.cuda_graph.get_cached_alloc")
        cache = self.builder_.emit(relax.Call(call.op, [keep, maker], None, [relax.AnyType()]))
        closure, inputs, _, *sizes = call.args[1].fields
        arguments = relax.Tuple([cache, closure, inputs, *sizes])
        return relax.Call(
            call.op, [relax.ExternFunc("int8cuda_run_graph"), arguments], None, call.ty_args
        )


def link_externally(module: Any, external: dict[str, str]) -> Any:
    """TIR functions become calls to the names in `external`, and CUDA graphs use our cache."""
    rewriter = _Rewriter(module, external)
    functions = {
        name: rewriter.visit_expr(function) if isinstance(function, relax.Function) else function
        for name, function in module.functions_items()
        if name.name_hint not in external
    }
    return tvm.IRModule(functions, module.attrs, module.global_infos)
