"""What `embed` and `serve` share."""

import argparse


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def add_text_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a text model's name on the hub, or its folder")
    parser.add_argument(
        "--workers", type=_count, metavar="N", help="run on Ray, with one GPU for each worker"
    )
    parser.add_argument(
        "--device", default="cuda", help="cuda, cuda:N, or cpu for the slow NumPy reference"
    )


def device_here(args: argparse.Namespace) -> str:
    """With workers, this process only prepares the model, and needs no GPU."""
    return "cpu" if args.workers else args.device
