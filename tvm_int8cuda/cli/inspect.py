"""show what runs where, and why; builds nothing"""

import argparse
import json
from collections import Counter
from typing import Any

from ..compiler import report_on
from ..gpu import choose_gpu
from ..runtime.model import load
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, or_compiled=True)
    parser.add_argument("--json", action="store_true", help="one entry for each launch, in order")


def print_summary(report: dict[str, Any]) -> None:
    backends = Counter(kernel["backend"] for kernel in report["kernels"])
    print(
        f"{report['arch']}: {report['int8_ops_offloaded']} of {report['int8_ops']} int8 products offloaded; "
        f"{backends.total()} launches ({', '.join(f'{n} {name}' for name, n in backends.items())})"
    )
    for note in report["notes"][:8]:
        print(f"note: {note}")
    if len(report["notes"]) > 8:
        print(f"note: and {len(report['notes']) - 8} more, which `inspect --json` lists")


def main(args: argparse.Namespace) -> None:
    if common.is_compiled(args):
        report = load(args.model).inspect()
    else:
        report = report_on(common.plan_of(args, choose_gpu(args.arch, or_default=True)))
    if args.json:
        print(json.dumps(report, indent=2))
        return
    columns = ("op", "backend", "problem", "config", "config_from")
    counts = Counter(tuple(kernel.get(key) for key in columns) for kernel in report["kernels"])
    common.print_table(("count", *columns[:-1], "from"), [(n, *row) for row, n in counts.items()])
    reasons: dict[str, dict[str, None]] = {}
    for kernel in report["kernels"]:
        if len(kernel.get("reasons", ())) > 1:
            text = "".join(f"\n  {name}: {why}" for name, why in kernel["reasons"].items())
            reasons.setdefault(text, {})[f"{kernel['op']} {kernel['problem']}"] = None
    for text, problems in reasons.items():
        print("\n" + "\n".join(problems) + text)
    print()
    print_summary(report)
