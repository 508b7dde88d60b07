"""compile an int8 ONNX model into one file"""

import argparse

from ..driver.compile import compile_plan
from ..driver.report_text import summary
from ..support.gpu import choose_gpus
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="OUT.so")


def main(args: argparse.Namespace) -> None:
    common.check_output(args.output, args)
    # What is wrong with the model comes before the lack of a GPU.
    plans = [common.plan_of(args, gpu) for gpu in choose_gpus(args.arch, or_default=True)]
    choose_gpus(args.arch)
    model = compile_plan(*plans)
    model.save(args.output)
    text = "\n".join(summary(report, args.verbose) for report in model._reports)
    print(text, f"wrote {args.output}", sep="\n", file=common.message_stream(args.output))
