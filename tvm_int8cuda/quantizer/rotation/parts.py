"""A transformer's linear layers, norms and residual sums, in the spellings of all exporters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..layers import Site
from ..network import Network, array_of, bias_of, label_of, readers

Change = Callable[[np.ndarray], np.ndarray]


def only_reader(x: ir.Value) -> ir.Node | None:
    nodes = readers(x)
    is_only = len(nodes) == 1 and not x.is_graph_output() and nodes[0].graph is x.graph
    return nodes[0] if is_only else None


def other_input(node: ir.Node, x: ir.Value) -> ir.Value:
    return node.inputs[1] if node.inputs[0] is x else node.inputs[0]


def _affine_after(x: ir.Value) -> tuple[ir.Value, np.ndarray, np.ndarray]:
    """The last tensor that is `x` times a vector plus a vector, and those two."""
    gain, bias = np.ones(1, "float32"), np.zeros(1, "float32")
    while (node := only_reader(x)) and node.op_type in ("Add", "Mul"):
        vector = array_of(other_input(node, x))
        if vector is None or vector.ndim > 1 or not np.isfinite(vector).all():
            break
        gain, bias = (
            (gain, bias + vector) if node.op_type == "Add" else (gain * vector, bias * vector)
        )
        x = node.outputs[0]
    return x, gain, bias


class Linear:
    """A product with constant weights, and the constant factors and biases that follow it."""

    def __init__(self, node: ir.Node, site: Site) -> None:
        self.node, self.site = node, site
        self.output, self._gain, bias = _affine_after(node.outputs[0])
        self.rows, self.columns = node.inputs[1].const_value.shape
        self.is_plain = {len(self._gain), len(bias)} <= {1, self.columns}
        self._bias = np.resize(bias, self.columns)
        self._has_own_bias = self.changes_output = False

    @property
    def input(self) -> ir.Value:
        return self.node.inputs[0]

    @property
    def weights(self) -> np.ndarray:
        return array_of(self.node.inputs[1]) * self._gain

    def in_copy(self, net: Network) -> "Linear":
        return Linear(net.values[self.node.outputs[0].name].producer(), self.site)

    def _set(self, net: Network, change: Change, bias: np.ndarray) -> None:
        stem, product, gain = label_of(self.node), self.node.outputs[0], self._gain
        self.columns = len(bias)
        weights = net.derived(
            self.node.inputs[1],
            lambda old: change(old * gain).astype("float32", copy=False),
            "folded",
            (self.rows, self.columns),
        )
        self.node.replace_input_with(1, weights)
        self._bias, self._gain = bias.astype("float32"), np.ones(1, "float32")
        if self._has_own_bias:
            self.output.producer().replace_input_with(1, net.constant(self._bias, f"{stem}/bias"))
            return
        if self.output is product:  # sites know a layer by the name of its product
            output = ir.Value(name=net.unique_name(f"{stem}/biased"))
            product.replace_all_uses_with(output)
        else:
            output = net.replace(self.output)
        self.output = net.add("Add", [product, self._bias], stem, output)
        self._has_own_bias = True

    def rewrite(self, net: Network, change: Change, added: np.ndarray, rows: int) -> None:
        """Its weights become change(weights), of `rows` rows, and its bias grows by `added`."""
        self.rows = rows
        self._set(net, change, self._bias + added)

    def read_through(self, net: Network, times_a: Change, offset: np.ndarray) -> None:
        """Its input was x @ A + offset, and is now x."""
        self.rewrite(net, times_a, offset.astype("float32") @ self.weights, self.rows)

    def write_through(self, net: Network, change: Change, offset: np.ndarray) -> None:
        """Its output becomes change(output) + offset, for a linear change of each row."""
        self._set(net, change, change(self._bias[None])[0] + offset)
        self.changes_output = True


def find_linears(net: Network, sites: Sequence[Site]) -> dict[ir.Node, Linear]:
    found = (Linear(node, site) for site in sites for node in site.nodes(net))
    return {x.node: x for x in found if x.is_plain and not x.node.outputs[0].is_graph_output()}


@dataclass(eq=False)
class Norm:
    input: ir.Value
    nodes: set[ir.Node]  # those that compute `core`
    core: ir.Value  # the output of a norm operator, or of the division
    centres: bool
    epsilon: float

    def __post_init__(self) -> None:
        self.output, self.gamma, self.beta = _affine_after(self.core)
        if (node := self.core.producer()).op_type.endswith("Normalization"):
            own_beta = array_of(bias_of(node))
            self.beta = self.beta + (0 if own_beta is None else own_beta * self.gamma)
            self.gamma = self.gamma * array_of(node.inputs[1])

    def normalized(self, rows: np.ndarray) -> np.ndarray:
        rows = rows - rows.mean(-1, keepdims=True) if self.centres else rows
        return rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + self.epsilon)

    def with_affine(self, net: Network, gamma: np.ndarray, beta: np.ndarray) -> ir.Value:
        """A new tensor, with these in the place of its gamma and beta."""
        node, stem = self.core.producer(), label_of(self.core.producer())
        gamma, beta = gamma.astype("float32"), beta.astype("float32")
        if node.op_type == "LayerNormalization":
            return net.add(node.op_type, [self.input, gamma, beta], stem, epsilon=self.epsilon)
        if node.op_type == "RMSNormalization":
            scaled = net.add(node.op_type, [self.input, gamma], stem, epsilon=self.epsilon)
        else:
            scaled = net.add("Mul", [net.add(node.op_type, node.inputs, stem), gamma], stem)
        return net.add("Add", [scaled, beta], stem)


def _scalar(x: ir.Value) -> float | None:
    return None if (array := array_of(x)) is None or array.size != 1 else array.item()


def _written_out_norm(last: ir.Node, x: ir.Value, factor: ir.Value) -> Norm | None:
    """If `last` is x / sqrt(mean(x * x) + epsilon), where x may be less its mean."""
    nodes = {last}

    def inputs(value: ir.Value | None, op: str) -> Sequence[ir.Value]:
        node = value and value.producer()
        if not node or node.op_type != op:
            return ()
        nodes.add(node)
        return tuple(node.inputs)

    def mean_of(value: ir.Value) -> ir.Value | None:
        if not (found := inputs(value, "ReduceMean")):
            return None
        attributes = value.producer().attributes
        axes = array_of(found[1]) if len(found) > 1 else attributes.get_ints("axes")
        is_by_row = np.array_equal(axes, [-1]) and attributes.get_int("keepdims", 1)
        return found[0] if is_by_row else None

    if last.op_type == "Mul":
        *one, factor = inputs(factor, "Reciprocal") or inputs(factor, "Div") or [None]
        if any(_scalar(each) != 1 for each in one):
            return None
    (total,) = inputs(factor, "Sqrt") or [None]
    terms = sorted(inputs(total, "Add"), key=lambda term: _scalar(term) is not None)
    if not terms or (epsilon := _scalar(terms[1])) is None:
        return None
    square = mean_of(terms[0])
    power = inputs(square, "Pow")
    if not (power[0] is x and _scalar(power[1]) == 2 if power else inputs(square, "Mul") == (x, x)):
        return None
    own = set(nodes)
    whole, mean = inputs(x, "Sub") or (x, None)
    if mean and mean_of(mean) is whole:
        return Norm(whole, nodes, last.outputs[0], True, epsilon)
    return Norm(x, own, last.outputs[0], False, epsilon)


def _norm_ending_in(node: ir.Node) -> Norm | None:
    if node.op_type in ("LayerNormalization", "RMSNormalization") and not node.domain:
        vectors = [array_of(each) for each in node.inputs[1:] if each]
        is_plain = all(each is not None and each.ndim == 1 for each in vectors)
        if not is_plain or node.attributes.get_int("axis", -1) != -1:
            return None
        centres = node.op_type == "LayerNormalization"
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        return Norm(node.inputs[0], {node}, node.outputs[0], centres, epsilon)
    if node.op_type == "Div":
        return _written_out_norm(node, *node.inputs)
    if node.op_type == "Mul":
        return _written_out_norm(node, *node.inputs) or _written_out_norm(node, *node.inputs[::-1])
    return None


def find_norms(net: Network) -> Iterator[Norm]:
    """Those whose inner tensors nothing else reads."""
    for norm in filter(None, map(_norm_ending_in, net.graph)):
        inner = [x for node in norm.nodes for x in node.outputs if x is not norm.core]
        if not any(x.is_graph_output() or set(readers(x)) - norm.nodes for x in inner):
            yield norm


@dataclass(eq=False)
class Residual:
    """The sum of a layer's output and of what is carried past that layer."""

    node: ir.Node
    writer: Linear
    place: int  # of the carried tensor among the node's inputs

    @property
    def carried(self) -> ir.Value:
        return self.node.inputs[self.place]


def find_residuals(linears: Sequence[Linear], norms: Sequence[Norm]) -> dict[ir.Node, Residual]:
    around_norms = {x for norm in norms for x in (norm.input, norm.output)}
    found = {}
    for linear in linears:
        x = linear.output
        while (node := only_reader(x)) and node.op_type == "Reshape":
            x = node.outputs[0]
        if node and node.op_type == "Add" and other_input(node, x) in around_norms:
            found[node] = Residual(node, linear, int(node.inputs[0] is x))
    return found
