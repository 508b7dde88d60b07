"""Draws the figures of `scripts.benchmark --json` as docs/performance.svg. Needs matplotlib."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

NAMES = {
    "bert-random.qdq": "BERT-base qdq",
    "bert-random.qdq-default": "BERT-base qdq-default",
    "bert-random.dynamic": "BERT-base dynamic",
    "bert-random.token": "BERT-base per-token",
    "minilm": "MiniLM",
    "resnet50-random.qdq-all": "ResNet-50 qdq-all",
    "resnet50-random.qdq-default": "ResNet-50 qdq-default",
}


def main(source: str, target: str = "docs/performance.svg") -> None:
    results = json.loads(Path(source).read_text())
    native = (row for row in results["rows"][::-1] if not row["older_arch"])
    rows = [row for row in native if row["ragged"] or row["padding"] == "keep"]
    figure = Figure(figsize=(7, 7), layout="constrained")
    sizes = [
        f"batch {r['shape'][0]}" if r["shape"][2:] else "{} x {}".format(*r["shape"]) for r in rows
    ]
    labels = [
        f"{NAMES[row['model']]}, {size}{', ragged' * row['ragged']}"
        for row, size in zip(rows, sizes, strict=True)
    ]
    axes = figure.subplots()
    bars = axes.barh(labels, [row["peer"] / row["ours"] for row in rows], color="#3b75af")
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel(f"speed over PyTorch fp16, compiled,\non {results['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
