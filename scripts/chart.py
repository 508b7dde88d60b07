"""Draws the figures of `scripts.benchmark --json` as docs/performance.svg. Needs matplotlib."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

NAMES = {
    "bert-random": "BERT-base",
    "e5": "e5-small, 6 layers",
    "mpnet": "MPNet, 6 layers",
    "modernbert": "ModernBERT, 6 layers",
    "minilm": "MiniLM",
    "dinov2": "DINOv2-small, 6 layers",
    "whisper": "Whisper-tiny's encoder",
}


def label(row: dict[str, Any]) -> str:
    size = f"batch {row['shape'][0]}" if row["shape"][2:] else "{} x {}".format(*row["shape"])
    return f"{NAMES[row['model'].partition('.')[0]]}, {size}{', ragged' * row['ragged']}"


def main(source: str, target: str = "docs/performance.svg") -> None:
    results = json.loads(Path(source).read_text())
    native = (row for row in results["rows"][::-1] if not row["older_arch"])
    rows = [row for row in native if row["model"].endswith(".default")]
    figure, labels = Figure(figsize=(7, 5), layout="constrained"), list(map(label, rows))
    axes = figure.subplots()
    bars = axes.barh(labels, [row["times"]["fp16"] / row["ours"] for row in rows], color="#3b75af")
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel(
        f"the default recipe's speed over PyTorch fp16, compiled,\non {results['device']}"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
