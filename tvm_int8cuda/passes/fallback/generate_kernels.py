"""Gives generated kernels whatever no pattern matched, in as few launches as are quick.

From the outputs backwards, each node that must reach memory becomes the root of a region, which
takes in as much of what it is computed from as one kernel can compute.
"""

import heapq
from dataclasses import dataclass, field

import numpy as np

from ...backends.generated.types import REGISTERS
from ...graph.ir import Graph, Node
from ...graph.kernels import KernelCall, base, substitute
from ...problems import Program
from ...problems.elementwise import ELEMENTWISE
from ...problems.kinds.program import GATHERING, MAX_OPERANDS, MAX_RESULTS
from ...strategy.selection import Strategy
from ...support import dims
from ..canonical.simplify import join_views
from ..precision.magnitudes import magnitude
from .lowering.assemble import assemble
from .lowering.decompose import DECOMPOSITIONS, MOST_TAPS, decompose, split_reduction
from .lowering.lower import CutError, Lowering
from .lowering.values import Index, Value

MOST_NODES = 64
_SMALL = 2**16  # elements, below which a launch costs more than any work on them
_MOVES = ("transpose", "slice", "broadcast", "arange", "const")
_PICKS = ("take", "concat", "pad", "max_pool", "sum_pool")
_REDUCTIONS = (*GATHERING, "cumsum")
_COSTLY = ("max_pool", "sum_pool", *(op for op, entry in ELEMENTWISE.items() if entry.costly))
_SPELLED = ("quantize", "dequantize", *(op for op, entry in ELEMENTWISE.items() if entry.cuda))


def refusal(node: Node) -> str | None:
    """Why no generated kernel can compute the node, and what the user can do."""
    if node.op not in (*_SPELLED, *_MOVES, *_PICKS, *_REDUCTIONS, *DECOMPOSITIONS):
        return f"no kernel of ours computes this {node.op}. Export the model without it"
    for each in (node, *node.inputs):
        if each.dtype not in REGISTERS:
            return f"it works on {each.dtype}. Export it in float32"
        if not 0 < each.elements < 2**31 - 2**16:
            return "a tensor is empty, or has 2^31 or more elements. Use a smaller batch"
    reduced = node.attrs["axes"] if node.op in (*GATHERING, "mean") else ()
    if any(dims.may_be_zero(node.inputs[0].shape[axis]) for axis in reduced):
        return "it may reduce no values at all. Fix that size with --shapes"
    if node.op == "quantize" and np.dtype(node.dtype).itemsize > 2:
        return f"it quantizes to {node.dtype}. Quantize to 8 or 16 bits"
    if node.op.endswith("_pool") and max(node.attrs["window"].size) > MOST_TAPS:
        return f"its window is more than {MOST_TAPS} pixels long. Pool in several smaller steps"
    return None


def folded_nodes(graph: Graph) -> set[Node]:
    """Those that TVM computes once, as it compiles."""
    folded = set[Node]()
    for node in graph.nodes():
        is_fixed = not dims.symbols([*node.shape, node.attrs.get("start", 0)])
        follows = node.op not in ("kernel", "foreign") and node.inputs and folded >= {*node.inputs}
        if node.is_constant or (is_fixed and follows):
            folded.add(node)
    return folded


def _sources(node: Node) -> list[Node]:
    return [base(x) for x in node.inputs if base(x).scalar is None]


def _is_worth_repeating(node: Node) -> bool:
    """Whether to compute it again in each user, rather than write it once."""
    if node.op in _MOVES:
        return True
    streamed = [x for x in node.inputs if not x.is_constant and x.elements * 4 > node.elements]
    if node.op not in ELEMENTWISE or node.op in _COSTLY or len(streamed) > 1:
        return False
    narrows = any(np.dtype(x.dtype).itemsize > np.dtype(node.dtype).itemsize for x in streamed)
    return not narrows or node.elements < _SMALL


