"""What each way of quantizing costs a trained model, which models/export.py exports.

For a text model, the two files have lines of "sentence<TAB>label". An encoder is scored on the cosine
of its mean-pooled outputs to the float model's over 200 sentences, and a classifier also on its
accuracy over all of them. For another model, they are .npz files of inputs.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tvm_int8cuda
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.problems import Arrays
from tvm_int8cuda.quantizer.prepare import read_float_model
from tvm_int8cuda.quantizer.samples import Feeder
from tvm_int8cuda.support.gpu import choose_gpu

RECIPES: dict[str, dict[str, Any]] = {
    "token": {"scales": "token"},
    "token-samples": {"scales": "token"},
    "static": {"scales": "static"},
    "static-0.98": {"scales": "static", "min_cosine": 0.98},
    "static-0.99": {"scales": "static", "min_cosine": 0.99},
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


def results(model: onnx.ModelProto, device: str, feeds: list[Arrays]) -> np.ndarray:
    run = runner(model, device, feeds)
    firsts: Iterable[np.ndarray] = (next(iter(run(feed)))[0] for feed in feeds)
    return np.array([x.mean(0) if x.ndim == 2 else x.ravel() for x in firsts])


def as_samples(path: Path, tokenizer: Path | None, folder: Path) -> dict[str, Any]:
    if not tokenizer:
        return {"samples": path, "text": None, "tokenizer": None}
    text = Path(tempfile.mkdtemp(dir=folder), "lines.txt")
    text.write_text("\n".join(line.split("\t")[0] for line in path.read_text().splitlines()))
    return {"samples": None, "text": text, "tokenizer": tokenizer}


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the float file")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("recipes", nargs="*", help=f"{', '.join(RECIPES)}, or int8 files")
    parser.add_argument("--tokenizer", type=Path)
    parser.add_argument(
        "--device", choices=("onnxruntime", "cuda", "reference"), default="onnxruntime"
    )
    args = parser.parse_args()

    floats = onnx.load(args.model)
    samples, test = (as_samples(p, args.tokenizer, folder) for p in (args.calibration, args.test))
    feeds: list[Arrays] = list(Feeder(read_float_model(floats)).read(**test) or ())
    is_classifier = args.tokenizer and len(floats.graph.output[0].type.tensor_type.shape.dim) == 2
    feeds = feeds if is_classifier else feeds[:SENTENCES]
    expected = results(floats, "onnxruntime", feeds)
    del floats

    for recipe in args.recipes or RECIPES:
        start, given = time.perf_counter(), {} if recipe == "token" else samples
        if recipe in RECIPES:
            model = tvm_int8cuda.quantize(args.model, **given, **RECIPES[recipe])
        else:
            model = onnx.load(recipe)
        seconds, got = time.perf_counter() - start, results(model, args.device, feeds)
        cosines = list(map(cosine, got, expected))
        line = f"cosine {np.mean(cosines):.4f}, least {min(cosines):.4f}"
        if is_classifier:
            labels = [int(row.split("\t")[1]) for row in args.test.read_text().splitlines()]
            ours, theirs = (np.mean(each.argmax(1) == labels) for each in (got, expected))
            line += f", accuracy {ours:.1%} for {theirs:.1%} in float"
        print(f"{args.model.name} {recipe} ({args.device}): {line}; made in {seconds:.0f} s")
        print(
            "".join(f"    {each}\n" for each in model.doc_string.splitlines()), end="", flush=True
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
