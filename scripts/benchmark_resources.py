"""What compiling a model costs in time and host memory and, with a GPU, what it holds there."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tvm_int8cuda
from tvm_int8cuda.runtime.benchmark import latency
from tvm_int8cuda.support.gpu import choose_gpu, devices


def compile_once(arguments: list[str], cache: str) -> tuple[float, float]:
    """Seconds, and the most gigabytes that one process held."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "tvm_int8cuda", "compile", *arguments],
        env=os.environ | {"TVM_INT8CUDA_CACHE": cache},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("compiling failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def gpu_memory(library: Path) -> None:
    import torch

    def used() -> float:
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 1e6

    context, model = used(), tvm_int8cuda.load(library)
    call = model._start().bound(model._signature.sample())
    for calls in (10, 10_000):
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        print(f"after {calls} calls: {used() - context:.0f} MB beyond the CUDA context")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--shapes", default="input_ids:128x128")
    parser.add_argument("--max-shapes", help="also time such a build at --shapes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        library, arch = Path(folder, "m.so"), choose_gpu(None, or_default=True).name
        arguments = [args.model, "--shapes", args.shapes, "--arch", arch, "-o", str(library)]
        (cold, gigabytes), *warm = (compile_once(arguments, folder) for _ in range(4))
        print(
            f"on {len(os.sched_getaffinity(0))} cores: {cold:.0f} s with an empty cache, "
            f"{statistics.median(s for s, _ in warm):.0f} s with a warm one, in {gigabytes:.1f} GB"
        )
        if not devices():
            return
        print(devices()[0].name)
        gpu_memory(library)
        if args.max_shapes:
            fixed = tvm_int8cuda.load(library)
            free = tvm_int8cuda.compile(args.model, max_shapes=args.max_shapes)
            inputs = fixed._signature.sample()
            ratio = latency(free, inputs) / latency(fixed, inputs)
            print(f"the build for --max-shapes takes {ratio:.2f} times as long")


if __name__ == "__main__":
    main()
