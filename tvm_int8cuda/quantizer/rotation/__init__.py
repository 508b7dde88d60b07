"""The default recipe for transformers: rotations and factors in the weights, and fixed scales."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from ...problems import Arrays
from ..layers import Site
from ..network import Network, label_of, readers
from ..per_token import has_groups, int8_weights
from ..rounding import Compensation
from ..static import rounded
from .activation import FixedActivation, activated_layer
from .attention import EvenedAttention
from .heads import find_attentions
from .parts import Linear, find_linears, find_norms, find_residuals
from .ranges import STEP, Columns, Observer
from .stream import FoldedNorm, Stream

# The noise that fixed scales after activation functions may add to the stream, for each layer. A
# post-norm model can afford more, as it gains so much more at its norms than it would with row scales.
NOISE_POST_NORM, NOISE_PRE_NORM = 7e-4, 1e-4


class Rotation:
    """Finds a float network's parts, observes them, and rewrites them with the same results.

    `write` then rounds a copy of the network. Any of its sites may be given another precision instead.
    """

    def __init__(self, net: Network, sites: Sequence[Site], feed: Arrays, is_made_up: bool) -> None:
        own = [s for s in sites if not (s.is_image or s.shares_weights or s.in_branch)]
        self._net, self._linears = net, find_linears(net, own)
        norms = list(find_norms(net))
        residuals = find_residuals(list(self._linears.values()), norms)
        self._stream = Stream(norms, self._linears, residuals)
        found = find_attentions(net, self._linears, feed) if self._stream.norms else []
        # Made-up pictures and sounds may barely stir a model, so its norms are taken to vary fully.
        is_noise = is_made_up and max(feed.values(), key=np.size).dtype not in ("int32", "int64")
        deviations: dict[Linear, np.ndarray] = {}
        for each in self._stream.norms if is_noise else ():
            each.least_deviation = 1
            deviations |= dict.fromkeys(each.linears, np.abs(each.norm.gamma))
        self._attentions = [
            EvenedAttention(each, deviations.get(each.v, 0))
            for each in found
            if len(each.out.site.layers) == 1 and (each.v in deviations or not is_noise)
        ]
        outputs = {each.output: each for each in self._linears.values()}
        after_norms = {norm.output for norm in norms}
        # Noise misses many loud neurons. Made-up text misses a few, which only post-norm forgives.
        self._activations = {
            each.writer.site: FixedActivation(up, each, each.carried in after_norms)
            for each in residuals.values()
            if (up := activated_layer(each.writer.input, outputs))
            if not is_made_up or (each.carried in after_norms and not is_noise)
        }
        self._norms: dict[str, set[Site]] = {}  # by the names of their outputs
        parts: list[FoldedNorm | EvenedAttention | FixedActivation] = [*self._stream.norms]
        parts += [*self._attentions, *self._activations.values()]
        # Layers whose inputs get a scale for each group of columns still gain by careful rounding.
        self._grouped = {
            each.writer.site: Columns(each.writer.input, keeps_rows=True)
            for each in residuals.values()
            if has_groups(net, each.writer.site)
        }
        watched = [x for part in parts for x in part.watched]
        self.observe = Observer(net, [*watched, *self._grouped.values()])
        self._fixed: dict[Site, Compensation] = {}
        self.roundings: dict[Site, Compensation] = {}  # for the sites that get row scales

    @property
    def sites(self) -> set[Site]:
        """Those that it can give fixed scales. After `rewrite`, without those that they would harm."""
        normed = (linear.site for norm in self._stream.norms for linear in norm.linears)
        return {*normed, *self._activations, *(each.site for each in self._attentions)}

    def rewrite(self) -> set[str]:
        """Returns the names of the tensors whose values are no longer the float model's."""
        net, activations = self._net, [x for x in self._activations.values() if x.is_like_relu()]
        for activation in activations:
            activation.find_ranges()
        self._fixed = {each.site: Compensation(each.rewrite(net)) for each in self._attentions}
        named, unchanged = self._stream.rewrite(net)
        self._norms = {name: {x.site for x in each.linears} for name, each in named.items()}
        for name, group in self._norms.items():
            self._fixed |= dict.fromkeys(group, Compensation(named[name].rows()))
        self.roundings = self._fixed | {s: Compensation(x.rows()) for s, x in self._grouped.items()}
        net.clean_up()

        allowed = sum(NOISE_POST_NORM if x.is_post_norm else NOISE_PRE_NORM for x in activations)
        self._activations = {}
        for activation in sorted(activations, key=lambda each: each.scaling.noise):
            if (allowed := allowed - activation.scaling.noise) >= 0:
                self._activations[activation.site] = activation
                self._fixed[activation.site] = Compensation(activation.rows())
        starts = [net.values[name] for name in named]
        starts += [each.output for each in self._linears.values() if each.changes_output]
        starts += [each.widened for each in self._activations.values() if each.widened]
        return _changed_after(starts, {*self._linears, *unchanged})

    def write(self, net: Network, sites: Collection[Site]) -> None:
        zeros = {s: self._activations[s].scale(net) for s in sites if s in self._activations}
        rounded_already: set[Site] = set()
        for name, group in self._norms.items():
            if group <= set(sites):  # then the residual sum reads the same bytes
                x, nodes = net.values[name], readers(net.values[name])
                stored = rounded(net, x, STEP, np.int8(0))
                for node in nodes:
                    node.replace_input_with(node.inputs.index(x), stored)
                rounded_already |= group
        for site in sites:
            if site not in rounded_already:
                nodes = site.nodes(net)
                stored = rounded(net, nodes[0].inputs[0], STEP, zeros.get(site, np.int8(0)))
                for node in nodes:
                    node.replace_input_with(0, stored)
            for node in site.nodes(net):
                values, scales = int8_weights(node, self._fixed[site])
                weights = net.constant(values, f"{node.inputs[1].name}/int8")
                operands = weights, scales, np.zeros_like(scales, "int8")
                node.replace_input_with(
                    1, net.add("DequantizeLinear", operands, label_of(node), axis=1)
                )


def _changed_after(starts: list[ir.Value], restoring: set[ir.Node]) -> set[str]:
    found, queue = set(starts), list(starts)
    for x in queue:
        for node in readers(x):
            if node not in restoring and node.op_type != "Softmax":
                queue += [each for each in node.outputs if each not in found]
                found.update(node.outputs)
    return {x.name for x in found if not x.is_graph_output()}
