"""compile an int8 ONNX model into one file"""

import argparse
from pathlib import Path

from ..driver.compile import compile_plan
from ..driver.report_text import summary
from ..support.errors import Int8CudaError
from ..support.files import check_writable
from ..support.gpu import choose_gpu
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="OUT.so")


def main(args: argparse.Namespace) -> None:
    check_writable(args.output)
    if Path(args.output).resolve() == Path(args.model).resolve():
        raise Int8CudaError("the output would replace the model. Give -o another name.")
    # What is wrong with the model comes before the lack of a GPU.
    plan = common.plan_of(args, choose_gpu(args.arch, or_default=True))
    choose_gpu(args.arch)
    model = compile_plan(plan)
    model.save(args.output)
    print(summary(model.inspect(), args.verbose))
    print(f"wrote {args.output}")
