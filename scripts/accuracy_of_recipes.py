"""What each way of quantizing costs a trained model, which models/export.py exports.

For a text model, the two files have lines of "sentence<TAB>label". An encoder is scored on the centred
cosine of its mean-pooled outputs over 200 sentences, and of its tokens. A classifier is also scored on
its accuracy over all sentences. For another model, the files are .npz files of inputs, such
as models/photographs.py makes.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from scipy.special import softmax

import tvm_int8cuda
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.problems import Arrays
from tvm_int8cuda.quantizer.measure import compare
from tvm_int8cuda.quantizer.prepare import read_float_model
from tvm_int8cuda.quantizer.samples import Feeder
from tvm_int8cuda.support.gpu import choose_gpu

# Those that end in "-samples" get samples, as static ones must. A bar of 0 shows the recipe alone.
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "default-samples": {},
    "token": {"scales": "token", "min_cosine": 0},
    "token-samples": {"scales": "token", "min_cosine": 0},
    "static-samples": {"scales": "static"},
    "static-only-samples": {"scales": "static", "min_cosine": 0},
}
SENTENCES = 200


def runner(model: onnx.ModelProto, device: str, feeds: list[Arrays]) -> Callable[[Arrays], Any]:
    if device == "onnxruntime":
        return functools.partial(onnxruntime_session(model).run, None)
    limits = {name: tuple(np.max([f[name].shape for f in feeds], 0).tolist()) for name in feeds[0]}
    run = (
        tvm_int8cuda.compile(model, max_shapes=limits)
        if device == "cuda"
        else make_plan(model, choose_gpu(None, True), Options(max_shapes=limits)).run_reference
    )
    return lambda feed: run(feed).values()


def results(model: onnx.ModelProto, device: str, feeds: list[Arrays]) -> list[list[np.ndarray]]:
    """For each output, its value for each sample."""
    run = runner(model, device, feeds)
    return [[x[0] for x in each] for each in zip(*map(run, feeds), strict=True)]


def as_pairs(sentences: list[str]) -> list[str]:
    """A query is a few words: of its document in half of the pairs, and of another in the rest."""
    queries = [" ".join(each.split()[:6]) for each in sentences]
    return [f"{queries[i - i // 4 % 2]}\t{each}" for i, each in enumerate(sentences)]


def as_samples(path: Path, tokenizer: Path | None, pairs: bool, folder: Path) -> dict[str, Any]:
    if not tokenizer:
        return {"samples": path}
    sentences = [line.split("\t")[0] for line in path.read_text().splitlines()]
    text = Path(tempfile.mkdtemp(dir=folder), "lines.txt")
    text.write_text("\n".join(as_pairs(sentences) if pairs else sentences))
    return {"pairs" if pairs else "text": text, "tokenizer": tokenizer}


def detections(got: list[list[np.ndarray]], expected: list[list[np.ndarray]]) -> str:
    """DETR's. One is kept if the other model finds its class, with a box that overlaps by half."""

    def found(outputs: tuple[np.ndarray, ...], least: float) -> list[tuple[int, np.ndarray]]:
        logits, boxes = outputs
        chances = softmax(logits, -1)[:, :-1]
        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        return [
            (p.argmax(), box) for p, box in zip(chances, corners, strict=True) if p.max() > least
        ]

    def overlap(a: np.ndarray, b: np.ndarray) -> float:
        both = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
        return both / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - both)

    def kept(first: list[list[np.ndarray]], second: list[list[np.ndarray]]) -> str:
        overlaps = [
            max((overlap(box, near) for k, near in found(theirs, 0.5) if k == label), default=0)
            for mine, theirs in zip(*(zip(*x, strict=True) for x in (first, second)), strict=True)
            for label, box in found(mine, 0.9)
        ]
        count = sum(each > 0.5 for each in overlaps)
        return f"{count} of {len(overlaps)} (least overlap {min(overlaps, default=1):.2f})"

    logits, boxes = map(compare, got, expected)
    return (
        f"{logits} for logits, {boxes} for boxes; it keeps {kept(expected, got)} sure detections, "
        f"and the float model has {kept(got, expected)} of its own"
    )


def scores(outputs: list[list[np.ndarray]], floats: list[list[np.ndarray]]) -> str:
    if len(floats) == 2 and floats[1][0].shape[-1:] == (4,):
        return detections(outputs, floats)
    got, expected = outputs[0], floats[0]
    if expected[0].ndim != 2:
        return str(compare(got, expected, is_classifier=True))
    pooled = compare([x.mean(0) for x in got], [x.mean(0) for x in expected])
    return f"pooled {pooled}, tokens {compare(got, expected, by_position=True)}"


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the float file")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("recipes", nargs="*", help=f"{', '.join(RECIPES)}, or int8 files")
    parser.add_argument("--tokenizer", type=Path)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save the int8 files here")
    parser.add_argument("--pairs", action="store_true", help="for a reranker")
    parser.add_argument(
        "--device", choices=("onnxruntime", "cuda", "reference"), default="onnxruntime"
    )
    args = parser.parse_args()

    floats = onnx.load(args.model)
    samples, test = (
        as_samples(p, args.tokenizer, args.pairs, folder) for p in (args.calibration, args.test)
    )
    feeds: list[Arrays] = list(Feeder(read_float_model(floats)).read(**test) or ())
    is_classifier = (
        args.tokenizer
        and not args.pairs
        and len(floats.graph.output[0].type.tensor_type.shape.dim) == 2
    )
    feeds = feeds if is_classifier else feeds[:SENTENCES]
    expected = results(floats, "onnxruntime", feeds)
    del floats

    for recipe in args.recipes or RECIPES:
        start, given = time.perf_counter(), samples if recipe.endswith("-samples") else {}
        if recipe in RECIPES:
            model = tvm_int8cuda.quantize(args.model, **given, **RECIPES[recipe])
            if args.keep:
                onnx.save(model, args.keep / f"{args.model.name.split('.')[0]}.{recipe}.onnx")
        else:
            model = onnx.load(recipe)
        seconds, got = time.perf_counter() - start, results(model, args.device, feeds)
        line = f"centred cosine {scores(got, expected)}"
        if is_classifier:
            labels = [int(row.split("\t")[1]) for row in args.test.read_text().splitlines()]
            ours, theirs = (np.mean(np.argmax(each[0], 1) == labels) for each in (got, expected))
            line += f", accuracy {ours:.1%} for {theirs:.1%} in float"
        print(f"{args.model.name} {recipe} ({args.device}): {line}")
        print(f"    {model.ByteSize() / 1e6:.1f} MB, made in {seconds:.0f} s")
        print(
            "".join(f"    {each}\n" for each in model.doc_string.splitlines()), end="", flush=True
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
