"""Times a model's kernels one by one: on each backend, or at each of several shapes."""

import argparse
from pathlib import Path

import tvm_int8cuda
from tvm_int8cuda.runtime.benchmark import profile
from tvm_int8cuda.support.gpu import require_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shapes", nargs="+", required=True, help="a table for each of these")
    parser.add_argument("--backends", nargs="+", default=[None], help="and for each of these")
    args = parser.parse_args()
    card = require_device("Timing needs one.").name
    for shapes in args.shapes:
        for backends in args.backends:
            model = tvm_int8cuda.compile(args.model, shapes, backends=backends)
            print(f"\n{card}, {shapes}\n\n| Count | µs each | Share | TOPS | Backend | Problem |")
            print("| --- " * 6 + "|")
            for row in profile(model, model._signature.sample()):
                print(
                    f"| {row['count']} | {row['microseconds']:.1f} | {row['share']:.0%} | "
                    f"{row['tops'] or 0:.0f} | {row['backend']} | {row['op']} {row['problem']} |"
                )


if __name__ == "__main__":
    main()
