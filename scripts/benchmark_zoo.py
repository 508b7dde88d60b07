"""Exports the zoo's models, compiles and checks them, and times each beside PyTorch in fp16.

python -m scripts.benchmark_zoo [NAME.RECIPE:BATCH ...] [--seconds 600] [--json RESULTS.json]

The work is shared among processes, one for each core, and starts in the order given. A row is
printed as soon as both sides are timed. At the deadline, what is unfinished is printed as such.
"""

import argparse
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

# A process that has started CUDA cannot be forked, and PyTorch would start it to look for a GPU.
os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OMP_NUM_THREADS": "1"}

import torch
import torch._inductor.compile_fx  # once, rather than in each process

import tvm_int8cuda
from models.zoo import catalogue, files
from scripts import peers
from scripts.turns import Job, Turn, run_jobs
from tvm_int8cuda.support.files import atomic_path

# The slowest to prepare come first.
EVERY_ROW = """
    yolo.qdq-all:8 efficientnet.qdq-all:32 swin.qdq-inputs:32 mobilenetv3.qdq-all:32
    mobilenetv2.qdq-all:32 mobilenetv2-tfpad.qdq-all:32 convnext.qdq-inputs:32 qwen3.qdq:32
    deberta.qdq:32 wav2vec2.qdq-inputs:8 unet.qdq-all:8 unet-bilinear.qdq-all:8 modernbert.qdq:32
    nomic.qdq:32 t5.dynamic:32 whisper.qdq-linear:8 mpnet.dynamic-floatdown:32 mpnet.dynamic:32
    gpt2.qdq-inputs:32 xlmr.qdq:32 dinov2.qdq-inputs:32 clip-text.qdq:32 e5.optimum:32
    e5.dynamic:32 vit.qdq-inputs:32 bert.qdq:32 resnet18.qdq-all:32
"""
LEAST_COSINE = 0.9  # to the float model; quantizing stays above it, and a fault falls below
COLUMNS = ("Model and recipe", "Batch", "Ours, µs", "fp16, µs", "Times as fast", "Launches")


class Row(NamedTuple):
    name: str
    recipe: str
    batch: int

    def __str__(self) -> str:
        return f"{self.name}.{self.recipe}:{self.batch}"

    @property
    def peer(self) -> str:
        return f"{self.name}.fp16:{self.batch}"


def parse_row(text: str) -> Row:
    stem, _, batch = text.partition(":")
    name, _, recipe = stem.partition(".")
    if name in catalogue.MODELS and recipe in files.RECIPES and batch.isdecimal() and int(batch):
        return Row(name, recipe, int(batch))
    raise argparse.ArgumentTypeError(
        f"{text!r} is not NAME.RECIPE:BATCH. Names: {', '.join(catalogue.MODELS)}. "
        f"Recipes: {', '.join(files.RECIPES)}."
    )


def microseconds(call: Callable[[], Any], turn: Turn) -> float:
    """The median of rounds of ten calls, with the GPU and the CPUs to itself."""
    times = []
    call()
    with turn:
        time.sleep(0.2)  # the GPU may still be running what the other processes had enqueued
        for _ in range(3):
            call()
        for _ in range(7):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(10):
                call()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e5)
    return statistics.median(times)


def inputs_of(row: Row) -> dict[str, torch.Tensor]:
    arrays = catalogue.sample(row.name, row.batch)
    return {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}


def export(row: Row, layers: int, folder: Path, turn: Turn) -> dict[str, Any]:
    files.export(row.name, layers, folder / f"{row.name}.onnx")
    return {}


