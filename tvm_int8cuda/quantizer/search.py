"""Making the most sensitive layers more precise, until a target holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..support.errors import Int8CudaError
from .accuracy import Agreements, Evaluator, worst
from .layers import Site
from .network import Network
from .progress import progress
from .recipe import Builder, Precision, more_precise
from .running import Runner
from .storage import TableType, shrink_tables, store_once, tables_of

_RANKING_VALUES, _LEAST_TRIED = 2**18, 3  # in the inputs that each layer is tried on; and samples
_MOST_TABLE_LOSS = 2e-4  # of the cosine, and no more than a twentieth of what the target allows

Group = tuple[Site, ...]


def _groups(sites: Sequence[Site]) -> list[Group]:
    """Each trial loads the model. So a large one's sites are tried a few at a time, at first."""
    size = min(len(sites) // 16 + 1, 6)
    return [tuple(sites[start : start + size]) for start in range(0, len(sites), size)]


@dataclass
class Search:
    """Some samples order the sites by their loss, and others say when to stop."""

    target: float
    evaluator: Evaluator
    for_ranking: Sequence[int]
    held_out: Sequence[int]
    tables: TableType = "fp32"

    def __post_init__(self) -> None:
        values = sum(x.size for x in self.evaluator.samples[0].values())
        self._tried_on = self.for_ranking[: max(_LEAST_TRIED, _RANKING_VALUES // values)]

    def _loss(self, net: Network) -> float:
        return max(1 - worst(self.evaluator.measure(net, self._tried_on))[1].cosine, 1e-12)

    def _try_on_the_hardest(self, net: Network) -> None:
        """Most of the loss is on a few samples, so those tell most about where it comes from."""
        if len(self._tried_on) < len(self.for_ranking):
            run, evaluator = Runner(net), self.evaluator

            def cosine(place: int) -> float:
                return worst(evaluator.compare({place: run(evaluator.samples[place])}))[1].cosine

            self._tried_on = sorted(self.for_ranking, key=cosine)[: len(self._tried_on)]

    def choose_tables(self, floats: Network) -> None:
        """The smallest type that loses next to nothing."""
        kinds: tuple[TableType, ...] = ("int8", "fp16") if tables_of(floats) else ()
        for kind in kinds:
            shrink_tables(net := floats.copy(), kind)
            if self._loss(net) <= min(_MOST_TABLE_LOSS, (1 - self.target) / 20):
                self.tables = kind
                return

    def _out_of_reach(self, found: Agreements, when: str) -> Int8CudaError:
        name, agreement = worst(found)
        caveat = f" But {agreement.caveat}." if agreement.caveat else ""
        return Int8CudaError(
            f"a cosine of {self.target} is out of reach, so nothing was written: {when}, output "
            f"{name!r} has a centred cosine of {agreement.cosine:.6f}.{caveat} "
            "Lower --min-cosine, or give samples that are typical and varied."
        )

    def run(
        self, builder: Builder, start: Mapping[Site, Precision]
    ) -> tuple[Network, dict[Site, Precision], Agreements]:
        """The target must hold with a margin for the samples' luck, so that it holds on others too."""
        precisions, losses = dict(start), dict[Group, float]()

        def try_alone(groups: Iterable[Group]) -> None:
            for group in groups:
                losses[group] = self._loss(
                    builder.build({site: precisions[site] for site in group})
                )

        def most_sensitive() -> Site:
            while len(group := max(losses, key=lambda each: losses[each] / len(each) ** 0.75)) > 1:
                del losses[group]
                try_alone((site,) for site in group)
            return group[0]

        with progress(None, "raising precision", "layer") as bar:
            while True:
                net = finished(builder.build(precisions), self.tables)
                cosine = worst(found := self.evaluator.measure(net, self.held_out))[1]
                shortfall = 1 - cosine.cosine + min(cosine.uncertainty, (1 - cosine.cosine) / 4)
                if shortfall <= 1 - self.target:
                    return net, precisions, found
                if not losses:
                    best = self.evaluator.measure(builder.build({}), self.held_out)
                    if worst(best)[1].cosine < self.target:
                        raise self._out_of_reach(best, "even with every layer in float")
                    self._try_on_the_hardest(net)
                    quantized = [site for site in precisions if precisions[site] != "float"]
                    try_alone(progress(_groups(quantized), "ranking layers", "trial"))
                # Losses roughly add up. Measuring is slow, so go half of the way before the next time.
                goal = sum(losses.values()) * ((1 - self.target) / shortfall) ** 0.5
                for step in range(3 * len(precisions)):
                    site = most_sensitive()
                    precision = more_precise(site, precisions[site])
                    is_last = precision == "float" and len(losses) == 1
                    if is_last and step == 0:
                        if cosine.cosine >= self.target:
                            return net, precisions, found
                        raise self._out_of_reach(found, f"with only {site.label} in int8")
                    if is_last or (step > 0 and sum(losses.values()) <= goal):
                        break
                    precisions[site] = precision
                    del losses[site,]
                    if precision != "float":
                        try_alone([(site,)])
                    bar.update()


def finished(net: Network, tables: TableType) -> Network:
    """As it will be stored."""
    shrink_tables(net, tables)
    store_once(net)
    return net
