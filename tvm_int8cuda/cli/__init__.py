"""The command `tvm-int8cuda`."""

import argparse
import contextlib
import importlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType

from ..support.errors import Int8CudaError, on_command_line
from ..support.names import __version__
from ..support.tracing import log

_COMMANDS = (
    "quantize",
    "embed",
    "serve",
    "compile",
    "run",
    "inspect",
    "verify",
    "bench",
    "tune",
    "bundle",
    "tvmc",
    "env",
)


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


def _import_commands() -> list[ModuleType]:
    # Ctrl-C has to wait, as libraries turn one that comes during their import into other errors.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return [importlib.import_module(f".{name}", __name__) for name in _COMMANDS]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tvm-int8cuda", description="Int8 models on NVIDIA GPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in zip(_COMMANDS, _import_commands(), strict=True):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(main=module.main)
        module.configure(command)
        command.add_argument(
            "-v", "--verbose", action="store_true", help="log each phase and each nvcc command"
        )
    return parser


@on_command_line()
def main(arguments: Sequence[str] | None = None) -> int:
    try:
        args = _parser().parse_args(arguments)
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
    except OSError as error:
        if not error.filename:
            raise
        cause = f"cannot use {error.filename}: {error.strerror}"
        print(f"error: {cause}. Check the path and its permissions.", file=sys.stderr)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 1
