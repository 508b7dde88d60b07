"""test_patch.py runs this with the older transformers that Optimum needs."""

import sys

import numpy as np
import torch
from optimum.onnxruntime import ORTModelForFeatureExtraction, ORTModelForSequenceClassification
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer, pipeline

from python_tests.text.tiny import TEXTS, centred_cosine
from tvm_int8cuda import InferenceSession, patch_onnxruntime

EMBEDDER, CLASSIFIER, DEVICE = sys.argv[1:]
PROVIDERS = ["CPUExecutionProvider", "CUDAExecutionProvider"]
INT8, FLOAT = ({"subfolder": "onnx", "file_name": x} for x in ("model_int8.onnx", "model.onnx"))


def check_optimum():
    tokens = AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS[:9], padding=True, return_tensors="pt")

    def run(**options):
        model = ORTModelForFeatureExtraction.from_pretrained(EMBEDDER, **options)
        assert isinstance(model.session, InferenceSession) == (options["file_name"] != "model.onnx")
        if DEVICE == "cuda" and options["file_name"] != "model.onnx":
            assert model.provider == options["provider"]
        hidden = model(**{name: x.to(model.device) for name, x in tokens.items()})[0]
        assert hidden.device == model.device
        return hidden.cpu()

    want = run(**FLOAT, provider=PROVIDERS[1])
    for provider in PROVIDERS:
        for binds in (False, True):
            have = run(**INT8, provider=provider, use_io_binding=binds)
            assert torch.cosine_similarity(have, want, dim=-1).min() > 0.999


def check_pipeline():
    def scores(**options):
        model = ORTModelForSequenceClassification.from_pretrained(CLASSIFIER, **options)
        device = "cpu" if options == FLOAT else DEVICE
        classify = pipeline("text-classification", model, tokenizer=CLASSIFIER, device=device)
        assert isinstance(classify.model.session, InferenceSession) == (options != FLOAT)
        found = classify(TEXTS[:20], batch_size=8, top_k=None)
        return [x["score"] for each in found for x in each if x["label"] == "LABEL_0"]

    want = scores(**FLOAT)
    for provider in PROVIDERS:
        assert np.corrcoef(scores(**INT8, provider=provider), want)[0, 1] > 0.95


def check_sentence_transformers():
    want = SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS)
    for asked in ({}, {"provider": PROVIDERS[1]}):
        options = {"file_name": "onnx/model_int8.onnx", **asked}
        model = SentenceTransformer(EMBEDDER, backend="onnx", model_kwargs=options)
        assert isinstance(model[0].auto_model.session, InferenceSession)
        assert centred_cosine(model.encode(TEXTS), want).min() > 0.99


if __name__ == "__main__":
    patch_onnxruntime(DEVICE)
    check_optimum()
    check_pipeline()
    check_sentence_transformers()
