"""Texts a second, from Python strings to unit vectors on the host, against sentence-transformers.

    python -m scripts.benchmark_text prepare FOLDER MODEL [--tokenizer NAME]
    python -m scripts.benchmark_text time SENTENCES.tsv FOLDER... [--out OUT.json]

MODEL is minilm or bert: that model's shapes with seeded weights, and BERT's uncased tokenizer.
`prepare` writes it, and has TextModel quantize and compile it into the cache.
A short text is one of the sentences, and a passage is two to eight of them.

"fp16" is TextModel's tokenizing and batching around the peer's own fp16 modules, which shows what
those gain without a compiled model.
"""

import argparse
import copy
import functools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tvm_int8cuda import TextModel
from tvm_int8cuda.support.gpu import devices

SIZES = {
    "minilm": {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    "bert": {},
}
MOST_TOKENS = 256
Embed = Callable[[list[str]], Any]


def prepare(args: argparse.Namespace) -> None:
    import torch
    import transformers as tf

    torch.manual_seed(0)
    tf.BertModel(tf.BertConfig(**SIZES[args.model])).save_pretrained(args.folder)
    tokenizer = tf.BertTokenizer.from_pretrained(args.tokenizer, model_max_length=MOST_TOKENS)
    tokenizer.save_pretrained(args.folder)
    start = time.perf_counter()
    TextModel(args.folder).encode("Hello")
    print(f"the first use took {time.perf_counter() - start:.1f} s")


def corpora(sentences: Path, count: int) -> dict[str, list[str]]:
    lines = [line.split("\t")[0] for line in sentences.read_text("utf-8").splitlines()]
    rng = np.random.default_rng(0)
    return {
        kind: [
            " ".join(lines[i] for i in rng.integers(len(lines), size=size))
            for size in rng.integers(*sizes, count)
        ]
        for kind, sizes in {"short": (1, 2), "passages": (2, 9)}.items()
    }


def seconds(embed: Callable[[Any], Any], given: Any) -> float:
    start = time.perf_counter()
    embed(given)
    return time.perf_counter() - start


def rates(
    embed: Embed, texts: dict[str, list[str]], rounds: int, count: int | None = None
) -> dict[str, int]:
    found = {}
    for kind, every in texts.items():
        embed(every[:1024])
        some = every[:count]
        found[kind] = round(len(some) / min(seconds(embed, some) for _ in range(rounds)))
    return found


def in_fp16(model: TextModel, peer: Any) -> TextModel:
    import torch

    class Session:
        @torch.inference_mode()
        def run(self, _: None, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
            features = {name: torch.from_numpy(x).cuda() for name, x in feed.items()}
            return [peer(features)["sentence_embedding"].float().cpu().numpy()]

    other: Any = copy.copy(model)
    other._pipeline = copy.copy(model._pipeline)
    other._pipeline._sessions = dict.fromkeys(model._pipeline._sessions, Session())
    return other


def measure(args: argparse.Namespace) -> None:
    texts, models = corpora(args.sentences, args.count), {}
    results: dict[str, Any] = {"gpu": devices()[0].name, "cores": os.cpu_count()}

    def note(folder: Path, name: str, value: Any) -> None:
        results.setdefault(folder.name, {})[name] = value
        print(f"{folder.name}, {name}: {value}", flush=True)
        if args.out:
            args.out.write_text(json.dumps(results, indent=1))

    def unit_vectors(model: Any, **options: Any) -> Embed:
        return functools.partial(model.encode, normalize_embeddings=True, **options)

    for folder in args.folders:
        start = time.perf_counter()
        models[folder] = model = TextModel(folder)
        model.encode("Hello")
        note(folder, "seconds to open", round(time.perf_counter() - start, 2))
        note(folder, "ours", rates(unit_vectors(model), texts, 2))
        times = [seconds(unit_vectors(model), text) for text in texts["short"][:500]]
        note(folder, "microseconds for one short text", round(1e6 * statistics.median(times)))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    note(folder, "tokenizer alone", rates(tokenizer.encode_batch_fast, texts, 2))

    from sentence_transformers import SentenceTransformer

    for folder, model in models.items():
        peer = SentenceTransformer(str(folder), device="cuda").half().eval()
        have, want = (unit_vectors(each)(texts["passages"][:64]) for each in (model, peer))
        have, want = have - (mean := want.mean(0, dtype="float32")), want - mean
        cosines = (
            np.sum(have * want, 1) / np.linalg.norm(have, axis=1) / np.linalg.norm(want, axis=1)
        )
        note(folder, "centred cosine", round(float(cosines.mean()), 4))
        for size in (256, 1024):
            embed = unit_vectors(peer, batch_size=size)
            note(
                folder,
                f"peer, batch {size}",
                rates(embed, texts, args.peer_rounds, args.peer_count),
            )
        note(folder, "fp16", rates(unit_vectors(in_fp16(model, peer)), texts, args.peer_rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("prepare")
    command.set_defaults(main=prepare)
    command.add_argument("folder", type=Path)
    command.add_argument("model", choices=SIZES)
    command.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    command = commands.add_parser("time")
    command.set_defaults(main=measure)
    command.add_argument("sentences", type=Path, help="a sentence at the start of each line")
    command.add_argument("folders", type=Path, nargs="+")
    command.add_argument("--count", type=int, default=20000, help="of texts of each kind")
    command.add_argument("--peer-count", type=int, help="fewer for the peer, to save time")
    command.add_argument("--peer-rounds", type=int, default=2)
    command.add_argument("--out", type=Path)
    args = parser.parse_args()
    args.main(args)


if __name__ == "__main__":
    main()
