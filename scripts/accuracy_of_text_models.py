"""How close TextModel's results are to those of sentence-transformers in float32.

    python -m scripts.accuracy_of_text_models SENTENCES.tsv MODEL... [--device cpu] [--count N]

The texts are the first sentences of the file, passages made of them, an empty text and an overlong one.
A cross-encoder gets each text with its own first words as the query, and with those of the next.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer

from tvm_int8cuda import TextModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="a sentence at the start of each line")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--count", type=int, default=64)
    args = parser.parse_args()
    lines = [line.split("\t")[0] for line in args.sentences.read_text("utf-8").splitlines()]
    passages = [" ".join(lines[start : start + 5]) for start in range(0, args.count, 8)]
    texts = [*lines[: args.count], *passages, "", " ".join(lines[:100])]
    for name in args.models:
        model = TextModel(name, args.device)
        if model.is_cross_encoder:
            queries = [" ".join(text.split()[:5]) for text in texts]
            pairs = list(zip(queries + queries[1:], texts + texts[:-1], strict=True))
            rho = spearmanr(model.predict(pairs), CrossEncoder(name).predict(pairs)).statistic
            print(f"{name}: Spearman's correlation {rho:.4f} on {len(pairs)} pairs", flush=True)
            continue
        have, want = model.encode(texts), SentenceTransformer(name).encode(texts)
        have, want = have - want.mean(0), want - want.mean(0)
        each = np.sum(have * want, 1) / np.linalg.norm(have, axis=1) / np.linalg.norm(want, axis=1)
        print(
            f"{name}: centred cosine {each.mean():.4f} on {len(texts)} texts; least {each.min():.4f}, "
            f"empty {each[-2]:.4f}, overlong {each[-1]:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
