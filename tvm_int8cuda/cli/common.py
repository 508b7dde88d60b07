"""The options that subcommands share, and printing."""

import argparse
import dataclasses
import difflib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from ..backends.registry import BACKENDS
from ..codegen.plan import Options, Plan, make_plan
from ..driver.devices import device_name, require_match
from ..importer.loading import data_files, input_names
from ..passes.padding.skip_padding import PADDINGS
from ..problems import Arrays
from ..runtime.container import holds_code, is_library, read_description
from ..runtime.model import Model, load
from ..runtime.signature import Signature
from ..support import npz
from ..support.errors import Int8CudaError, unknown_name
from ..support.files import check_writable, is_same_file
from ..support.gpu import Gpu

_COMPILE_OPTIONS = ("arch", *(option.name for option in dataclasses.fields(Options)))
_FILES_READ = ("model", "records", "inputs", "samples", "text", "pairs", "tokenizer")


def add_model(parser: argparse.ArgumentParser, or_compiled: bool = False) -> None:
    kinds = "an int8 ONNX file, or a compiled one" if or_compiled else "an int8 ONNX file"
    parser.add_argument("model", help=kinds)
    add = parser.add_argument_group("compile options").add_argument
    add(
        "--shapes",
        nargs="+",
        action="extend",
        help='input_ids:8x128,... or "input_ids:[8,128] ..." or batch=8,seq=128',
    )
    add(
        "--max-shapes",
        nargs="+",
        action="extend",
        help="likewise: the model then takes every shape up to these",
    )
    add(
        "--arch",
        help="such as sm_90, several to compile for, or vulkan (default: this machine's GPU)",
    )
    add("--backends", help=f"those allowed, in order of preference: {','.join(BACKENDS)}")
    add("--records", metavar="FILE", help="tuning records")
    add(
        "--float", choices=("fp16", "fp32"), help="of float tensors between kernels (default: fp16)"
    )
    add(
        "--only-outputs",
        action="append",
        metavar="NAME,...",
        help="compute only these outputs or inner tensors, and drop the rest of the graph",
    )
    add(
        "--padding",
        choices=PADDINGS,
        help="skip gives zeros at padded positions; auto, the default, skips where no output can tell",
    )
    add("--dump", metavar="DIR", help="write each pass's graph, the TVM module and the CUDA here")


def is_compiled(args: argparse.Namespace) -> bool:
    compiled = holds_code(args.model)
    if compiled and (given := [name for name in _COMPILE_OPTIONS if getattr(args, name)]):
        raise Int8CudaError(
            f"{args.model} is compiled already, so --{given[0].replace('_', '-')} cannot apply. "
            "Leave it out, or give the ONNX file."
        )
    return compiled


def loaded_on_device(args: argparse.Namespace, cure: str) -> tuple[Model, str]:
    """A compiled file, and the name of the device that will run it."""
    model = load(args.model)
    require_match(args.device, model._gpu, f"{args.model} is compiled for {model._gpu.name}")
    return model, device_name(model._gpu, cure)


def options_of(args: argparse.Namespace, inputs: Arrays | None = None) -> Options:
    """Shapes that are not given are those of `inputs`."""
    shapes, limits = (" ".join(each) if each else None for each in (args.shapes, args.max_shapes))
    from_inputs = {name: x.shape for name, x in inputs.items()} if inputs and not limits else None
    return Options(
        shapes or from_inputs,
        limits,
        args.backends,
        args.records,
        args.float or "fp16",
        args.dump,
        args.only_outputs and ",".join(args.only_outputs),
        args.padding or "auto",
    )


def plan_of(args: argparse.Namespace, gpu: Gpu, inputs: Arrays | None = None) -> Plan:
    return make_plan(args.model, gpu, options_of(args, inputs))


def read_inputs(args: argparse.Namespace) -> Arrays:
    """The arrays of --inputs that the model has a use for."""
    stored = npz.array_names(args.inputs)
    if is_compiled(args):
        signature = Signature.from_json(read_description(args.model)["signature"])
        known = [*signature.inputs, *signature.unused]
    else:
        known = input_names(args.model)
    missing, extra = [n for n in known if n not in stored], [n for n in stored if n not in known]
    for name in extra:
        if difflib.get_close_matches(name, missing, cutoff=0.8):
            raise unknown_name(name, known)
    if len(extra) == len(stored) and known:
        raise Int8CudaError(
            f"{args.inputs} has none of the model's inputs, {', '.join(known)}. "
            "Make it with numpy.savez, naming each input."
        )
    if extra:
        print(
            f"note: ignored {', '.join(extra)}, which the model has no input for", file=sys.stderr
        )
    return npz.read_arrays(args.inputs, [name for name in stored if name in known])


def check_output(path: str, args: argparse.Namespace) -> None:
    """It must be writable, and none of the files that the command reads."""
    check_writable(path, [getattr(args, name, None) for name in _FILES_READ])
    # Finding the model's data files parses all of it, so do that only if the output could be one.
    if Path(path).is_file() and not is_library(path) and not holds_code(args.model):
        check_writable(path, data_files(args.model))


def message_stream(output: str) -> TextIO:
    """Where to print, so that messages do not end up in the output."""
    return sys.stderr if is_same_file(output, "/dev/stdout") else sys.stdout


def _cell(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else "" if value is None else str(value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers are aligned right, and None is left blank."""
    rows = list(rows)
    cells = [list(map(_cell, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(isinstance(row[i], int | float) for row in rows) for i in range(len(header))]
    for row in cells:
        parts = zip(row, widths, numeric, strict=True)
        print("  ".join(c.rjust(w) if right else c.ljust(w) for c, w, right in parts).rstrip())
