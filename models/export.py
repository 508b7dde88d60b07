"""Exports an example model to ONNX, and quantizes it with onnxruntime.

    python models/export.py OUT_DIR MODEL [RECIPE ...] [--calibration SENTENCES.tsv]

It always writes MODEL.fp32.onnx, and a trained text model's MODEL.tokenizer.json.
Needs torch, transformers, onnx and onnxruntime, and timm for resnet18 and detr.
A model that ends in "-random" has seeded weights,
needs no network, and is for timing. Models are calibrated on random inputs unless sentences are given.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf
from onnxruntime import quantization as q

Feeds = list[dict[str, np.ndarray]]
TRAINED = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "e5": ("intfloat/e5-small-v2", "AutoModel"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel"),
    "flan-t5": ("google/flan-t5-small", "T5EncoderModel"),
    "sst2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    "bert": ("google-bert/bert-base-uncased", "AutoModel"),
    "roberta": ("FacebookAI/roberta-base", "AutoModel"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "resnet18": ("timm/resnet18.a1_in1k", "AutoModelForImageClassification"),
    "detr": ("facebook/detr-resnet-50", "AutoModelForObjectDetection"),
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
}
SYMMETRIC = {"ActivationSymmetric": True}
INPUTS_ONLY = SYMMETRIC | {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
PRODUCTS = {"per_channel": True, "op_types_to_quantize": ["MatMul"]}
RECIPES: dict[str, dict[str, Any]] = {
    "dynamic": {"per_channel": True},
    "dynamic-tensor": {},
    "dynamic-u8": {"per_channel": True, "weight_type": q.QuantType.QUInt8},
    # Symmetric, per channel, on the products' inputs only: how models are quantized for GPUs.
    "qdq": PRODUCTS | {"extra_options": INPUTS_ONLY},
    "qdq-float-weights": PRODUCTS
    | {"extra_options": INPUTS_ONLY | {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
    "qdq-all": {"per_channel": True, "extra_options": SYMMETRIC},
    "qdq-products": {"op_types_to_quantize": ["MatMul"]},
    "qdq-default": {},
    "qoperator": {"quant_format": q.QuantFormat.QOperator, "activation_type": q.QuantType.QUInt8},
}


class Reader(q.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Any]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Any:
        return next(self._feeds, None)


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Any) -> Any:
        outputs = self.model(**dict(zip(self.names, inputs, strict=True)))
        return outputs[:2] if "pred_boxes" in outputs else outputs[0]


def load(name: str, attention: str) -> Any:
    torch.manual_seed(0)
    if name == "bert-random":
        return tf.BertModel(tf.BertConfig(attn_implementation=attention))
    if name == "resnet50-random":
        return tf.ResNetForImageClassification(tf.ResNetConfig(num_labels=1000))
    repository, kind = TRAINED[name]
    return getattr(tf, kind).from_pretrained(repository, attn_implementation=attention)


def calibration(name: str, sentences: Path | None) -> Feeds:
    rng, has_types = np.random.default_rng(0), name not in ("sst2", "roberta", "mpnet", "flan-t5")
    if name.startswith(("resnet", "vit", "detr")):
        side = 320 if name == "detr" else 224
        return [
            {"pixel_values": rng.standard_normal((1, 3, side, side), "float32")} for _ in range(4)
        ]
    if sentences and name in TRAINED:
        tokenizer = tf.AutoTokenizer.from_pretrained(TRAINED[name][0])
        how = {
            "padding": "max_length",
            "truncation": True,
            "max_length": 32,
            "return_tensors": "np",
        }
        lines = [line.split("\t")[0] for line in sentences.read_text().splitlines()]
        return [dict(tokenizer([line], return_token_type_ids=has_types, **how)) for line in lines]
    ones = np.ones((2, 128), "int64")
    types = {"token_type_ids": 0 * ones} if has_types else {}
    return [
        {"input_ids": rng.integers(1000, 30000, ones.shape), "attention_mask": ones, **types}
        for _ in range(2)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("model", choices=[*TRAINED, "bert-random", "resnet50-random"])
    parser.add_argument("recipes", nargs="*", help=", ".join(["fp32", *RECIPES]))
    parser.add_argument("--calibration", type=Path, help="a text file with a sentence on each line")
    parser.add_argument("--opset", type=int, default=17)
    parser.add_argument("--attention", choices=("eager", "sdpa"), default="eager")
    parser.add_argument(
        "--dynamo", action="store_true", help="use the exporter built on torch.export"
    )
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    feeds, floats = calibration(args.model, args.calibration), args.out / f"{args.model}.fp32.onnx"
    names = list(feeds[0])
    axes = {0: "batch"} if names == ["pixel_values"] else {0: "batch", 1: "seq"}
    free = (
        {"dynamic_shapes": (tuple(axes for _ in names),)}
        if args.dynamo
        else {"dynamic_axes": dict.fromkeys(names, axes)}
    )
    torch.onnx.export(
        FirstOutput(load(args.model, args.attention), names).eval(),
        tuple(map(torch.tensor, feeds[0].values())),
        floats,
        input_names=names,
        output_names=["logits", "boxes"] if args.model == "detr" else ["output"],
        opset_version=args.opset,
        dynamo=args.dynamo,
        **free,
    )
    if args.model in TRAINED and names != ["pixel_values"]:
        tokenizer = tf.AutoTokenizer.from_pretrained(TRAINED[args.model][0])
        tokenizer.backend_tokenizer.save(str(args.out / f"{args.model}.tokenizer.json"))
    for recipe in args.recipes or (["qdq-all"] if "resnet" in args.model else ["qdq", "dynamic"]):
        path = args.out / f"{args.model}.{recipe}.onnx"
        if recipe.startswith("dynamic"):
            q.quantize_dynamic(floats, path, **RECIPES[recipe])
        elif recipe != "fp32":
            q.quantize_static(floats, path, Reader(feeds), **RECIPES[recipe])
        print(path)


if __name__ == "__main__":
    main()
