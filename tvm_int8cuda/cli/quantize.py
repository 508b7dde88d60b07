"""turn a float ONNX model into an int8 one"""

import argparse
import json

from ..support.files import atomic_path
from .common import check_output, message_stream


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a float ONNX file")
    add("-o", "--output", required=True, metavar="INT8.onnx")
    add("--samples", metavar="IN.npz", help="typical inputs, stacked along the first axis")
    add("--text", metavar="LINES.txt", help="or typical text, a sample on each line")
    add("--tokenizer", metavar="tokenizer.json", help="for --text")
    add(
        "--scales",
        choices=("token", "static"),
        help="default: token for transformers, and static for convolutional networks",
    )
    add(
        "--min-cosine",
        type=float,
        metavar="COSINE",
        help="make the most sensitive layers more precise until the outputs are this close",
    )
    add("--json", action="store_true")


def main(args: argparse.Namespace) -> None:
    from ..quantizer import describe, quantize_model

    check_output(args.output, args)
    model, report = quantize_model(
        args.model, args.samples, args.text, args.tokenizer, args.scales, args.min_cosine
    )
    with atomic_path(args.output) as temporary:
        temporary.write_bytes(model.SerializeToString())
    text = json.dumps(report, indent=2) if args.json else f"{describe(report)}\nwrote {args.output}"
    print(text, file=message_stream(args.output))
