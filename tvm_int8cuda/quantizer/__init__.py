"""Turning a float ONNX model into a standard int8 one."""

import importlib.util
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator

from ..support.errors import Int8CudaError

# Only `quantize` and `verify --against` import this package, so nothing else needs onnx-ir.
if not importlib.util.find_spec("onnx_ir"):
    raise Int8CudaError("this needs onnx-ir. Run: pip install onnx-ir")

import onnx

from ..importer.loading import Source
from ..support.files import PathLike
from ..support.names import __version__
from ..support.npz import Samples
from .accuracy import Agreements, Evaluator, bar_for, worst
from .layers import Site, find_sites, left_in_float
from .network import Network, is_constant, label_of
from .original import Original
from .prepare import read_float_model
from .progress import progress
from .recipe import SCALES, Builder, Precision, more_precise
from .refusals import refused_at_shapes, refused_operators
from .report import OutputReport, Report, describe
from .rotation.dynamic_files import is_dynamic
from .running import Runner
from .samples import Feeder
from .samples.layout import Sample
from .samples.made_up import varied
from .search import Search, finished
from .storage import tables_of

__all__ = ["Report", "describe", "quantize_model"]

HELD_OUT_EVERY, MOST_HELD_OUT, MOST_FOR_RANKING = 4, 32, 8


class _Split:
    """One pass over the samples, which keeps a few for measuring and yields the rest."""

    def __init__(self) -> None:
        self.held_out: list[Sample] = []
        self.for_ranking: list[Sample] = []
        self.calibrated = 0

    def __call__(self, feeds: Iterable[Sample]) -> Iterator[Sample]:
        for number, feed in enumerate(progress(feeds, "calibrating", "sample")):
            if number % HELD_OUT_EVERY == 1 and len(self.held_out) < MOST_HELD_OUT:
                self.held_out.append(feed)
                continue
            if len(self.for_ranking) < MOST_FOR_RANKING:
                self.for_ranking.append(feed)
            self.calibrated += feed.count
            yield feed

    def search(self, target: float, original: Original, net: Network, is_made_up: bool) -> Search:
        samples = self.held_out + self.for_ranking
        places, count = range(len(samples)), len(self.held_out)
        evaluator = Evaluator(original, net, samples, is_made_up)
        return Search(target, evaluator, places[count:] or places, places[:count] or places)


def _attends(net: Network) -> bool:
    return any(
        "Attention" in node.op_type
        or (
            node.op_type in ("MatMul", "FusedMatMul", "Einsum")
            and not any(map(is_constant, node.inputs))
        )
        for node in net.nodes()
    )


def _first_precisions(
    net: Network, sites: list[Site], scales: str | None, has_samples: bool
) -> dict[Site, Precision]:
    """Convolutions can only have fixed scales. A transformer among them keeps its own recipe."""
    products = [site for site in sites if not site.is_image]
    images = [site for site in sites if site.is_image]
    is_convolutional = bool(images) and not _attends(net)
    needs_samples = is_convolutional or len(images) >= len(products)
    if not has_samples and (scales == "static" or (scales is None and needs_samples)):
        raise Int8CudaError(
            "static scales need samples. "
            "Give --samples IN.npz, --images DIR for a model by its name, "
            "or --text LINES.txt --tokenizer tokenizer.json."
        )
    if scales == "token" and not products:
        raise Int8CudaError("convolutions cannot have a scale for each token. Use --scales static.")
    found: dict[Site, Precision] = dict.fromkeys(images, "static" if has_samples else "float")
    if scales == "static" or (scales is None and is_convolutional):
        found |= dict.fromkeys(products, "static")
    elif scales == "token":
        found |= dict.fromkeys(products, "token")
    else:
        found |= dict.fromkeys(products, "rotated")
    return {site: found[site] for site in sites}


def _calibrate_on_made_up(
    net: Network, builder: Builder, feeder: Feeder, sites: list[Site]
) -> str | None:
    """Returns what the report should say of it."""
    try:
        feeds = feeder.read(varied(net, feeder.layout)) or ()
        builder.calibrate(progress(feeds, "calibrating", "made-up input"), sites, True)
    except Int8CudaError as error:
        return f"no scales could be fixed on made-up inputs ({error})"
    is_used = any(map(builder.is_rotated, sites))
    return "the fixed scales come from the weights and from made-up inputs" if is_used else None


def _pattern(exclude: str | None) -> re.Pattern[str] | None:
    try:
        return None if exclude is None else re.compile(exclude)
    except re.error as error:
        raise Int8CudaError(
            f"--exclude {exclude!r} is not a regular expression: {error}. Escape its special characters."
        ) from error


