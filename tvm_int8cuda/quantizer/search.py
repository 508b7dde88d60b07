"""Making the most sensitive layers more precise, until a target holds."""

from collections.abc import Mapping

from ..support.errors import Int8CudaError
from .accuracy import Cosine, Evaluator
from .layers import Site
from .progress import progress
from .recipe import Builder, Precision, more_precise


def raise_precision(
    target: float,
    builder: Builder,
    start: Mapping[Site, Precision],
    ranking: Evaluator,
    held_out: Evaluator,
) -> tuple[dict[Site, Precision], Cosine]:
    """`ranking` orders the sites by their loss, and `held_out` says when to stop.

    The target must hold with the mean's uncertainty taken off, so that it holds on other inputs too.
    """
    precisions, losses = dict(start), dict[Site, float]()

    def loss_alone(site: Site) -> float:
        return max(1 - ranking.worst(builder.build({site: precisions[site]})).mean, 1e-12)

    with progress(None, "raising precision", "layer") as bar:
        while True:
            cosine = held_out.worst(builder.build(precisions))
            shortfall = 1 - cosine.mean + cosine.uncertainty
            if shortfall <= 1 - target:
                return precisions, cosine
            if not losses:
                quantized = [site for site in precisions if precisions[site] != "float"]
                ranked = progress(quantized, "ranking layers", "layer")
                losses = {site: loss_alone(site) for site in ranked}
            # Losses roughly add up. Measuring is slow, so go half of the way before the next time.
            goal = sum(losses.values()) * ((1 - target) / shortfall) ** 0.5
            for step in range(2 * len(losses)):
                site = max(losses, key=losses.__getitem__)
                precision = more_precise(site, precisions[site])
                is_last = precision == "float" and len(losses) == 1
                if is_last and step == 0:
                    if cosine.mean >= target:
                        return precisions, cosine
                    raise Int8CudaError(
                        f"a cosine of {target} is out of reach: with only {site.label} in int8, "
                        f"it is {cosine.mean:.6f}. Lower --min-cosine."
                    )
                if is_last or (step > 0 and sum(losses.values()) <= goal):
                    break
                precisions[site] = precision
                del losses[site]
                if precision != "float":
                    losses[site] = loss_alone(site)
                bar.update()
