"""Runs an encoder's layers on its real tokens alone, packed into the first rows of each tensor.

How many there are is known only on the GPU, so shapes and launches are the same for every mask.
"""

import contextlib
from dataclasses import replace

from ...graph import ops
from ...graph.ir import Graph, Node, Packing, in_order
from ...graph.kernels import KernelCall, base
from ...problems import Attention, MoveRows, Norm, PlaceTokens, Problem
from ...problems.elementwise import extremes
from ...strategy.selection import Strategy
from ...support import dims
from ...support.dims import Dim
from ...support.errors import Int8CudaError
from .masks import CannotSkipError, Mask, label, masking_operands, sources
from .readers import Readers, find_readers, is_by_row, stays_in_rows
from .score_limit import largest_score

PADDINGS = ("auto", "keep", "skip")
_WHOLE_TENSOR = ("range", "params", "scores")  # outputs that are never packed


def _mask_input(graph: Graph, attentions: list[KernelCall]) -> tuple[str, Node]:
    problems = [call.problem for call in attentions if isinstance(call.problem, Attention)]
    shapes = {(p.batch, length) for p in problems for length in (p.queries, p.keys)}
    if not problems or len(shapes) > 1:
        raise CannotSkipError("the model has no fused self-attention on one batch of sequences")
    if any(p.rounds_masked for p in problems):
        raise CannotSkipError("the model quantizes its masked scores, so padding keeps some weight")
    masks = {x for call in attentions for x in masking_operands(call).values()}
    found = set().union(*map(sources, masks))
    for name, node in graph.inputs.items():
        if found == {node} and node.shape in shapes:
            return name, node
    raise CannotSkipError("its attention's masks do not come from one input of batch by length")


class _Region:
    """The nodes that will work on packed rows. Reshapes are looked through."""

    def __init__(self, graph: Graph, strategy: Strategy, attentions: list[Node], rows: Dim) -> None:
        self.graph, self.strategy, self.rows = graph, strategy, rows
        self.nodes: set[Node] = set()
        order, before, after = graph.nodes(), set(in_order(attentions)), set(attentions)
        kernels = (k for k in order if k.op == "kernel" and k.attrs["problem"].packed(rows))
        wanted = set(in_order(kernels))
        outside: set[Node] = set()  # what follows the region, and so cannot feed it
        for node in order:
            if node not in after and after.isdisjoint(node.inputs):
                continue
            after.add(node)
            # A head's product with the mask stays outside, where it blanks the padding.
            meets_rows = any(x not in after and is_by_row(x, rows) for x in node.inputs)
            joins = node in before or node.op == "kernel" or (node in wanted and not meets_rows)
            if node.op in ("reshape", "output"):
                outside |= {node} if node.inputs[0] in outside else set()
            elif joins and outside.isdisjoint(node.inputs) and self._can_join(node):
                self.nodes.add(node)
            elif node in before:
                raise CannotSkipError(f"{label(node)} cannot work on packed tokens")
            else:
                outside.add(node)
        for node in reversed(order):
            if node.op == "kernel" and node not in after and self._feeds_only_rows(node):
                self.nodes |= {node} if self._can_join(node) else set()

    def holds(self, tensor: Node) -> bool:
        tensor = base(tensor)
        return (tensor.inputs[0] if tensor.op == "output" else tensor) in self.nodes

    def is_packed(self, tensor: Node) -> bool:
        return self.holds(tensor) and base(tensor).attrs.get("name") not in _WHOLE_TENSOR

    def row_operands(self, node: Node) -> list[bool] | None:
        """For each operand, whether it has a row for each token; None if rows are not kept apart."""
        if node.op == "kernel":
            problem = node.attrs["problem"]
            found = problem.packed(self.rows)
            return [name in found[1] for name in problem.inputs] if found else None
        # Rows past the live ones hold garbage, which in fp16 would pass for an overflow.
        if not (stays_in_rows(node) and is_by_row(node, self.rows)) or node.dtype == "float16":
            return None
        by_row = [x.rank > 1 and x.shape[:-1] == node.shape[:-1] for x in node.inputs]
        rest = [x for x, is_row in zip(node.inputs, by_row, strict=True) if not is_row]
        return by_row if all(dims.product(x.shape[:-1]) == 1 for x in rest) else None

    def _can_join(self, node: Node) -> bool:
        if (by_row := self.row_operands(node)) is None:
            return False
        if any(self.is_packed(x) for x, row in zip(node.inputs, by_row, strict=True) if not row):
            return False
        problem = node.attrs["problem"] if node.op == "kernel" else None
        return not problem or self.strategy.takes(problem.packed(self.rows)[0])

    def _feeds_only_rows(self, kernel: Node) -> bool:
        for output in self.graph.users(kernel):
            for reader in self.graph.readers(output):
                if reader not in self.nodes:
                    return False
                pairs = zip(reader.inputs, self.row_operands(reader) or (), strict=True)
                wanted = output.attrs["name"] not in _WHOLE_TENSOR
                if any(base(x) is output and is_row != wanted for x, is_row in pairs):
                    return False
        return True

    def exits(self) -> dict[Node, list[tuple[Node, Node]]]:
        """For each tensor that is read outside: its views, and who reads each."""
        found: dict[Node, list[tuple[Node, Node]]] = {}
        for view in self.graph.nodes():
            if view.op != "kernel" and self.holds(view):
                for user in self.graph.users(view):
                    if user.op != "reshape" and user not in self.nodes:
                        found.setdefault(base(view), []).append((view, user))
        return found


