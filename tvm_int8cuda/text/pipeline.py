"""Runs texts through the tokenizer and the GPU. Any number of threads may share a pipeline."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from ..serving.session import InferenceSession
from . import batching
from .batching import Limits
from .head import PROMPT_LENGTH
from .prepare import input_types
from .saved import Parts
from .tokens import Tokens

Finish = Callable[[np.ndarray], np.ndarray]
_GPU_BUDGET, _CPU_BUDGET = 1 << 15, 1 << 11  # tokens in a batch


@dataclass(frozen=True)
class Results:
    """One entry for each text or pair, in the caller's order."""

    values: np.ndarray
    tokens: np.ndarray  # how many the model read
    cut: np.ndarray  # whether it was too long


class Pipeline:
    def __init__(self, parts: Parts, device: str | int, options: dict[str, Any]) -> None:
        self.parts, self._device, self._options = parts, device, options
        self._tokenizer = parts.settings.tokenizer(parts.tokenizer)
        self._types = input_types(parts.model)
        self._limits = batching.limits_for(parts.settings.max_seq_length)
        self._sessions: dict[Limits, InferenceSession] = {}
        self._lock = threading.Lock()
        first = self._session(self._limits[0])
        self.on_cpu = first.get_providers() == ["CPUExecutionProvider"]
        self._budget = _CPU_BUDGET if self.on_cpu else _GPU_BUDGET

    def __getstate__(self) -> dict[str, Any]:
        """The copy runs on its own process's current GPU."""
        state = {name: x for name, x in vars(self).items() if name != "_lock"}
        return state | {
            "_sessions": dict(self._sessions),
            "_device": "cpu" if self.on_cpu else "cuda",
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def _session(self, limits: Limits) -> InferenceSession:
        if limits not in self._sessions:
            with self._lock:
                if limits not in self._sessions:
                    most = {"input_ids": (limits.texts, limits.length)}
                    self._sessions[limits] = InferenceSession(
                        self.parts.model, device=self._device, max_shapes=most, **self._options
                    )
        return self._sessions[limits]

    def warm_up(self) -> None:
        """Compiles for every length, and loads the kernels of batches of every size."""
        for limits in self._limits:
            shapes = [(1, min(8, limits.length))]
            if not self.on_cpu:
                counts = {max(limits.texts >> n, 1) for n in range(10)}
                widths = {max(limits.length >> n, 1) for n in range(7)}
                shapes = [(n, w) for n in counts for w in widths if n == 1 or n * w <= self._budget]
            for count, width in shapes:
                feed = {
                    name: np.full((count, 1 if name == PROMPT_LENGTH else width), "mask" in name, x)
                    for name, x in self._types.items()
                }
                self._session(limits).run(None, feed)

    def _run(
        self,
        tokens: Tokens,
        rows: np.ndarray | None,
        width: int,
        limits: Limits,
        skipped: int | None,
    ) -> np.ndarray:
        feed = self._tokenizer.arrays(tokens, self._types, rows, width)
        if skipped is not None:
            feed[PROMPT_LENGTH] = np.full((len(feed["input_ids"]), 1), skipped)
        return self._session(limits).run(None, feed)[0]

    def __call__(
        self,
        items: list[Any],
        prompt: str,
        finish: Finish,
        dimension: int,
        most_texts: int | None = None,
        shows_progress: bool = False,
    ) -> Results:
        """`finish` turns a batch's outputs into `dimension` values for each item."""
        skipped = self._tokenizer.prompt_length(prompt) if PROMPT_LENGTH in self._types else None
        if (count := len(items)) == 1:  # sorting and gathering would take as long as the GPU does
            tokens = self._tokenizer(items, prompt)
            shape = batching.padded(len(tokens.encodings[0]), self._limits)
            values = finish(self._run(tokens, None, *shape, skipped))
            return Results(values, tokens.lengths, tokens.cut)
        results = Results(
            np.empty((count, dimension), "float32"), np.empty(count, "int64"), np.empty(count, bool)
        )

        def run(window: slice, turn: AbstractContextManager[Any]) -> int:
            with turn:
                tokens = self._tokenizer(items[window], prompt)
            results.tokens[window], results.cut[window] = tokens.lengths, tokens.cut
            values, lengths = results.values[window], tokens.lengths
            for rows, width, limits in batching.batches(
                lengths, self._limits, self._budget, most_texts
            ):
                values[rows] = finish(self._run(tokens, rows, width, limits, skipped))
            return len(lengths)

        windows = list(batching.windows(items))
        if len(windows) == 1 and not shows_progress:
            run(windows[0], nullcontext())
            return results
        pool = ThreadPoolExecutor(batching.THREADS, "tvm-int8cuda")
        turns = threading.Semaphore(batching.TOKENIZING)
        try:
            with tqdm(total=count, unit=" texts", disable=not shows_progress) as bar:
                for done in pool.map(run, windows, itertools.repeat(turns)):
                    bar.update(done)
        finally:
            pool.shutdown(cancel_futures=True)
        return results
