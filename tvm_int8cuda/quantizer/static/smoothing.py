"""Evening out an activation's channels, so that a few outliers do not set the scale for all.

A site's layers come to read (x - shift) / divisors, and their weights and biases make up for it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ..layers import Site
from ..network import Network, array_of, is_shared_matrix, readers
from .folding import bias_fold, scale_fold, shift_folds
from .statistics import Statistics

OUTLIER_QUANTILE = 0.9
STRENGTH = 0.5  # SmoothQuant's alpha: how much of an outlier's excess moves into the weights


def divisors_for(statistics: Statistics) -> np.ndarray:
    """Never below 1: a small channel, scaled up, clips on unseen inputs."""
    peaks = statistics.peaks()
    usual = np.quantile(peaks, OUTLIER_QUANTILE) or np.inf
    return (np.maximum(peaks / usual, 1) ** STRENGTH).astype("float32")


def scale_weights(net: Network, site: Site, divisors: np.ndarray) -> None:
    """Multiplies the weights that each input channel meets."""
    for node in site.nodes(net):
        weights = node.inputs[1]
        if node.op_type == "Conv":
            groups = node.attributes.get_int("group", 1)
            factors = np.repeat(
                divisors.reshape(groups, -1), weights.const_value.shape[0] // groups, 0
            )
        else:
            factors = divisors
        factors = np.expand_dims(
            factors, tuple(range(factors.ndim, len(weights.const_value.shape)))
        )
        node.replace_input_with(1, net.derived(weights, factors.__mul__, "smoothed"))


def _centre(net: Network, site: Site, statistics: Statistics) -> list[ir.Value]:
    shift, nodes = statistics.mean, site.nodes(net)
    folds = shift_folds(net.values[site.activation], len(shift), site.layers)
    biases = list(filter(None, map(bias_fold, nodes)))
    if not folds or len(biases) < len(site.layers):
        return []
    source, *residuals = folds
    source.apply(net, np.subtract, shift)
    for fold in residuals:
        fold.apply(net, np.add, shift)
    for node, fold in zip(nodes, biases, strict=True):
        fold.apply(net, np.add, shift @ array_of(node.inputs[1]))
    statistics.rescale(shift, 1)
    return [x for fold in folds + biases for x in fold.changed]


def _shrink_outliers(net: Network, site: Site, statistics: Statistics) -> list[ir.Value]:
    x, divisors = net.values[site.activation], divisors_for(statistics)
    fold = scale_fold(x, len(divisors), site.is_image)
    if not fold or site.shares_weights or readers(x, but=site.layers):
        return []
    if any(is_shared_matrix(node.inputs[place]) for node, place, _ in fold.constants):
        return []
    fold.apply(net, np.divide, divisors)
    scale_weights(net, site, divisors)
    statistics.rescale(0, divisors)
    statistics.is_smoothed = True
    return fold.changed


def smooth(
    net: Network, sites: Sequence[Site], statistics: Mapping[tuple[str, bool], Statistics]
) -> set[str]:
    """Does all that costs nothing at run time. Returns the tensors whose values have changed."""
    changed: set[ir.Value] = set()
    for site in sites:
        seen = statistics[site.key]
        if not site.is_image:
            changed.update(_centre(net, site, seen))
        changed.update(_shrink_outliers(net, site, seen))
    net.clean_up()
    return {value.name for value in changed}
