"""Times our int8 models and PyTorch fp16 in one run, and prints the table of docs/performance.md.

MODELS holds an ONNX file for each name in CASES; see models/. A case with no file is left out.
Needs onnxruntime, and torch and torchvision with CUDA.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import onnx
import torch

import tvm_int8cuda
from scripts import peers
from tvm_int8cuda.backends import harness
from tvm_int8cuda.driver.verify import cosine, run_onnxruntime
from tvm_int8cuda.problems import Arrays, Epilogue, Gemm
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu, choose_gpu
from tvm_int8cuda.toolchain.build import Unit


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]
    padding: str = "keep"
    ragged: bool = False
    older_arch: str | None = None  # run that architecture's kernels and configs on this GPU

    @property
    def peer(self) -> "Case":
        return Case(self.model.partition(".")[0], self.shape, ragged=self.ragged)

    @property
    def lengths(self) -> np.ndarray:
        """In a ragged batch, lengths are spread evenly from a tenth of the longest to the longest."""
        batch, longest = self.shape
        return np.linspace(longest // 10 if self.ragged else longest, longest, batch).round()

    def library(self, folder: Path) -> Path:
        parts = self.model, "x".join(map(str, self.shape)), self.older_arch or self.padding
        return folder / f"{'.'.join(parts)}.so"

    def inputs(self, model: tvm_int8cuda.Model) -> Arrays:
        sample = model._signature.sample()
        if "attention_mask" in sample:
            sample["attention_mask"][...] = np.arange(self.shape[1]) < self.lengths[:, None]
        return sample


BERT = ((1, 128), (8, 128), (32, 128), (128, 128), (1, 384), (8, 384), (32, 384), (20, 200))
ENCODERS = ("bert-random.qdq-default", "bert-random.dynamic", "minilm")
RESNETS = ("resnet50-random.qdq-all", "resnet50-random.qdq-default")
CASES = [
    *(Case("bert-random.qdq", shape) for shape in BERT),
    *(Case("bert-random.token", (batch, 128)) for batch in (1, 32, 128)),
    *(Case(name, (batch, 128)) for name in ENCODERS for batch in (1, 32)),
    *(Case(name, (batch, 3, 224, 224)) for name in RESNETS for batch in (1, 32)),
    Case("bert-random.qdq", (32, 128), older_arch="sm_89"),
    Case("bert-random.qdq", (128, 128), "skip"),
    *(Case(f"bert-random.{r}", (128, 128), "skip", True) for r in ("qdq", "token", "dynamic")),
]
CHECKED = [0, -1]  # the entries of a batch that are compared with onnxruntime


@functools.cache
def peer_calls(peer: Case) -> list[Any]:
    if "resnet" in peer.model:
        return peers.resnet50(peer.shape[0])
    size = (384, 6) if peer.model == "minilm" else (768, 12)
    if peer.ragged:
        return peers.packed_encoder(*size, peer.lengths.astype(int).tolist())
    return peers.encoder(*size, peer.shape[0], peer.shape[1])


def time_peer(peer: Case) -> float:
    return min(map(peers.microseconds, peer_calls(peer)))


@contextlib.contextmanager
def on_hopper(older_arch: str | None) -> Iterator[None]:
    """An older GPU's code is assembled for sm_90 instead, and is not refused there."""
    flags = vars(Unit)["flags"].fget

    def for_hopper(unit: Unit) -> list[str]:
        return [flag.replace(f"code={older_arch}", "code=sm_90") for flag in flags(unit)]

    with contextlib.ExitStack() as stack:
        if older_arch:
            stack.enter_context(mock.patch.object(Unit, "flags", property(for_hopper)))
            stack.enter_context(mock.patch.object(Gpu, "runs_code_for", return_value=True))
        yield


def prepare(models: Path, folder: Path, case: Case) -> np.ndarray:
    """Compiles our model, and computes the outputs to expect."""
    path, library = models / f"{case.model}.onnx", case.library(folder)
    if not library.exists():
        shapes = {"pixel_values" if "resnet" in case.model else "input_ids": case.shape}
        with on_hopper(case.older_arch):
            model = tvm_int8cuda.compile(path, shapes, arch=case.older_arch, padding=case.padding)
        model.save(library)
    checked = {key: x[CHECKED] for key, x in case.inputs(tvm_int8cuda.load(library)).items()}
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


def measure(case: Case, folder: Path, expected: np.ndarray) -> dict[str, Any]:
    model = tvm_int8cuda.load(case.library(folder))
    sample = case.inputs(model)
    inputs = {key: torch.from_numpy(array).cuda() for key, array in sample.items()}
    ours = peers.microseconds(lambda: model(**inputs))
    (output,) = model(**inputs).values()
    real = sample["attention_mask"][CHECKED] > 0 if case.ragged else ...
    operations = sum(kernel.get("operations", 0) for kernel in model.inspect()["kernels"])
    return case._asdict() | {
        "ours": ours,
        "tops": None if case.ragged else operations / ours / 1e6,
        "cosine": cosine(output[CHECKED].cpu().numpy()[real], expected[real]),
    }


def table_row(row: dict[str, Any], peak: float) -> str:
    cells = (
        row["model"]
        + ", --padding skip" * (row["padding"] == "skip")
        + f", as for {row['older_arch']}" * bool(row["older_arch"]),
        "x".join(map(str, row["shape"])) + ", ragged" * row["ragged"],
        f"{row['ours']:.0f}",
        f"{row['peer']:.0f}",
        f"{row['peer'] / row['ours']:.2f}",
        f"{row['tops'] / peak:.0%}" if row["tops"] else "",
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
    parser.add_argument(
        "--pause", action="store_true", help="wait for a line of input before timing"
    )
    args = parser.parse_args()
    cases = [case for case in CASES if (args.models / f"{case.model}.onnx").exists()]
    with contextlib.ExitStack() as stack:
        folder = Path(args.keep or stack.enter_context(tempfile.TemporaryDirectory()))

        def processes(count: int | None) -> ProcessPoolExecutor:
            return stack.enter_context(
                ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
            )

        # Each peer is compiled in a process of its own, and waits there to be timed.
        homes, pool = (
            {peer: processes(1) for peer in {case.peer for case in cases}},
            processes(None),
        )
        compiled = [home.submit(time_peer, peer) for peer, home in homes.items()]
        prepared = [pool.submit(prepare, args.models, folder, case) for case in cases]
        wait(compiled)
        wait(prepared)
        if args.pause:
            input("ready\n")
        peak, card, rows = ceiling(), torch.cuda.get_device_name(), []
        print(f"{card}, PyTorch {torch.__version__}, int8 ceiling {peak:.0f} TOPS\n")
        print("| Model | Shape | Ours, µs | fp16, µs | Times as fast | Of the ceiling | Cosine |")
        print("| --- " * 7 + "|")
        for case, expected in zip(cases, prepared, strict=True):
            try:
                theirs = homes[case.peer].submit(time_peer, case.peer).result()
                with on_hopper(case.older_arch):
                    rows.append(measure(case, folder, expected.result()) | {"peer": theirs})
                print(table_row(rows[-1], peak), flush=True)
            except tvm_int8cuda.Int8CudaError as error:
                print(f"| {case.model} | {case.shape} | failed: {error} |", flush=True)
        if args.json:
            args.json.write_text(json.dumps({"device": card, "rows": rows}))


if __name__ == "__main__":
    main()
