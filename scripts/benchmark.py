"""Times our int8 models and PyTorch fp16 in one run, and prints the table of docs/performance.md.

MODELS holds bert-random.qdq.onnx, bert-random.dynamic.onnx, minilm.onnx and
resnet50-random.qdq-all.onnx; see models/. Needs torch and torchvision with CUDA.
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tvm_int8cuda
from scripts import peers
from tvm_int8cuda.gpu import Gpu
from tvm_int8cuda.problems import Epilogue, Gemm
from tvm_int8cuda.strategy import Strategy
from tvm_int8cuda.tuning import harness

BERT = ((1, 128), (8, 128), (32, 128), (128, 128), (1, 384), (8, 384), (32, 384))
CASES: list[tuple[str, tuple[int, ...]]] = [
    *(("bert-random.qdq", shape) for shape in BERT),
    *((name, (batch, 128)) for name in ("bert-random.dynamic", "minilm") for batch in (1, 32)),
    *(("resnet50-random.qdq-all", (batch, 3, 224, 224)) for batch in (1, 32)),
]


def peer_for(name: str, shape: tuple[int, ...]) -> list[Any]:
    if "resnet" in name:
        return peers.resnet50(shape[0])
    return peers.encoder(*((384, 6) if name == "minilm" else (768, 12)), shape[0], shape[1])


def prepare(models: Path, library: Path, name: str, shape: tuple[int, ...]) -> None:
    """In a process of its own: compiles our model, and fills torch.compile's cache for the peer."""
    shapes = {"pixel_values" if "resnet" in name else "input_ids": shape}
    tvm_int8cuda.compile(models / f"{name}.onnx", shapes).save(library)
    peer_for(name, shape)


def ceiling() -> float:
    """The most TOPS that a large int8 GEMM reaches on random data, ours or cuBLAS's."""
    problem, times = Gemm(8192, 8192, 8192, epilogue=Epilogue("int8")), []
    gpu, operands = (
        Gpu.named("".join(map(str, torch.cuda.get_device_capability()))),
        problem.sample(np.random.default_rng(0)),
    )
    kernel = Strategy(gpu).choose(problem).kernels[0]
    times.append(
        harness.run(harness.build(kernel, gpu), problem, kernel, operands, timed=True)[1] * 1e6
    )
    a, b = (torch.from_numpy(operands[name][0]).cuda() for name in "ab")
    times.append(peers.microseconds(lambda: torch._int_mm(a, b.t()), 10))
    return 2 * 8192**3 / min(times) / 1e6


def measure(library: Path, name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    model = tvm_int8cuda.load(library)
    inputs = {
        key: torch.from_numpy(array).cuda() for key, array in model._signature.sample().items()
    }
    ours = peers.microseconds(lambda: model(**inputs))
    theirs = min(map(peers.microseconds, peer_for(name, shape)))
    operations = sum(kernel.get("operations", 0) for kernel in model.inspect()["kernels"])
    return {
        "model": name,
        "shape": shape,
        "ours": ours,
        "peer": theirs,
        "tops": operations / ours / 1e6,
    }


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
            for future in [
                pool.submit(prepare, args.models, *job) for job in jobs if not job[0].exists()
            ]:
                future.result()
        peak, rows = ceiling(), []
        print(
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, int8 ceiling {peak:.0f} TOPS\n"
        )
        print(
            "| Model | Shape | Ours, µs | fp16, µs | Speed-up | Of the ceiling |",
            "| --- " * 6 + "|",
            sep="\n",
        )
        for job in jobs:
            rows.append(row := measure(*job))
            figures = f"{row['ours']:.0f} | {row['peer']:.0f} | {row['peer'] / row['ours']:.2f} | "
            figures += f"{row['tops'] / peak:.0%}"
            print(
                f"| {row['model']} | {'x'.join(map(str, row['shape'][:2]))} | {figures} |",
                flush=True,
            )
    if args.json:
        args.json.write_text(json.dumps({"device": torch.cuda.get_device_name(), "rows": rows}))


if __name__ == "__main__":
    main()
