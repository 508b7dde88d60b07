"""show what runs where, and why; builds nothing"""

import argparse
import json

from ..driver.compile import report_on
from ..driver.report_text import launch_table, summary
from ..runtime.model import load
from ..support.gpu import choose_gpus
from . import common

REWRITE = (
    "This file finds one scale for each tensor at run time. Rewritten, it is usually faster and\n"
    "more accurate. Run: tvm-int8cuda quantize THIS.onnx -o REWRITTEN.onnx"
)


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, or_compiled=True)
    parser.add_argument("--json", action="store_true", help="one entry for each launch, in order")


def main(args: argparse.Namespace) -> None:
    if common.is_compiled(args):
        report = load(args.model).inspect()
    else:
        gpus = choose_gpus(args.arch, or_default=True)
        report = report_on(*(common.plan_of(args, gpu) for gpu in gpus))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        reports = report, *report.get("other_arches", ())
        parts = (show(each, args.verbose) for each in reports for show in (summary, launch_table))
        print(*parts, sep="\n\n")
        launches = " ".join(f"{k['op']} {k.get('problem', '')}" for k in report["kernels"])
        if "attention" in launches and "+range" in launches:
            print(f"\n{REWRITE}")
