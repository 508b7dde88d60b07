"""The command `tvm-int8cuda`."""

import argparse
import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from ..support.errors import Int8CudaError
from ..support.names import __version__
from ..support.tracing import log
from . import bench, compile, env, inspect, quantize, run, tune, verify


@contextlib.contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    handler, level = logging.StreamHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tvm-int8cuda", description="Int8 models on NVIDIA GPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (quantize, compile, run, inspect, verify, bench, tune, env):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(main=module.main)
        module.configure(command)
        command.add_argument(
            "-v", "--verbose", action="store_true", help="log each phase and each nvcc command"
        )
    args = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings(), _logging(args.verbose):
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
