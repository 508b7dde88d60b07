"""write a folder that runs a compiled model from C, with no Python"""

import argparse

from ..driver.bundle import write_bundle
from ..runtime.container import holds_code
from ..support.errors import Int8CudaError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.so", help="a compiled file")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="a new folder")


def main(args: argparse.Namespace) -> None:
    if not holds_code(args.model):
        raise Int8CudaError(
            f"{args.model} is not a compiled file. Run `tvm-int8cuda compile` first."
        )
    needs = write_bundle(args.model, args.output)
    print(f"wrote {args.output}", needs, sep="\n")
