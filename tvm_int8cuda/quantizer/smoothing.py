"""Evening out an activation's channels, so that a few loud ones do not set the scale for all.

A site's layers come to read (x - shift) / divisors, and their weights and biases make up for it.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from .folding import bias_fold, other_readers, scale_fold, shift_folds
from .layers import Site
from .network import Network, attribute
from .statistics import Statistics

LOUD_QUANTILE = 0.9
STRENGTH = 0.5  # the rest of a channel's excess stays with the activation, and spares the weights


def divisors_for(statistics: Statistics) -> np.ndarray:
    """Never below 1: a quiet channel, scaled up, clips on unseen inputs."""
    peaks = statistics.peaks()
    usual = np.quantile(peaks, LOUD_QUANTILE) or np.inf
    return (np.maximum(peaks / usual, 1) ** STRENGTH).astype("float32")


def scale_weights(net: Network, site: Site, divisors: np.ndarray) -> None:
    """Multiplies the weights that each input channel meets."""
    for layer in site.layers:
        node = net.producer[layer]
        weights = net.constants[node.input[1]]
        if node.op_type == "Conv":
            groups = attribute(node, "group", 1)
            factors = np.repeat(divisors.reshape(groups, -1), len(weights) // groups, 0)
        else:
            factors = divisors
        factors = np.expand_dims(factors, tuple(range(factors.ndim, weights.ndim)))
        node.input[1] = net.constant(weights * factors, f"{node.input[1]}/smoothed")


def _centre(net: Network, site: Site, statistics: Statistics) -> list[str]:
    shift = statistics.mean
    folds = shift_folds(net, site.activation, len(shift), site.layers)
    biases = list(filter(None, (bias_fold(net, layer) for layer in site.layers)))
    if not folds or len(biases) < len(site.layers):
        return []
    source, residuals = folds
    source.apply(net, np.subtract, shift)
    for fold in residuals:
        fold.apply(net, np.add, shift)
    for layer, fold in zip(site.layers, biases, strict=True):
        fold.apply(net, np.add, shift @ net.constants[net.producer[layer].input[1]])
    statistics.rescale(shift, 1)
    return [name for fold in (source, *residuals, *biases) for name in fold.changed]


def _quieten(net: Network, site: Site, statistics: Statistics) -> list[str]:
    divisors = divisors_for(statistics)
    fold = scale_fold(net, site.activation, len(divisors), site.is_image)
    if not fold or other_readers(net, site.activation, site.layers):
        return []
    fold.apply(net, np.divide, divisors)
    scale_weights(net, site, divisors)
    statistics.rescale(0, divisors)
    statistics.is_smoothed = True
    return fold.changed


def smooth(
    net: Network, sites: Sequence[Site], statistics: Mapping[tuple[str, bool], Statistics]
) -> set[str]:
    """Does all that costs nothing at run time. Gives the tensors whose values have changed."""
    changed: set[str] = set()
    for site in sites:
        seen = statistics[site.key]
        if not site.is_image:
            changed.update(_centre(net, site, seen))
        changed.update(_quieten(net, site, seen))
    net.tidy()
    return changed