@dataclass
class _Region:
    root: Node
    cut: set[Node] = field(default_factory=set)  # must be read from memory
    unstored: set[Node] = field(default_factory=set)  # cannot be further results
    inside: set[Node] = field(default_factory=set)
    results: list[Node] = field(default_factory=list)


class _Generator:
    def __init__(self, graph: Graph, strategy: Strategy) -> None:
        self.graph, self.strategy = graph, strategy
        nodes = graph.nodes()
        self.place = {node: place for place, node in enumerate(nodes)}
        self.folded = folded_nodes(graph)
        self.after_a_kernel: set[Node] = set()
        self.after_a_reduction: set[Node] = set()
        for node in nodes:
            if node.op == "kernel" or self.after_a_kernel & set(node.inputs):
                self.after_a_kernel.add(node)
            follows = node.op != "kernel" and self.after_a_reduction & set(node.inputs)
            if follows or node.op in _REDUCTIONS:
                self.after_a_reduction.add(node)
        self.before_a_kernel: set[Node] = set()
        for node in reversed(nodes):
            if node.op == "kernel" or node in self.before_a_kernel:
                self.before_a_kernel |= set(node.inputs)

    def _place(self, node: Node) -> int:
        return self.place.get(node, len(self.place))

    def takes(self, node: Node) -> bool:
        is_whole = node.op in DECOMPOSITIONS and node.op not in _PICKS
        return not (node.is_constant or is_whole or refusal(node))

    def _is_better_apart(self, node: Node, root: Node, points: int) -> bool:
        if node.op in _MOVES or node.elements * 4 > points:
            return False
        # What reads a model's inputs runs outside the CUDA graph, and would cut it in two.
        in_the_middle = root in self.after_a_kernel and root in self.before_a_kernel
        if in_the_middle and any(x.op == "input" for x in _sources(node)):
            return True
        return node.op in _COSTLY and points >= 16 * _SMALL and node not in self.after_a_reduction

    def _grow(self, region: _Region) -> None:
        root = region.root
        region.inside, region.results = set(), [root]
        gone: set[Node] = set()  # those that nothing else will need
        leaves, points = {root}, 0
        waiting = [(-self._place(root), id(root), root)]
        while waiting:
            node = heapq.heappop(waiting)[-1]
            new = set(_sources(node)) - leaves
            others = [user for user in self.graph.readers(node) if user not in gone]
            is_full = len(leaves) + len(new) - 1 > MAX_OPERANDS or len(region.inside) >= MOST_NODES
            if node is root:
                others = []
            elif node in region.cut or not self.takes(node) or is_full:
                continue
            elif self._is_better_apart(node, root, points):
                raise CutError(node)
            elif others and self._can_store(region, node, others):
                region.results.append(node)
                others = []
            elif others and not _is_worth_repeating(node):
                continue
            region.inside.add(node)
            gone |= set() if others else {node}
            leaves = leaves - {node} | new
            points = max(points, (node.inputs[0] if node.op in _REDUCTIONS else root).elements)
            for each in new:
                heapq.heappush(waiting, (-self._place(each), id(each), each))

    def _can_store(self, region: _Region, node: Node, readers: list[Node]) -> bool:
        has_room = len(region.results) < MAX_RESULTS and node not in region.unstored
        are_later = min(map(self._place, readers)) > self._place(region.root)
        return has_room and are_later and node not in self.folded

    def _best_cut(self, region: _Region, node: Node, before: Node) -> Node:
        """The last node through which all uses of this one pass, and that its own kernel can make."""
        sizes = {node.size, *(x.size for x in node.inputs if node.op in _REDUCTIONS)}
        best, waiting = node, set(self.graph.readers(node))
        while waiting:
            user = min(waiting, key=self._place)
            is_alike = user.op in ELEMENTWISE or (user.op == "sum" and user.shape == node.shape)
            is_early = user in region.inside and self._place(user) < self._place(before)
            if not is_alike or not is_early or user.size not in sizes:
                break
            waiting.remove(user)
            widens = np.dtype(user.dtype).itemsize > np.dtype(best.dtype).itemsize
            if not waiting and not (widens and user.elements >= _SMALL):
                best = user
            waiting |= set(self.graph.readers(user))
        return best

    def _cut(self, region: _Region, error: CutError) -> None:
        node, before = sorted((error.node, error.rival or region.root), key=self._place)
        if node is region.root:
            assert not region.cut >= set(_sources(node)), f"cannot lower {node}"
            region.cut |= set(_sources(node))
        else:
            region.cut.add(self._best_cut(region, node, region.root if before is node else before))

    @staticmethod
    def _stored(lowering: Lowering, node: Node) -> tuple[Node, Index, Value] | None:
        """Where the kernel computes all of the node, each element about once."""
        grid = lowering.grid
        for (seen, index, guard), value in lowering.seen.items():
            axes = index.counted_axes(node.size) if seen is node and not guard else None
            if axes is not None:
                covers = all(axis in axes or axis.extent == 1 for axis in grid.outer)
                if (covers or grid.points < _SMALL) and value.axes <= set(axes):
                    return node, index, value
        return None

    def _lower(self, region: _Region) -> KernelCall | None:
        self._grow(region)
        lowering = Lowering(region.root, region.inside)
        for node, visits in lowering.visits().items():
            if visits > 2 and node.op in _COSTLY and lowering.grid.points >= _SMALL:
                raise CutError(node)
        *_, ((_, index, _), value) = lowering.seen.items()
        stored = [(region.root, index, value)]
        for node in region.results[1:]:
            if not (found := self._stored(lowering, node)):
                region.unstored.add(node)
                return None
            stored.append(found)
        return assemble(lowering, stored, {node for node, _, _ in stored if self._is_watched(node)})

    def _is_watched(self, node: Node) -> bool:
        """Whether it is rounded to fp16 for another kernel's sake, and so must not overflow."""
        kernels = (each for each in self.graph.readers(node) if each.op == "kernel")
        return not all(isinstance(each.attrs["problem"], Program) for each in kernels)

    def generate(self, root: Node) -> None:
        region, call = _Region(root), None
        while not call:
            try:
                call = self._lower(region)
            except CutError as error:
                self._cut(region, error)
        if _only_copies(call) and root.size == call.operands["x0"].size:
            substitute(self.graph, root, call.operands["x0"])
        elif self.strategy.takes(call.problem):
            if self.graph.narrows:  # for narrow_floats, while the operators can still be seen
                for node in region.results:
                    magnitude(node)
            outputs = list(call.outputs().values())
            self.place[outputs[0].inputs[0]] = self._place(root)
            for node, output in zip(region.results, outputs, strict=True):
                substitute(self.graph, node, output)


def _only_copies(call: KernelCall) -> bool:
    program = call.problem
    assert isinstance(program, Program)
    (line, *others), (result, *more) = program.lines, program.results
    is_plain = line.op == "load" and line.at == result.at and not others and not more
    return is_plain and call.operands["x0"].dtype == result.dtype


def generate_kernels(graph: Graph, strategy: Strategy) -> None:
    if not strategy.gpu.has_int8_tensor_cores:
        return

    def written_out(node: Node) -> Node | None:
        if node.op not in (*DECOMPOSITIONS, *GATHERING) or refusal(node):
            return None
        return decompose(node) or split_reduction(node, strategy.gpu.sm_count)

    graph.rewrite(written_out)
    generator = _Generator(graph, strategy)
    for node in reversed(graph.nodes()):
        if graph.users(node) and generator.takes(node) and node not in generator.folded:
            generator.generate(node)
    # TVM would copy a result that is two reshapes away from its kernel.
    graph.rewrite(join_views)
