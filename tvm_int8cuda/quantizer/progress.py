"""Progress bars for the slow stages."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, stage: str, unit: str) -> tqdm:
    """On stderr. A log file gets an update now and then, and nothing from a stage that is quick."""
    interval, delay = (0.1, 0) if sys.stderr.isatty() else (5, 1)
    return tqdm(items, stage, leave=False, unit=f" {unit}s", mininterval=interval, delay=delay)
