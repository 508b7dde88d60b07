"""measure backends and configs for a model, and append the results to --records"""

import argparse

from ..tuning.tuner import tune_model
from . import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("--budget", type=float, default=90, metavar="SECONDS", help="default: 90")
    parser.add_argument(
        "--rpc", metavar="HOST:PORT", help="measure on the servers of this TVM RPC tracker"
    )
    parser.add_argument("--rpc-key", metavar="KEY", help="the key of those servers")


def main(args: argparse.Namespace) -> None:
    result = tune_model(
        args.model, common.options_of(args), args.budget, args.rpc, args.rpc_key, args.arch
    )
    columns = ("count", "before", "after", "backend", "op", "problem", "config")
    rows = [[row[key] for key in columns] for row in result["problems"]]
    common.print_table(("count", "us before", "us after", *columns[3:]), rows)
    measured = (
        ", ".join(f"{n} {status}" for status, n in result["measured"].items()) or "nothing new"
    )
    print(
        f"\nmeasured on {result['device']}: {measured}; {result['left']} candidates are left for another run"
    )
    if result["before"]:
        print(f"whole model: {result['before']:.1f} us before, {result['after']:.1f} us after")
