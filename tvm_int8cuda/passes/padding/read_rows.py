"""Runs the end of the last layer only on the rows that are read, such as a classifier's first token.

After the last attention no row depends on another. So the choice of rows moves back to there.
"""

from dataclasses import replace

from ...graph import ops
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, substitute
from ...problems import Gemm, MoveRows, Norm, PlaceTokens, Problem, QuantizeRows
from ...problems.elementwise import ELEMENTWISE
from ...strategy.selection import Strategy
from ...support import dims
from ...support.dims import Dim
from .readers import is_by_row, tokens_at_the_ends

_FEWEST_ROWS = 1024  # below that, the launches that pick the rows take as long as is saved
_LARGEST_SHARE = 0.25  # of the rows, that may be read


def _on_fewer_rows(problem: Problem, rows: Dim, read: Dim) -> Problem | None:
    """The same for `read` rows, none of them packed, if it treats each of `rows` apart."""
    if "range" in problem.outputs or not problem.packed(rows):
        return None
    if type(problem) is Gemm:
        return replace(problem, m=read).with_epilogue(ragged=False)
    if isinstance(problem, QuantizeRows):
        return replace(problem, rows=read, ragged=False)
    if isinstance(problem, Norm):
        if any(t.period != rows or t.index_dtype or t.placed for t in problem.terms):
            return None
        terms = tuple(replace(term, period=read) for term in problem.terms)
        return replace(problem, rows=read, terms=terms, ragged=False, unpacks=False)
    return None


def _unpacks(node: Node) -> bool:
    problem = node.attrs.get("problem")
    return isinstance(problem, Norm | MoveRows) and problem.unpacks


class _Selection:
    """A take or slice of rows, and the nodes whose results nothing else needs."""

    def __init__(self, graph: Graph, strategy: Strategy, reader: Node) -> None:
        self.graph, self.strategy, self.reader = graph, strategy, reader
        self.rows, self.read = (dims.product(x.shape[:-1]) for x in (reader.inputs[0], reader))
        # For each, the operands that have a row for each token.
        self.region = {reader: {reader.inputs[0]}}
        self._new: dict[Node, Node] = {}
        self._outputs: dict[Node, dict[str, Node]] = {}
        for node in reversed(graph.nodes()):
            is_private = all(node in self.region.get(user, ()) for user in graph.users(node))
            if is_private and (by_row := self._row_operands(node)):
                self.region[node] = by_row

    def _row_operands(self, node: Node) -> set[Node] | None:
        if node.op in ("reshape", "output"):
            return {node.inputs[0]}
        if node.op == "kernel":
            call = KernelCall.of(node)
            if _unpacks(node) and self._packed_rows(node) is None:
                return None
            if isinstance(call.problem, MoveRows):
                return {call.operands["x"]} if _unpacks(node) else None
            fewer = _on_fewer_rows(call.problem, self.rows, self.read)
            if not (fewer and self.strategy.takes(fewer)):
                return None
            changed = (n for n, spec in fewer.inputs.items() if spec != call.problem.inputs[n])
            return {call.operands[name] for name in changed}
        if node.op not in ELEMENTWISE or not is_by_row(node, self.rows):
            return None
        by_row = {x for x in node.inputs if x.rank > 1 and x.shape[:-1] == node.shape[:-1]}
        is_shared = all(dims.product(x.shape[:-1]) == 1 for x in node.inputs if x not in by_row)
        return by_row if is_shared else None

    def _packed_rows(self, unpacking: Node) -> Node | None:
        """Where the rows that are read lie before this kernel. None if some may be skipped."""
        placer = base(KernelCall.of(unpacking).operands["places"]).inputs[0]
        placing = placer.attrs["problem"]
        assert isinstance(placing, PlaceTokens)
        frame = placing.batch, placing.length
        ends = tokens_at_the_ends(self.reader, self.reader.inputs[0], frame)
        if not ends or self.read != placing.batch * len(ends):
            return None
        if not all(-placing.trailing <= at < placing.leading for at in ends):
            return None
        (starts,) = (x for x in self.graph.users(placer) if x.attrs["name"] == "starts")
        columns = [ops.add(ops.slice_(starts, 0, int(at < 0), placing.batch), at) for at in ends]
        return ops.concat([ops.reshape(x, (placing.batch, 1)) for x in columns], 1)

    def _picked(self, x: Node, packed_rows: Node | None) -> Node:
        width = dims.divide(x.size, self.rows)
        assert width is not None
        if packed_rows:
            picked = ops.take(ops.reshape(x, (self.rows, width)), packed_rows, 0)
        else:
            whole, *indices = self.reader.inputs
            inputs = ops.reshape(x, (*whole.shape[:-1], width)), *indices
            shape = *self.reader.shape[:-1], width
            picked = ops.make(self.reader.op, inputs, shape, x.dtype, **self.reader.attrs)
        return ops.reshape(picked, (self.read, width))

    def _kernel(self, kernel: Node, packed_rows: Node | None) -> dict[str, Node]:
        call = KernelCall.of(kernel)
        packed_rows = self._packed_rows(kernel) if _unpacks(kernel) else packed_rows
        operands = {
            name: self.rebuilt(x, packed_rows) if x in self.region[kernel] else x
            for name, x in call.operands.items()
        }
        if not (fewer := _on_fewer_rows(call.problem, self.rows, self.read)):
            return {"out": operands["x"]}  # it only unpacked them
        return replace(call, problem=fewer, operands=operands).outputs()

    def _rebuilt(self, x: Node, packed_rows: Node | None) -> Node:
        if x not in self.region or (x.op == "output" and x.inputs[0] not in self.region):
            return self._picked(x, packed_rows)
        if x.op == "output":
            if (kernel := x.inputs[0]) not in self._outputs:
                self._outputs[kernel] = self._kernel(kernel, packed_rows)
            return ops.reshape(self._outputs[kernel][x.attrs["name"]], (self.read, -1))
        inputs = tuple(
            self.rebuilt(y, packed_rows) if y in self.region[x] else ops.reshape(y, y.shape[-1:])
            for y in x.inputs
        )
        return replace(x, inputs=inputs, shape=(self.read, x.shape[-1]), origin=None)

    def rebuilt(self, x: Node, packed_rows: Node | None = None) -> Node:
        """The rows of x that are read, as a matrix."""
        if (x := base(x)) not in self._new:
            self._new[x] = self._rebuilt(x, packed_rows)
        return self._new[x]


def _reads_few_rows(reader: Node) -> bool:
    x = reader.inputs[0]
    if reader.attrs["axis"] == x.rank - 1 or x.op in ("const", "input"):
        return False
    rows, read = (dims.largest(dims.product(each.shape[:-1])) for each in (x, reader))
    return rows >= _FEWEST_ROWS and 0 < read <= _LARGEST_SHARE * rows


def keep_read_rows(graph: Graph, strategy: Strategy) -> None:
    for reader in filter(_reads_few_rows, graph.find("take", "slice")):
        selection = _Selection(graph, strategy, reader)
        if any(isinstance(node.attrs.get("problem"), Gemm) for node in selection.region):
            substitute(graph, reader, selection.rebuilt(reader.inputs[0]))
