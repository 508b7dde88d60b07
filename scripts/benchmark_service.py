"""How a compiled encoder behaves when it is called as a service calls it.

    python -m scripts.benchmark_service BERT.so [--soak-seconds 60]

Compile it with --max-shapes input_ids:32x384. Needs PyTorch.
"""

import argparse
import gc
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tvm_int8cuda
from tvm_int8cuda import Model

Feed = dict[str, Any]


def feed(model: Model, batch: int, length: int) -> Feed:
    ids = torch.randint(1000, 2000, (batch, length), device="cuda")
    known = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return {name: known.get(name, torch.zeros_like(ids)) for name in model.inputs}


def random_feeds(model: Model, count: int) -> list[Feed]:
    shapes = np.random.default_rng(0).integers((1, 8), (9, 129), (count, 2))
    return [feed(model, *shape) for shape in shapes.tolist()]


def on_host(tensors: Feed) -> Feed:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def microseconds(model: Model, inputs: Feed) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(inputs)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def calls_per_second(model: Model, threads: int, calls: int = 300) -> float:
    """At 1×128, each thread on a stream of its own."""

    def work(inputs: Feed) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(calls):
                model(inputs)
            torch.cuda.current_stream().synchronize()

    feeds = [feed(model, 1, 128) for _ in range(threads)]
    torch.cuda.synchronize()
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, feeds))
    return threads * calls / (time.perf_counter() - start)


def varied_over_repeated(model: Model) -> list[float]:
    """The median and the 99th percentile."""
    feeds = random_feeds(model, 900)
    varied = [microseconds(model, inputs) for inputs in feeds][300:]
    repeated = [min(microseconds(model, inputs) for _ in range(5)) for inputs in feeds[300:]]
    return np.percentile(np.divide(varied, repeated), [50, 99]).round(2).tolist()


def numpy_over_tensors(model: Model) -> float:
    tensors = feed(model, 32, 128)
    arrays, resident = (
        statistics.median(microseconds(model, inputs) for _ in range(30))
        for inputs in (on_host(tensors), tensors)
    )
    return arrays / resident


def host_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def gpu_megabytes() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6


def megabytes_kept_by_loads(path: str, loads: int = 30) -> float:
    sizes = []
    for _ in range(3 + loads):
        tvm_int8cuda.load(path).warm_up({"input_ids": (1, 16)})
        sizes.append(host_megabytes())
    return sizes[-1] - sizes[2]


def soak(models: list[Model], seconds: float) -> tuple[int, int, list[tuple[int, int]]]:
    """Eight threads. Gives the calls, the wrong ones, and the megabytes in use after each quarter."""
    cases = [(model, inputs) for model in models for inputs in random_feeds(model, 300)]
    wanted = [model(inputs) for model, inputs in cases]
    torch.cuda.synchronize()
    seeds = itertools.count()

    def work(stream: Any) -> list[bool]:
        rng, end, right = np.random.default_rng(next(seeds)), time.time() + seconds / 4, []
        with torch.cuda.stream(stream):
            while time.time() < end:
                model, inputs = cases[case := rng.integers(len(cases))]
                outputs = model(on_host(inputs) if rng.random() < 0.3 else inputs)
                right += [
                    torch.equal(torch.as_tensor(outputs[name], device="cuda"), want)
                    for name, want in wanted[case].items()
                ]
        return right

    streams, calls, wrong, sizes = [torch.cuda.Stream() for _ in range(8)], 0, 0, []
    with ThreadPoolExecutor(8) as pool:
        for _ in range(4):
            for right in pool.map(work, streams):
                calls, wrong = calls + len(right), wrong + right.count(False)
            sizes.append((round(host_megabytes()), round(gpu_megabytes())))
    return calls, wrong, sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--soak-seconds", type=float, default=60)
    args = parser.parse_args()
    model = tvm_int8cuda.load(args.model)
    _, four, one = (calls_per_second(model, threads) for threads in (4, 4, 1))
    print(f"calls a second: {one:.0f} from one thread, {four / one:.2f} times that from four")
    print("varied over repeated shapes, median and 99th percentile:", varied_over_repeated(model))
    print(f"NumPy over tensors on the GPU: {numpy_over_tensors(model):.2f}")
    print(f"host memory kept by 30 loads: {megabytes_kept_by_loads(args.model):.0f} MB")
    calls, wrong, sizes = soak([model, tvm_int8cuda.load(args.model)], args.soak_seconds)
    print(
        f"eight threads on two models: {wrong} of {calls} outputs wrong; MB on host and GPU: {sizes}"
    )


if __name__ == "__main__":
    main()
