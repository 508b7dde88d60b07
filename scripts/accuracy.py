"""Compares a text model on the GPU with onnxruntime, a sentence at a time.

SENTENCES has lines of "sentence<TAB>label". A classifier is scored on its accuracy, and an encoder on
the cosine of its pooled embeddings over the first 100 sentences.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import tvm_int8cuda
from models import minilm
from tvm_int8cuda.driver.verify import onnxruntime_session
from tvm_int8cuda.support.gpu import require_device

Feeds = list[dict[str, np.ndarray]]
NUDGE = 0.01  # enough to change most roundings, and far less than the error that they make


def one_by_one(proto: onnx.ModelProto, tokenizer: Path, sentences: list[str]) -> Feeds:
    tokens = minilm.tokenize(tokenizer, sentences)
    return [
        {each.name: tokens[each.name][i : i + 1, :length] for each in proto.graph.input}
        for i, length in enumerate(tokens["attention_mask"].sum(1))
    ]


def on_gpu(proto: onnx.ModelProto, feeds: Feeds) -> list[np.ndarray]:
    model = tvm_int8cuda.compile(proto, max_shapes="input_ids:8x128")
    return [next(iter(model(feed).values())) for feed in feeds]


def nudged(proto: onnx.ModelProto, seed: int) -> onnx.ModelProto:
    """Nearly the same function, whose activations round another way."""
    copy, rng = onnx.ModelProto(), np.random.default_rng(seed)
    copy.CopyFrom(proto)
    names = {node.input[1] for node in copy.graph.node if node.op_type == "LayerNormalization"}
    gains = [tensor for tensor in copy.graph.initializer if tensor.name in names]
    if not gains:
        raise SystemExit("--copies needs a model with LayerNormalization nodes (opset 17 or later)")
    for tensor in gains:
        gain = numpy_helper.to_array(tensor)
        factors = rng.uniform(1 - NUDGE, 1 + NUDGE, gain.shape).astype(gain.dtype)
        tensor.CopyFrom(numpy_helper.from_array(gain * factors, tensor.name))
    return copy


def accuracy(logits: list[np.ndarray], labels: list[int]) -> float:
    return float(np.mean(np.concatenate(logits).argmax(1) == labels))


def embeddings(outputs: list[np.ndarray], feeds: Feeds) -> np.ndarray:
    masks = (feed["attention_mask"] for feed in feeds)
    return np.concatenate(list(map(minilm.pooled, outputs, masks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("sentences", type=Path)
    parser.add_argument(
        "--copies",
        type=int,
        default=0,
        help="also score this many seeded copies of a classifier, each with its norms' gains "
        "changed by up to 1 %%, to see how much of a difference is the luck of rounding",
    )
    args = parser.parse_args()
    device, proto = require_device("This measures the GPU's results."), onnx.load(args.model)
    is_classifier = len(proto.graph.output[0].type.tensor_type.shape.dim) == 2
    if args.copies and (args.copies < 2 or not is_classifier):
        parser.error("--copies takes a number from 2 up, and a classifier")
    rows = [line.split("\t") for line in args.sentences.read_text().splitlines()]
    sentences = [row[0] for row in (rows if is_classifier else rows[:100])]
    feeds, session = one_by_one(proto, args.tokenizer, sentences), onnxruntime_session(proto)
    ours, theirs = on_gpu(proto, feeds), [session.run(None, feed)[0] for feed in feeds]

    print(f"{args.model.name} on {device.name}")
    if not is_classifier:
        cosines = np.sum(embeddings(ours, feeds) * embeddings(theirs, feeds), 1)
        print(f"cosine: mean {cosines.mean():.4f}, least {cosines.min():.4f}")
        return
    labels = [int(row[1]) for row in rows]
    print(
        f"accuracy {accuracy(ours, labels):.2%}, and {accuracy(theirs, labels):.2%} in onnxruntime"
    )
    scores = [accuracy(on_gpu(nudged(proto, seed), feeds), labels) for seed in range(args.copies)]
    if scores:
        error = statistics.stdev(scores) / len(scores) ** 0.5
        print(
            f"{len(scores)} copies: mean {statistics.mean(scores):.2%}, with a standard error of "
            f"{error:.2%}; from {min(scores):.2%} to {max(scores):.2%}"
        )


if __name__ == "__main__":
    main()
