"""turn a float ONNX model into an int8 one"""

import argparse
import json

from .common import check_output, message_stream


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a float ONNX file")
    add("-o", "--output", required=True, metavar="INT8.onnx")
    add("--samples", metavar="IN.npz", help="typical inputs, stacked along the batch axis")
    add("--text", metavar="LINES.txt", help="or typical text, a sample on each line")
    add("--pairs", metavar="PAIRS.tsv", help="or, for a reranker, lines of query<TAB>document")
    add("--tokenizer", metavar="tokenizer.json", help="for --text and --pairs")
    add(
        "--scales",
        choices=("token", "static"),
        help="default: token for transformers, and static for convolutional networks",
    )
    add(
        "--min-cosine",
        type=float,
        metavar="COSINE",
        help="the centred cosine to the float model that the file must reach (default: 0.98)",
    )
    add("--exclude", metavar="REGEX", help="leave the layers whose names match in float")
    add("--json", action="store_true")


def main(args: argparse.Namespace) -> None:
    from ..quantizer import describe, quantize_model
    from ..quantizer.storage import data_file_of, is_too_large, save

    check_output(args.output, args)
    given = args.model, args.samples, args.text, args.tokenizer, args.scales, args.min_cosine
    model, report = quantize_model(*given, pairs=args.pairs, exclude=args.exclude)
    if is_too_large(model):
        check_output(str(data_file_of(args.output)), args)
    save(model, args.output)
    text = json.dumps(report, indent=2) if args.json else f"{describe(report)}\nwrote {args.output}"
    print(text, file=message_stream(args.output))
