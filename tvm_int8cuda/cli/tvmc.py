"""Runs TVM 0.19's tvmc with this plugin loaded."""

import argparse

from ..support.errors import Int8CudaError
from ..support.tvm_version import is_relay_generation


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="tvmc's own, from its command on"
    )


def main(args: argparse.Namespace) -> int:
    if not is_relay_generation():
        raise Int8CudaError("tvmc ended with TVM 0.19. Use `tvm-int8cuda compile`.")
    from tvm.driver.tvmc.main import _main

    return _main(args.arguments)
