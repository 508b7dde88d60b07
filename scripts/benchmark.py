"""Times our int8 models and PyTorch in one run, and prints the table of docs/performance.md.

MODELS holds an ONNX file for each name in CASES; see models/. A case with no file is left out.
Needs onnxruntime, transformers, and torch and torchvision with CUDA.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import re
import tempfile
from collections import defaultdict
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
from tvm_int8cuda.driver.verify import cosine, run_onnxruntime
from tvm_int8cuda.problems import Arrays
from tvm_int8cuda.support.gpu import Gpu
from tvm_int8cuda.toolchain.build import Unit

ZOO_LAYERS = 6
PEERS_IN_A_PROCESS = 3


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]
    ragged: bool = False
    older_arch: str | None = None  # run that architecture's kernels and configs on this GPU
    fp8: bool = False  # PyTorch is timed with fp8 linear layers too

    def __str__(self) -> str:
        parts = self.model, "x".join(map(str, self.shape)), self.older_arch, "ragged" * self.ragged
        return ".".join(filter(None, parts))

    @property
    def peers(self) -> dict[str, "Case"]:
        fp16 = Case(self.model.partition(".")[0], self.shape, self.ragged)
        return {"fp16": fp16} | ({"fp8": fp16._replace(fp8=True)} if self.fp8 else {})

    @property
    def lengths(self) -> np.ndarray:
        """In a ragged batch, lengths are spread evenly from a tenth of the longest to the longest."""
        batch, longest = self.shape
        return np.linspace(longest // 10 if self.ragged else longest, longest, batch).round()

    def inputs(self, model: tvm_int8cuda.Model) -> Arrays:
        sample = model._signature.sample()
        if "attention_mask" in sample:
            sample["attention_mask"][...] = np.arange(self.shape[1]) < self.lengths[:, None]
        return sample


BERT = ((1, 128), (8, 128), (32, 128), (128, 128), (1, 384), (8, 384), (32, 384), (20, 200))
FP8 = ((1, 128), (32, 128), (128, 128))
OTHER_RECIPES = ("token", "qdq-default", "dynamic")
RESNETS = ("resnet50-random.qdq-all", "resnet50-random.qdq-default")
CASES = [
    *(Case("bert-random.default", shape, fp8=shape in FP8) for shape in BERT),
    Case("bert-random.default", (128, 128), ragged=True),
    Case("bert-random.default", (32, 128), older_arch="sm_89"),
    *(Case("e5.default", (batch, 128)) for batch in (1, 32, 256)),
    *(Case(f"{name}.default", (32, 128)) for name in ("mpnet", "modernbert", "minilm")),
    Case("dinov2.default", (32, 3, 224, 224)),
    Case("whisper.default", (8, 80, 3000)),
    *(Case("bert-random.qdq", shape) for shape in BERT),
    *(Case(f"bert-random.{r}", (batch, 128)) for r in OTHER_RECIPES for batch in (1, 32)),
    *(Case("minilm", (batch, 128)) for batch in (1, 32)),
    *(Case(name, (batch, 3, 224, 224)) for name in RESNETS for batch in (1, 32)),
]
CHECKED = [0, -1]  # the entries of a batch that are compared with onnxruntime
ENCODERS = {"bert-random": (768, 12), "minilm": (384, 6)}  # their widths and depths
INPUTS = {2: "input_ids", 3: "input_features", 4: "pixel_values"}  # by rank


@functools.cache
def peer_calls(peer: Case) -> list[Any]:
    if "resnet" in peer.model:
        return peers.resnet50(peer.shape[0])
    if not (size := ENCODERS.get(peer.model)):
        from models.zoo import catalogue

        inputs = map(torch.from_numpy, catalogue.sample(peer.model, peer.shape[0]).values())
        return [peers.whole_module(catalogue.load(peer.model, ZOO_LAYERS), list(inputs))]
    if peer.ragged:
        return peers.packed_encoder(*size, peer.lengths.astype(int).tolist())
    return peers.encoder(*size, peer.shape[0], peer.shape[1], peer.fp8)


def prepare_peer(peer: Case) -> None:
    peer_calls(peer)


@functools.cache
def time_peer(peer: Case) -> float:
    return peers.back_to_back(min(peer_calls(peer), key=lambda call: peers.microseconds(call, 3)))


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


def prepare(models: Path, folder: Path, case: Case) -> None:
    """Compiles our model, and computes the outputs to expect."""
    path, shapes = models / f"{case.model}.onnx", {INPUTS[len(case.shape)]: case.shape}
    padding = "skip" if case.ragged else "auto"
    with on_hopper(case.older_arch):
        model = tvm_int8cuda.compile(path, shapes, arch=case.older_arch, padding=padding)
    model.save(folder / f"{case}.so")
    checked = {key: x[CHECKED] for key, x in case.inputs(model).items()}
    (expected,) = run_onnxruntime(onnx.load(path), checked, set()).values()
    np.save(folder / f"{case}.npy", expected)


class Ours:
    def __init__(self, case: Case, folder: Path) -> None:
        with on_hopper(case.older_arch):
            self._model = tvm_int8cuda.load(folder / f"{case}.so")
            sample, expected = case.inputs(self._model), np.load(folder / f"{case}.npy")
            self._inputs = {key: torch.from_numpy(array).cuda() for key, array in sample.items()}
            (output,) = self._model(**self._inputs).values()
        real = sample["attention_mask"][CHECKED] > 0 if case.ragged else ...
        self._row = case._asdict() | {
            "launches": len(self._model.inspect()["kernels"]),
            "cosine": cosine(output[CHECKED].cpu().numpy()[real], expected[real]),
        }

    def measure(self) -> dict[str, Any]:
        return self._row | {"ours": peers.back_to_back(lambda: self._model(**self._inputs))}


def table_row(row: dict[str, Any]) -> str:
    times = row["times"]
    cells = (
        row["model"] + f", as for {row['older_arch']}" * bool(row["older_arch"]),
        "x".join(map(str, row["shape"])) + ", ragged" * row["ragged"],
        f"{row['ours']:.0f}",
        f"{times['fp16']:.0f}",
        f"{times['fp16'] / row['ours']:.2f}",
        f"{times['fp8']:.0f} ({times['fp8'] / row['ours']:.2f})" if row["fp8"] else "",
        str(row["launches"]),
        f"{row['cosine']:.4f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path)
    add("--only", default="", metavar="REGEX", help="the cases to run, such as 'qdq.32x128'")
    add("--json", type=Path, help="also write the figures here, for scripts.chart")
    add("--keep", type=Path, help="a folder for the compiled models, which are reused")
    add("--processes", type=int, help="that compile our models (default: one for each core)")
    add("--no-timing", action="store_true", help="only compile, for a later run with --keep")
    add("--no-compiling", action="store_true", help="leave out the cases that --keep lacks")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(args.keep or stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        cases = [case for case in CASES if (args.models / f"{case.model}.onnx").exists()]
        cases = [case for case in cases if re.search(args.only, str(case))]
        missing = [case for case in cases if not (folder / f"{case}.npy").exists()]
        if args.no_compiling:
            cases, missing = [case for case in cases if case not in missing], []

        def processes(count: int | None, niceness: int = 0) -> ProcessPoolExecutor:
            context = multiprocessing.get_context("spawn")
            return stack.enter_context(ProcessPoolExecutor(count, context, os.nice, (niceness,)))

        # Peers are compiled in processes of their own, and wait there to be timed.
        alike, homes = defaultdict[str, list[Case]](list), dict[Case, ProcessPoolExecutor]()
        for peer in dict.fromkeys(peer for case in cases for peer in case.peers.values()):
            others = alike[peer.model]
            homes[peer] = homes[others[-1]] if len(others) % PEERS_IN_A_PROCESS else processes(1)
            others.append(peer)
        compiled = [home.submit(prepare_peer, peer) for peer, home in homes.items()]
        pool = processes(args.processes, niceness=10)  # nvcc must not starve the peers
        prepared = {case: pool.submit(prepare, args.models, folder, case) for case in missing}
        ready = {}
        for case in cases:
            try:
                if case in prepared:
                    prepared[case].result()
                if not args.no_timing:
                    ready[case] = Ours(case, folder)
            except tvm_int8cuda.Int8CudaError as error:
                print(f"{case} failed: {error}", flush=True)
        wait(compiled)
        if args.no_timing:
            return

        card, rows = torch.cuda.get_device_name(), []
        print(f"{card}, PyTorch {torch.__version__}\n")
        print(
            "| Model | Shape | Ours, µs | fp16, µs | Times as fast | fp8, µs | Launches | Cosine |"
        )
        print("| --- " * 8 + "|")
        for case, ours in ready.items():
            times = {k: homes[p].submit(time_peer, p).result() for k, p in case.peers.items()}
            rows.append(ours.measure() | {"times": times})
            print(table_row(rows[-1]), flush=True)
            if args.json:
                args.json.write_text(json.dumps({"device": card, "rows": rows}))


if __name__ == "__main__":
    main()
