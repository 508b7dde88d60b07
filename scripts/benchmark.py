"""Times our int8 models and PyTorch fp16 in one run, and prints the table of docs/performance.md.

MODELS holds an ONNX file for each name in CASES; see models/.
Needs onnxruntime, and torch and torchvision with CUDA.
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import tvm_int8cuda
from scripts import peers
from tvm_int8cuda.backends import harness
from tvm_int8cuda.driver.verify import cosine, run_onnxruntime
from tvm_int8cuda.problems import Epilogue, Gemm
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import choose_gpu

BERT = ((1, 128), (8, 128), (32, 128), (128, 128), (1, 384), (8, 384), (32, 384))
ENCODERS = ("bert-random.qdq-default", "bert-random.dynamic", "minilm")
RESNETS = ("resnet50-random.qdq-all", "resnet50-random.qdq-default")
CASES: list[tuple[str, tuple[int, ...]]] = [
    *(("bert-random.qdq", shape) for shape in BERT),
    *((name, (batch, 128)) for name in ENCODERS for batch in (1, 32)),
    *((name, (batch, 3, 224, 224)) for name in RESNETS for batch in (1, 32)),
]
CHECKED = [0, -1]  # the entries of a batch that are held against onnxruntime


def peer_for(name: str, shape: tuple[int, ...]) -> list[Any]:
    if "resnet" in name:
        return peers.resnet50(shape[0])
    return peers.encoder(*((384, 6) if name == "minilm" else (768, 12)), shape[0], shape[1])


def prepare(models: Path, library: Path, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Compiles our model, fills torch.compile's cache for the peer, and gives the right answer."""
    path = models / f"{name}.onnx"
    if not library.exists():
        shapes = {"pixel_values" if "resnet" in name else "input_ids": shape}
        tvm_int8cuda.compile(path, shapes).save(library)
    peer_for(name, shape)
    inputs = tvm_int8cuda.load(library)._signature.sample()
    checked = {key: array[CHECKED] for key, array in inputs.items()}
    (expected,) = run_onnxruntime(onnx.load(path), checked, set()).values()
    return expected


def ceiling() -> float:
    """The most TOPS that a large int8 GEMM reaches on random data, ours or cuBLAS's."""
    # The largest runs long enough for the card to lower its clock.
    return max(best_tops(*sizes) for sizes in ((16384, 768, 3072), (4224, 4096, 4096), (8192,) * 3))


def best_tops(m: int, n: int, k: int) -> float:
    problem, gpu = Gemm(m, n, k, epilogue=Epilogue("int8")), choose_gpu(None)
    operands = problem.sample(np.random.default_rng(0))
    kernel = Strategy(gpu).choose(problem).kernels[0]
    _, seconds = harness.run(harness.build(kernel, gpu), problem, kernel, operands, timed=True)
    a, b = (torch.from_numpy(operands[name][0]).cuda() for name in "ab")
    theirs = peers.microseconds(lambda: torch._int_mm(a, b.t()), 10)
    return 2 * m * n * k / min(seconds * 1e6, theirs) / 1e6


def measure(
    library: Path, name: str, shape: tuple[int, ...], expected: np.ndarray
) -> dict[str, Any]:
    model = tvm_int8cuda.load(library)
    sample = model._signature.sample()
    inputs = {key: torch.from_numpy(array).cuda() for key, array in sample.items()}
    theirs = min(map(peers.microseconds, peer_for(name, shape)))
    ours = peers.microseconds(lambda: model(**inputs))
    (output,) = model(**inputs).values()
    operations = sum(kernel.get("operations", 0) for kernel in model.inspect()["kernels"])
    return {
        "model": name,
        "shape": shape,
        "ours": ours,
        "peer": theirs,
        "tops": operations / ours / 1e6,
        "cosine": cosine(output.cpu().numpy()[CHECKED], expected),
    }


def table_row(row: dict[str, Any], peak: float) -> str:
    cells = (
        row["model"],
        "x".join(map(str, row["shape"])),
        f"{row['ours']:.0f}",
        f"{row['peer']:.0f}",
        f"{row['peer'] / row['ours']:.2f}",
        f"{row['tops'] / peak:.0%}",
        f"{row['cosine']:.4f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--json", type=Path, help="also write the figures here, for scripts.chart")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the compiled models, which are reused"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [
            (Path(args.keep or scratch, f"{name}.{'x'.join(map(str, shape))}.so"), name, shape)
            for name, shape in CASES
        ]
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            prepared = [pool.submit(prepare, args.models, *job) for job in jobs]
        peak, card, rows = ceiling(), torch.cuda.get_device_name(), []
        print(f"{card}, PyTorch {torch.__version__}, int8 ceiling {peak:.0f} TOPS\n")
        print("| Model | Shape | Ours, µs | fp16, µs | Speed-up | Of the ceiling | Cosine |")
        print("| --- " * 7 + "|")
        for job, expected in zip(jobs, prepared, strict=True):
            rows.append(measure(*job, expected.result()))
            print(table_row(rows[-1], peak), flush=True)
    if args.json:
        args.json.write_text(json.dumps({"device": card, "rows": rows}))


if __name__ == "__main__":
    main()
