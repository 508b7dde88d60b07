"""Building the int8 network, with a precision for each site."""

import itertools
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from ..problems import Arrays
from .layers import Site
from .network import Network
from .per_token import Rounder, has_groups, write_per_token
from .rotation import Rotation
from .static import image_groups, write_static_images, write_static_product
from .static.smoothing import divisors_for, scale_weights, smooth
from .static.statistics import Seen, gather

Precision = Literal["rotated", "static", "token", "float"]
SCALES = ("token", "static")  # what users can ask for
WORDS: dict[str, str] = {
    "rotated": "with fixed scales (rotated)",
    "token": "with a scale for each token",
    "static": "with static scales",
    "float": "in float",
}
# Smoothing that cannot fold into constants costs a Mul, which smaller divisors do not repay.
MIN_RUN_TIME_DIVISOR = 1.5


def more_precise(site: Site, precision: Precision) -> Precision:
    return "token" if precision in ("rotated", "static") and not site.is_image else "float"


class Builder:
    def __init__(self, net: Network, sites: Sequence[Site]) -> None:
        self._net, self._sites = net.copy(), sites
        self._statistics: Seen = {}
        self._changed: set[str] = set()
        self._rotation: Rotation | None = None

    def calibrate(
        self, feeds: Iterable[Arrays], to_rotate: Sequence[Site] = (), is_made_up: bool = False
    ) -> None:
        """Made-up feeds serve only the rotation, which does not take their ranges for granted."""
        feeds, rotation, others = iter(feeds), None, self._sites
        if to_rotate and (first := next(feeds, None)) is not None:
            rotation = Rotation(self._net, to_rotate, first, is_made_up)
            feeds = rotation.observe(itertools.chain([first], feeds))
            others = [site for site in others if site not in rotation.sites]
        if others and not is_made_up:
            tensors = dict.fromkeys(site.key for site in others)
            tensors |= {(name, True): None for g in image_groups(self._net, others) for name in g}
            self._statistics = gather(self._net, tensors, feeds)
        deque(feeds, 0)
        if rotation and rotation.observe.has_seen_all:
            self._rotation, self._changed = rotation, rotation.rewrite()
            # Even where a bias restores the float model's values, the product before it differs.
            products = (y for site in self._sites if not site.is_image for y in site.layers)
            self._changed |= {y for y in products if not self._net.values[y].is_graph_output()}
        self._changed |= smooth(self._net, list(filter(self.has_seen, others)), self._statistics)

    def is_rotated(self, site: Site) -> bool:
        return self._rotation is not None and site in self._rotation.sites

    def has_seen(self, site: Site) -> bool:
        """Whether a sample has reached it."""
        return site.key in self._statistics

    def build(self, precisions: Mapping[Site, Precision]) -> Network:
        """Sites that are not named stay in float."""
        net = self._net.copy()
        if self._rotation:
            self._rotation.write(net, [site for site, p in precisions.items() if p == "rotated"])
        static = [site for site, precision in precisions.items() if precision == "static"]
        write_static_images(net, static, self._statistics)
        for site, precision in precisions.items():
            if precision == "token":
                # The kernel that quantizes groups of columns cannot also scale each column.
                if self.has_seen(site) and not has_groups(net, site):
                    self._smooth_at_run_time(net, site)
                write_per_token(net, site, self._rounding(site))
            elif precision == "static" and not site.is_image:
                write_static_product(net, site, *self._smooth_at_run_time(net, site))
        # Smoothed tensors are renamed, so that a name means the same values as in the float model.
        for name in sorted(self._changed):
            net.values[name].name = net.unique_name(f"{name}/smoothed")
        net.clean_up()
        return net

    def _rounding(self, site: Site) -> Rounder | None:
        """The rotation's, unless smoothing has changed the inputs that it saw."""
        is_smoothed = self.has_seen(site) and self._statistics[site.key].is_smoothed
        return self._rotation.roundings.get(site) if self._rotation and not is_smoothed else None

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
