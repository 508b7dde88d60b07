"""Building the int8 network, with a precision for each site."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from ..problems import Arrays
from .layers import Site
from .network import Network
from .per_token import has_groups, write_per_token
from .smoothing import divisors_for, scale_weights, smooth
from .static import image_groups, write_static_images, write_static_product
from .statistics import Statistics, gather

Precision = Literal["static", "token", "float"]
WORTH_A_MULTIPLY = 1.5  # the least divisor for which smoothing that cannot fold is done at run time


def more_precise(site: Site, precision: Precision) -> Precision:
    return "token" if precision == "static" and not site.is_image else "float"


class Builder:
    def __init__(self, net: Network, sites: Sequence[Site]) -> None:
        self._net, self._sites = net.copy(), sites
        self._statistics: Mapping[tuple[str, bool], Statistics] = {}
        self._changed: set[str] = set()

    def calibrate(self, feeds: Iterable[Arrays]) -> None:
        tensors = dict.fromkeys(site.key for site in self._sites)
        tensors |= {(name, True): None for g in image_groups(self._net, self._sites) for name in g}
        self._statistics = gather(self._net, tensors, feeds)
        self._changed = smooth(self._net, self._sites, self._statistics)

    def build(self, precisions: Mapping[Site, Precision]) -> Network:
        """Sites that are not named stay in float."""
        net = self._net.copy()
        static = [site for site, precision in precisions.items() if precision == "static"]
        write_static_images(net, static, self._statistics)
        for site, precision in precisions.items():
            if precision == "token":
                # A kernel that finds scales for groups of columns takes no factor for each.
                if self._statistics and not has_groups(net, site):
                    self._smooth_at_run_time(net, site)
                write_per_token(net, site)
            elif precision == "static" and not site.is_image:
                write_static_product(net, site, *self._smooth_at_run_time(net, site))
        # So that a name means the same values here as in the float model.
        net.rename({name: net.fresh(f"{name}/smoothed") for name in sorted(self._changed)})
        return net

    def _smooth_at_run_time(self, net: Network, site: Site) -> tuple[float, float]:
        """Gives the range of what the site's layers then read."""
        seen = self._statistics[site.key]
        divisors = divisors_for(seen)
        if seen.is_smoothed or divisors.max() < WORTH_A_MULTIPLY:
            return seen.low.min(), seen.high.max()
        nodes = [net.producer[layer] for layer in site.layers]
        quieter = net.add("Mul", [nodes[0].input[0], np.reciprocal(divisors)], site.activation)
        for node in nodes:
            node.input[0] = quieter
        scale_weights(net, site, divisors)
        return (seen.low / divisors).min(), (seen.high / divisors).max()