class _Packer:
    """Builds the region again, on packed rows."""

    def __init__(self, region: _Region, places: dict[str, Node], maskless: set[Node]) -> None:
        self.region, self.places, self.maskless = region, places, maskless
        self.new: dict[Node, Node] = {}
        self.calls: dict[Node, KernelCall] = {}
        self.moved: dict[Node, Node] = {}
        for node in region.graph.nodes():
            if node in region.nodes and node.op == "kernel":
                self.calls[node] = self._call(node)
                outputs = self.calls[node].outputs()
                for old in region.graph.users(node):
                    self.new[old] = outputs[old.attrs["name"]]
                    self.new[old].magnitude = old.magnitude
            elif node in region.nodes:
                pairs = zip(node.inputs, region.row_operands(node) or (), strict=True)
                inputs = tuple(self._operand(x, is_row) for x, is_row in pairs)
                self.new[node] = replace(node, inputs=inputs, origin=None)

    def _move(self, x: Node, unpacks: bool) -> Node:
        width = dims.divide(x.size, self.region.rows)
        assert width is not None
        problem = MoveRows(self.region.rows, dims.largest(width), x.dtype, unpacks)
        return KernelCall(problem, {"x": x, **self.places}, name=x.name).outputs()["out"]

    def _operand(self, x: Node, is_row: bool) -> Node:
        if base(x) in self.new:
            return ops.reshape(self.new[base(x)], x.shape)
        if is_row and base(x) not in self.moved:
            self.moved[base(x)] = self._move(base(x), unpacks=False)
        return ops.reshape(self.moved[base(x)], x.shape) if is_row else x

    def _call(self, kernel: Node) -> KernelCall:
        call = KernelCall.of(kernel)
        problem: Problem
        problem, by_row = kernel.attrs["problem"].packed(self.region.rows)
        if isinstance(problem, Norm):  # it can fetch rows from their places itself
            terms = [
                replace(term, placed=not self.region.holds(call.operands[f"data{i}"]))
                for i, term in enumerate(problem.terms)
            ]
            problem, by_row = replace(problem, terms=tuple(terms)), ()
        if kernel in self.maskless and isinstance(problem, Attention):
            problem = replace(problem, mask=None)
        operands = {name: self._operand(x, name in by_row) for name, x in call.operands.items()}
        return replace(call, problem=problem, operands=operands | self.places)

    def unpacked(self, tensor: Node) -> Node:
        if not self.region.is_packed(tensor):
            return self.new[tensor]
        graph = self.region.graph
        call = self.calls.get(tensor.inputs[0]) if tensor.op == "output" else None
        is_last = self.region.nodes.isdisjoint(graph.readers(tensor))
        only_floats = call and list(call.problem.outputs) == ["out"]
        if call and is_last and only_floats and isinstance(call.problem, Norm):
            return replace(call, problem=replace(call.problem, unpacks=True)).outputs()["out"]
        return ops.reshape(self._move(self.new[tensor], unpacks=True), tensor.shape)


