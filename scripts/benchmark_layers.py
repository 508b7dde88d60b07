"""Times the kernels of compiled models one by one. Compile for each shape or backend to compare."""

import argparse
from pathlib import Path

import tvm_int8cuda
from tvm_int8cuda.runtime.benchmark import profile
from tvm_int8cuda.support.gpu import require_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.so")
    args = parser.parse_args()
    card = require_device("Timing needs one.").name
    for path in args.models:
        model = tvm_int8cuda.load(path)
        print(f"\n{card}, {path.name}\n\n| Count | µs each | Share | TOPS | Backend | Problem |")
        print("| --- " * 6 + "|")
        for row in profile(model, model._signature.sample()):
            print(
                f"| {row['count']} | {row['microseconds']:.1f} | {row['share']:.0%} | "
                f"{row['tops'] or 0:.0f} | {row['backend']} | {row['op']} {row['problem']} |"
            )


if __name__ == "__main__":
    main()
