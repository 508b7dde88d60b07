"""What the two Ray examples share: their options, and an embedder that can be pickled."""

import argparse
import sys
from collections.abc import Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from ray import cloudpickle
from tokenizers import Tokenizer

from tvm_int8cuda import InferenceSession, Int8CudaError

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # other machines lack this file


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help=f"an int8 ONNX encoder, or a compiled one (default: {REPOSITORY})")
    add("--tokenizer", help="its tokenizer.json")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is the slow NumPy reference")
    add("--batch", type=int, default=64, help="the most texts in one call")
    add("--tokens", type=int, default=256, help="longer texts are cut to this")
    add("--workers", type=int, default=1, help="each takes one GPU")


class Embedder:
    """Texts to unit vectors. Ray sends it to each worker, with the compiled model inside."""

    def __init__(self, args: argparse.Namespace) -> None:
        if bool(args.model) != bool(args.tokenizer):
            raise Int8CudaError("--model and --tokenizer belong together. Give both, or neither.")
        if min(args.batch, args.tokens, args.workers) < 1:
            raise Int8CudaError("--batch, --tokens and --workers must be 1 or more.")
        model = args.model or hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
        tokenizer = args.tokenizer or hf_hub_download(REPOSITORY, "tokenizer.json")
        try:
            self.tokenizer = Tokenizer.from_file(tokenizer)
        except Exception as error:  # the library raises nothing narrower
            raise Int8CudaError(
                f"cannot read {tokenizer}: {error}. Give a tokenizer.json."
            ) from None
        self.tokenizer.enable_truncation(args.tokens)
        self.tokenizer.enable_padding(pad_id=(self.tokenizer.padding or {}).get("pad_id", 0))
        limits = None if model.endswith(".so") else {"input_ids": (args.batch, args.tokens)}
        self.session = InferenceSession(model, device=args.device, max_shapes=limits)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        encoded = self.tokenizer.encode_batch(list(texts))
        ids = np.array([each.ids for each in encoded], "int64")
        mask = np.array([each.attention_mask for each in encoded], "int64")
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        feed = {each.name: known[each.name] for each in self.session.get_inputs()}
        sums = (self.session.run(None, feed)[0] * mask[..., None]).sum(1, dtype="float32")
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)