def _readings(mask: Node, is_forced: bool) -> list[Mask]:
    """The widest first. Token ids may serve as the mask, but (1 - mask) * -10000 needs 0 and 1."""
    widest = extremes(mask.dtype)[1] if "int" in mask.dtype and not is_forced else 1
    return [Mask(mask, largest) for largest in dict.fromkeys([widest, 1])]


def _unseen(region: _Region, masks: list[Mask]) -> tuple[Mask, Readers]:
    """The first of these under which no output can tell."""
    exits = region.exits()
    if any("range" in k.attrs["problem"].outputs for k in region.nodes if k.op == "kernel"):
        raise CannotSkipError("the file's dynamic scales depend on the padded positions")
    if not all(map(region.is_packed, exits)):
        raise CannotSkipError("the scores of the padded positions are read outside attention")
    pairs = [pair for each in exits.values() for pair in each]
    for mask in masks[:-1]:
        with contextlib.suppress(CannotSkipError):
            return mask, find_readers(region.graph, mask, pairs)
    return masks[-1], find_readers(region.graph, masks[-1], pairs)


def _skip(graph: Graph, strategy: Strategy, is_forced: bool) -> None:
    kernels = [k for k in graph.find("kernel") if isinstance(k.attrs["problem"], Attention)]
    calls = [KernelCall.of(kernel) for kernel in kernels]
    name, given = _mask_input(graph, calls)
    region, masks = _Region(graph, strategy, kernels, given.size), _readings(given, is_forced)
    masks = [mask for mask in masks if all(mask.hides_padding(call, 0) for call in calls)]
    if not masks:
        raise CannotSkipError(f"attention does not hide the positions where {name!r} is 0")
    try:
        masks = [
            mask
            for mask in masks
            if is_forced or all(mask.hides_padding(x, largest_score(graph, x)) for x in calls)
        ]
        if not masks:
            raise CannotSkipError("a large score could outweigh the mask")
        (mask, readers), is_visible = _unseen(region, masks), False
    except CannotSkipError as reason:
        if not is_forced:
            raise CannotSkipError(
                f"{reason}; --padding skip would skip them all the same"
            ) from None
        mask, readers, is_visible = masks[0], Readers(), True

    ends = readers.leading, readers.trailing
    plain = is_forced and not any(ends) and all(map(mask.hides_only_padding, calls))
    maskless = {k for k in kernels if plain and not k.attrs["problem"].band}
    largest = 0 if is_forced else mask.largest
    placing = PlaceTokens(given.shape[0], given.shape[1], given.dtype, *ends, largest)
    packer = _Packer(region, KernelCall(placing, {"mask": given}, name=name).outputs(), maskless)
    for old, new in [(tensor, packer.unpacked(tensor)) for tensor in region.exits()]:
        old.origin = None
        graph.replace(old, new)
    readers.blank_exactly(graph, given)
    graph.packing = Packing(name, is_visible)
    graph.padding_reason = (
        f"--padding skip: positions where {name!r} is 0 are zeros"
        if is_visible
        else f"no output depends on the positions where {name!r} is 0"
    )


def skip_padding(graph: Graph, strategy: Strategy, padding: str) -> None:
    if padding not in PADDINGS:
        raise Int8CudaError(f"unknown padding {padding!r}. Choose auto, keep or skip.")
    try:
        if padding == "keep":
            raise CannotSkipError("--padding keep")
        _skip(graph, strategy, padding == "skip")
    except CannotSkipError as reason:
        if padding == "skip":
            raise Int8CudaError(f"cannot skip the padding: {reason}. Use --padding keep.") from None
        graph.padding_reason = str(reason)