@torch.no_grad()
def time_ours(row: Row, layers: int, folder: Path, turn: Turn) -> dict[str, Any]:
    files.quantize(
        row.name, row.recipe, folder / f"{row.name}.onnx", path := folder / f"{row}.onnx"
    )
    inputs = inputs_of(row)
    model = tvm_int8cuda.compile(path, {name: tuple(x.shape) for name, x in inputs.items()})
    want = catalogue.load(row.name, layers).cuda()(*inputs.values())
    have = model(**inputs)["output"]
    backends = [launch["backend"] for launch in model.inspect()["kernels"]]
    return {
        "cosine": float(torch.cosine_similarity(have.flatten(), want.flatten(), 0)),
        "launches": len(backends),
        "on_tvm": backends.count("tvm"),
        "microseconds": microseconds(lambda: model(**inputs), turn),
    }


@torch.no_grad()
def time_peer(row: Row, layers: int, turn: Turn) -> dict[str, Any]:
    call = peers.whole_module(catalogue.load(row.name, layers), list(inputs_of(row).values()))
    return {"microseconds": microseconds(call, turn)}


def jobs_for(rows: list[Row], layers: int, folder: Path) -> dict[str, Job]:
    jobs = {}
    for row in rows:
        jobs[row.peer] = Job(partial(time_peer, row, layers))
        jobs[row.name] = Job(partial(export, row, layers, folder))
        jobs[str(row)] = Job(partial(time_ours, row, layers, folder), after=row.name)
    return jobs


def line_for(row: Row, ours: dict[str, Any], peer: dict[str, Any]) -> str:
    times = [side.get("microseconds") for side in (ours, peer)]
    cells = [f"{row.name}.{row.recipe}", row.batch, *(f"{t:,.0f}" if t else "" for t in times)]
    cells.append(f"{times[1] / times[0]:.2f}" if times[0] and times[1] else "")
    cells += [ours.get("launches", ""), ours.get("on_tvm", "")]
    cells.append(f"{ours['cosine']:.4f}" if "cosine" in ours else "")
    return f"| {' | '.join(map(str, cells))} | {'; '.join(faults_of(ours, peer))}".rstrip()


def faults_of(ours: dict[str, Any], peer: dict[str, Any]) -> list[str]:
    sides = {"ours": ours, "fp16": peer}
    faults = [f"{name}: {side['error']}" for name, side in sides.items() if "error" in side]
    if not ours.get("cosine", 1) >= LEAST_COSINE:  # written so that NaN fails too
        faults.append("far from the float model")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=parse_row, metavar="NAME.RECIPE:BATCH")
    parser.add_argument("--seconds", type=float, default=3600, help="the deadline")
    parser.add_argument("--layers", type=int, default=6, help="at most, in a transformer or stage")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="rewritten after each result")
    parser.add_argument("--fp16-from", type=Path, help="an earlier --json, whose fp16 times to use")
    args = parser.parse_args()
    rows = list(dict.fromkeys(args.rows or map(parse_row, EVERY_ROW.split())))
    if not torch.cuda.is_available():
        parser.error("no NVIDIA GPU was found, and timing needs one")
    if args.fp16_from and not args.fp16_from.is_file():
        parser.error(f"there is no file {args.fp16_from}")
    earlier = json.loads(args.fp16_from.read_text()) if args.fp16_from else {}
    results = {r.peer: earlier[r.peer] for r in rows if "microseconds" in earlier.get(r.peer, {})}
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    print(
        f"| {' | '.join(COLUMNS)} | On TVM's defaults | Cosine to float |\n{'| --- ' * 8}|",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            k: v for k, v in jobs_for(rows, args.layers, Path(folder)).items() if k not in results
        }
        for key, result in run_jobs(jobs, max(args.processes, 1), args.seconds):
            results[key] = result
            if args.json:
                with atomic_path(args.json) as path:
                    path.write_text(json.dumps(results, indent=1))
            for row in rows:
                if key in (sides := (str(row), row.peer)) and results.keys() >= set(sides):
                    print(line_for(row, *map(results.__getitem__, sides)), flush=True)
    return any(faults_of(results[str(row)], results[row.peer]) for row in rows)


if __name__ == "__main__":
    sys.exit(main())
