"""turn a float ONNX model into an int8 one"""

import argparse

from ..quantizer import quantize_model
from ..support.files import atomic_path, check_writable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a float ONNX file")
    parser.add_argument("-o", "--output", required=True, metavar="INT8.onnx")


def main(args: argparse.Namespace) -> None:
    check_writable(args.output)
    model = quantize_model(args.model)
    with atomic_path(args.output) as temporary:
        temporary.write_bytes(model.SerializeToString())
    print(f"wrote {args.output}; its accuracy was not measured")
