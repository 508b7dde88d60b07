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
SCALES = ("token", "static")  # what users can ask for
WORDS: dict[str, str] = {
    "token": "with a scale for each token",
    "static": "with static scales",
    "float": "in float",
}
# Smoothing that cannot fold into constants costs a Mul, which smaller divisors do not repay.
MIN_RUN_TIME_DIVISOR = 1.5


def transformer_precisions(net: Network, sites: Sequence[Site]) -> dict[Site, Precision]:
    """The default recipe for a transformer's products."""
    return dict.fromkeys(sites, "token")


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
        self._changed = smooth(
            self._net, list(filter(self.has_seen, self._sites)), self._statistics
        )

    def has_seen(self, site: Site) -> bool:
        """Whether a sample has reached it."""
        return site.key in self._statistics

    def build(self, precisions: Mapping[Site, Precision]) -> Network:
        """Sites that are not named stay in float."""
        net = self._net.copy()
        static = [site for site, precision in precisions.items() if precision == "static"]
        write_static_images(net, static, self._statistics)
        for site, precision in precisions.items():
            if precision == "token":
                # The kernel that quantizes groups of columns cannot also scale each column.
                if self.has_seen(site) and not has_groups(net, site):
                    self._smooth_at_run_time(net, site)
                write_per_token(net, site)
            elif precision == "static" and not site.is_image:
                write_static_product(net, site, *self._smooth_at_run_time(net, site))
        # Smoothed tensors are renamed, so that a name means the same values as in the float model.
        for name in sorted(self._changed):
            net.values[name].name = net.unique_name(f"{name}/smoothed")
        net.clean_up()
        return net

    def _smooth_at_run_time(self, net: Network, site: Site) -> tuple[float, float]:
        """Returns the range of what the site's layers then read."""
        seen = self._statistics[site.key]
        divisors = divisors_for(seen)
        if seen.is_smoothed or site.shares_weights or divisors.max() < MIN_RUN_TIME_DIVISOR:
            return seen.low.min(), seen.high.max()
        nodes = site.nodes(net)
        smoothed = net.add("Mul", [nodes[0].inputs[0], np.reciprocal(divisors)], site.activation)
        for node in nodes:
            node.replace_input_with(0, smoothed)
        scale_weights(net, site, divisors)
        return (seen.low / divisors).min(), (seen.high / divisors).max()
