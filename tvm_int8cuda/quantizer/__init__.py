"""Turning a float ONNX model into a standard int8 one."""

import importlib.util
from collections.abc import Iterable, Iterator
from typing import TypedDict

from ..support.errors import Int8CudaError

# Only `quantize` and `verify --against` import this package, so nothing else needs onnx-ir.
if not importlib.util.find_spec("onnx_ir"):
    raise Int8CudaError("this needs onnx-ir. Run: pip install onnx-ir")

import onnx
import onnx_ir as ir

from ..importer.loading import MOST_FILE_BYTES
from ..problems import Arrays
from ..support.files import PathLike
from ..support.names import __version__
from ..support.npz import Samples
from .accuracy import Evaluator
from .layers import Site, find_sites
from .network import Network, is_constant
from .prepare import read_float_model
from .progress import progress
from .recipe import Builder, Precision
from .samples import Feeder
from .search import raise_precision

HELD_OUT_EVERY, MOST_HELD_OUT, MOST_FOR_RANKING = 4, 32, 8


class Report(TypedDict):
    scales: str
    layers: dict[str, int]  # how many have each precision
    made_precise: dict[str, str]  # to reach min_cosine
    calibrated_on: int
    measured_on: int
    cosine: float | None  # the mean, for the worst output
    least_cosine: float | None


class _Split:
    """One pass over the samples, which keeps a few for measuring and yields the rest."""

    def __init__(self) -> None:
        self.held_out: list[Arrays] = []
        self.for_ranking: list[Arrays] = []
        self.calibrated = 0

    def __call__(self, feeds: Iterable[Arrays]) -> Iterator[Arrays]:
        for number, feed in enumerate(progress(feeds, "calibrating", "sample")):
            if number % HELD_OUT_EVERY == 1 and len(self.held_out) < MOST_HELD_OUT:
                self.held_out.append(feed)
                continue
            if len(self.for_ranking) < MOST_FOR_RANKING:
                self.for_ranking.append(feed)
            self.calibrated += 1
            yield feed


def _default_scales(net: Network, sites: list[Site]) -> str:
    attends = any(
        "Attention" in node.op_type
        or (node.op_type in ("MatMul", "Einsum") and not any(map(is_constant, node.inputs)))
        for node in net.graph
    )
    images = sum(site.is_image for site in sites)
    is_transformer = attends and 2 * images < len(sites)
    return "static" if images and not is_transformer else "token"


def check_cosine(target: float | None) -> None:
    if target is not None and not 0 <= target <= 1:
        raise Int8CudaError(f"--min-cosine is {target}. Give a number from 0 to 1, such as 0.99.")


def quantize_model(
    source: PathLike | onnx.ModelProto,
    samples: Samples | None = None,
    text: PathLike | None = None,
    tokenizer: PathLike | None = None,
    scales: str | None = None,
    min_cosine: float | None = None,
) -> tuple[onnx.ModelProto, Report]:
    if scales not in (None, "token", "static"):
        raise Int8CudaError(f"unknown scales {scales!r}. Choose token or static.")
    check_cosine(min_cosine)
    net = read_float_model(source)
    if not (sites := find_sites(net)):
        raise Int8CudaError(
            "the model has nothing to quantize: no MatMul, Gemm or Conv with constant float weights."
        )
    scales = scales or _default_scales(net, sites)
    start: dict[Site, Precision] = {
        site: "static" if scales == "static" else "float" if site.is_image else "token"
        for site in sites
    }
    quantized = [site for site in sites if start[site] != "float"]
    if not quantized:
        raise Int8CudaError("convolutions cannot have a scale for each token. Use --scales static.")

    builder, split = Builder(net, quantized), _Split()
    feeder = Feeder([ir.to_proto(value) for value in net.graph.inputs])
    if (feeds := feeder.read(samples, text, tokenizer)) is not None:
        builder.calibrate(split(feeds))
    elif scales == "static" or min_cosine is not None:
        what = "static scales need" if scales == "static" else "--min-cosine needs"
        raise Int8CudaError(
            f"{what} samples. Give --samples IN.npz, or --text LINES.txt --tokenizer tokenizer.json."
        )
    precisions, cosine = start, None
    if min_cosine is not None:
        if not split.held_out:
            raise Int8CudaError("--min-cosine needs more than one sample. Give a few dozen.")
        evaluators = (Evaluator(net, each) for each in (split.for_ranking, split.held_out))
        precisions, cosine = raise_precision(min_cosine, builder, start, *evaluators)
    int8 = builder.build(precisions)
    if split.held_out and not cosine:
        cosine = Evaluator(net, split.held_out).worst(int8)

    kinds = [precision for site, precision in precisions.items() for _ in site.layers]
    report = Report(
        scales=scales,
        layers={kind: kinds.count(kind) for kind in sorted(set(kinds), reverse=True)},
        made_precise={s.label: precisions[s] for s in sites if precisions[s] != start[s]},
        calibrated_on=split.calibrated,
        measured_on=len(split.held_out),
        cosine=cosine.mean if cosine else None,
        least_cosine=cosine.least if cosine else None,
    )
    if sum(x.const_value.nbytes for x in int8.graph.initializers.values()) > 0.99 * MOST_FILE_BYTES:
        raise Int8CudaError("the int8 model would be over ONNX's limit of 2 GiB. Split the model.")
    model = int8.to_proto()
    model.producer_name, model.producer_version = "tvm-int8cuda", __version__
    model.doc_string = describe(report)
    return model, report


def describe(report: Report) -> str:
    words = {
        "token": "with a scale for each token",
        "static": "with static scales",
        "float": "in float",
    }
    lines = ["layers: " + ", ".join(f"{n} {words[kind]}" for kind, n in report["layers"].items())]
    lines += [
        f"made more precise, {words[k]}: {label}" for label, k in report["made_precise"].items()
    ]
    if report["cosine"] is None:
        return "\n".join([*lines, "accuracy was not measured: that takes samples, two or more"])
    lines.append(
        f"cosine to the float model: {report['cosine']:.4f} (least {report['least_cosine']:.4f}) "
        f"on {report['measured_on']} samples, after calibrating on {report['calibrated_on']} others"
    )
    return "\n".join(lines)
