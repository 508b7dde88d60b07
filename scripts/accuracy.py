"""Holds a text model on the GPU against onnxruntime, a sentence at a time.

SENTENCES has lines of "sentence<TAB>label". A classifier is scored on its accuracy, and an encoder on
the cosine of its pooled embeddings over the first 100 sentences.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx

import tvm_int8cuda
from models import minilm
from tvm_int8cuda.driver.verify import onnxruntime_session
from tvm_int8cuda.support.gpu import require_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("sentences", type=Path)
    args = parser.parse_args()
    device, proto = require_device("This measures the GPU's results."), onnx.load(args.model)
    rows = [line.split("\t") for line in args.sentences.read_text().splitlines()]
    model, session = (
        tvm_int8cuda.compile(proto, max_shapes="input_ids:8x128"),
        onnxruntime_session(proto),
    )
    is_classifier = len(proto.graph.output[0].type.tensor_type.shape.dim) == 2
    tokens = minilm.tokenize(
        args.tokenizer, [row[0] for row in (rows if is_classifier else rows[:100])]
    )

    ours: list[np.ndarray] = []
    theirs: list[np.ndarray] = []
    for i, length in enumerate(tokens["attention_mask"].sum(1)):
        inputs = {each.name: tokens[each.name][i : i + 1, :length] for each in proto.graph.input}
        for results, output in (
            (ours, next(iter(model(inputs).values()))),
            (theirs, session.run(None, inputs)[0]),
        ):
            results.append(
                output[0] if is_classifier else minilm.pooled(output, inputs["attention_mask"])[0]
            )
    if is_classifier:
        labels = [int(row[1]) for row in rows]
        mine, other = (np.mean(np.argmax(each, 1) == labels) for each in (ours, theirs))
        print(
            f"{args.model.name}: accuracy {mine:.1%} on {device.name}, {other:.1%} in onnxruntime"
        )
    else:
        cosines = np.sum(np.multiply(ours, theirs), 1)
        print(
            f"{args.model.name}: cosine mean {cosines.mean():.4f}, least {cosines.min():.4f} on {device.name}"
        )


if __name__ == "__main__":
    main()
