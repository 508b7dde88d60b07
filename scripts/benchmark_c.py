"""Times a compiled text encoder from C and from Python, and checks that they give the same bits.

    python -m scripts.benchmark_c BERT.so [--batch 1] [--length 128]

The C program runs in a bundle, with an empty environment. Each side calls back to back, first with
tensors on the GPU and then with tensors on the host. The sides take turns. Needs PyTorch.
"""

import argparse
import statistics
import subprocess
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tvm_int8cuda
from scripts.peers import back_to_back
from tvm_int8cuda.driver.bundle import write_bundle
from tvm_int8cuda.toolchain.build import run_tool
from tvm_int8cuda.toolchain.locate import find_cxx, find_toolkit

TURNS = 5
ROUNDS = 250  # kRounds of the C side. A process's first 0.1 s of calls are 4 % slower.
PLACES = "GPU", "host"


def build_timer(model: Path, folder: Path) -> Path:
    write_bundle(model, folder)
    toolkit, source = find_toolkit(), Path(__file__).resolve().with_suffix(".c")
    includes = ["-I.", f"-I{toolkit.nvcc.parents[1] / 'include'}"]
    libraries = ["-L.", "-lint8cuda", "-ldl", "-lrt", "-lpthread", "-Wl,-rpath,$ORIGIN"]
    inputs: list[str | Path] = ["-x", "c", source, "-x", "none", toolkit.runtime_archive]
    run_tool([find_cxx(), "-O2", *includes, *inputs, *libraries, "-o", "timer"], folder)
    return folder / "timer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()
    model, shape = tvm_int8cuda.load(args.model), (args.batch, args.length)
    ids = np.random.default_rng(0).integers(1000, 2000, shape)
    known = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    arrays = {name: known.get(name, 0 * ids).astype(x.dtype) for name, x in model.inputs.items()}
    tensors = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
    (want,) = model(arrays).values()

    times = defaultdict[tuple[str, str], list[float]](list)
    with tempfile.TemporaryDirectory() as scratch:
        timer = build_timer(args.model, Path(scratch, "bundle"))
        command = [str(timer), str(timer.with_name("model.so")), *map(str, shape)]
        given = b"".join(array.tobytes() for array in arrays.values())
        for _ in range(TURNS):
            printed = subprocess.check_output(command, input=given, env={})
            *lines, outputs = printed.split(b"\n", len(PLACES))
            assert outputs == want.tobytes() * len(PLACES), "C and Python differ"
            for place, line, inputs in zip(PLACES, lines, (tensors, arrays), strict=True):
                times[place, "C"].append(statistics.median(map(float, line.split())))
                times[place, "Python"].append(back_to_back(partial(model, inputs), ROUNDS))
    print(f"{torch.cuda.get_device_name()}: C and Python give the same bits")
    for (place, side), each in times.items():
        spread = f"{min(each):.1f} to {max(each):.1f}"
        print(f"{side}, with tensors on the {place}: {statistics.median(each):.1f} us ({spread})")


if __name__ == "__main__":
    main()
