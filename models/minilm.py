"""The public int8 MiniLM. `python models/minilm.py OUT_DIR` copies it there as minilm.onnx."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def fetch(file: str = "model_quantized.onnx") -> tuple[Path, Path]:
    """The model and its tokenizer. The float one is model.onnx."""
    from huggingface_hub import hf_hub_download

    model, tokenizer = (
        Path(hf_hub_download(REPOSITORY, name)) for name in (f"onnx/{file}", "tokenizer.json")
    )
    return model, tokenizer


def tokenize(tokenizer: Path, sentences: Sequence[str]) -> dict[str, np.ndarray]:
    """Padded to the longest. It serves for every uncased BERT, as they share one vocabulary."""
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(str(tokenizer))
    rows = [[token for token in loaded.encode(sentence).ids if token] for sentence in sentences]
    ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows], "int64")
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).astype("int64"),
        "token_type_ids": 0 * ids,
    }


def pooled(hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Unit-length sentence embeddings."""
    sums = (hidden * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for source, name in zip(fetch(), ("minilm.onnx", "tokenizer.json"), strict=True):
        shutil.copyfile(source, folder / name)