def _output_reports(found: Agreements) -> dict[str, OutputReport]:
    return {
        name: OutputReport(
            cosine=each.cosine,
            least_cosine=each.least,
            top_answers=each.top_answers,
            rank_correlation=each.rank_correlation,
            text=str(each),
        )
        for name, each in found.items()
    }


def quantize_model(
    source: Source,
    samples: Samples | None = None,
    text: PathLike | None = None,
    tokenizer: PathLike | None = None,
    scales: str | None = None,
    min_cosine: float | None = None,
    *,
    pairs: PathLike | None = None,
    exclude: str | None = None,
) -> tuple[onnx.ModelProto, Report]:
    if scales is not None and scales not in SCALES:
        raise Int8CudaError(f"unknown scales {scales!r}. Choose {' or '.join(SCALES)}.")
    target, excluded, original = bar_for(min_cosine), _pattern(exclude), Original(source)
    net = read_float_model(original)
    notes: list[str | None] = []
    if is_dynamic(original.load()[0]):  # its own outputs are too rough to measure against
        original = Original(net.to_proto())
        notes.append("the file was int8 already. Its own weights, as floats, are the float model")
    if not (sites := find_sites(net, excluded)):
        raise Int8CudaError(
            "the model has nothing to quantize: no MatMul, Gemm or Conv with constant float weights"
            + (" that --exclude leaves." if excluded else ".")
        )
    if refusal := refused_operators(net):
        warnings.warn(refusal, stacklevel=1)

    feeder, split = Feeder(net), _Split()
    feeds = feeder.read(samples, text, tokenizer, pairs)
    start = _first_precisions(net, sites, scales, feeds is not None)
    builder = Builder(net, [site for site in sites if start[site] != "float"])
    floats = left_in_float(net, sites, excluded)
    to_rotate = [site for site in sites if start[site] == "rotated"]
    if feeds is None:
        split.held_out = feeder.made_up()
        if split.held_out and to_rotate and _attends(net):
            notes.append(_calibrate_on_made_up(net, builder, feeder, to_rotate))
    else:
        builder.calibrate(split(feeds), to_rotate)
    feeder.layout.release()
    for site in sites:
        if start[site] == "rotated" and not builder.is_rotated(site):
            start[site] = "token"
        if start[site] == "static" and not builder.has_seen(site):
            start[site] = more_precise(site, "static")
        if start[site] == "float":
            why = "convolutions need samples" if feeds is None else "no sample reaches it"
            floats |= dict.fromkeys(map(label_of, site.nodes(net)), why)

    found: Agreements = {}
    if measured := split.held_out or split.for_ranking:
        search = split.search(target, original, net, feeds is None)
        search.choose_tables(net)
        int8, precisions, found = search.run(builder, start)
        tables, caveats = search.tables, search.evaluator.caveats
        caveats += dict.fromkeys(each.caveat for each in found.values() if each.caveat)
        if not split.held_out:
            caveats.append("it was measured on what it was calibrated on, as there was no more")
    elif min_cosine is not None and target > 0:
        raise Int8CudaError(
            "--min-cosine needs samples, as the model takes no inputs that could be made up. Give some."
        )
    else:
        int8, precisions, tables = finished(builder.build(start), "fp32"), start, "fp32"
        Runner(int8)  # it must at least load
        caveats = ["accuracy was not measured: no inputs could be made up. Give samples"]
    cut, limit = feeder.texts_cut()
    if cut:
        caveats.append(f"texts that were cut{f' at {limit} tokens' if limit else ''}: {cut}")

    model = int8.to_proto()
    if not refusal and measured and (refusal := refused_at_shapes(model, measured[0])):
        warnings.warn(refusal, stacklevel=1)
    kinds = Counter[str](
        p for site, p in precisions.items() if start[site] != "float" for _ in site.layers
    )
    kinds += Counter(float=len(floats))
    cosine = worst(found)[1] if found else None
    report = Report(
        scales=max(start.values(), key=lambda p: (p != "float", list(start.values()).count(p))),
        layers=dict(sorted(kinds.items(), reverse=True)),
        made_precise={s.label: precisions[s] for s in sites if precisions[s] != start[s]},
        left_in_float=floats,
        tables=tables if tables_of(net) else None,
        calibrated_on=split.calibrated,
        measured_on=sum(sample.count for sample in measured),
        made_up=feeds is None,
        texts_cut=cut,
        cosine=cosine.cosine if cosine else None,
        least_cosine=cosine.least if cosine else None,
        outputs=_output_reports(found),
        caveats=list(filter(None, [*notes, *caveats, refusal])),
    )
    model.producer_name, model.producer_version = "tvm-int8cuda", __version__
    model.doc_string = describe(report)
    return model, report
