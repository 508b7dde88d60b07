"""The command `tvm-int8cuda`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..errors import Int8CudaError
from . import bench, compile, env, inspect, run, tune, verify


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tvm-int8cuda", description="Int8 models on NVIDIA GPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (compile, run, inspect, verify, bench, tune, env):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(main=module.main)
        module.configure(command)
    args = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
            return args.main(args) or 0
    except Int8CudaError as error:
        print(f"error: {error}", file=sys.stderr)
    except MemoryError:
        print("error: this machine is out of memory. Use smaller shapes.", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 1
