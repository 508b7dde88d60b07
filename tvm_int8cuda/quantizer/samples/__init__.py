"""Samples in all the forms that users have them, as one stream of small, checked feeds."""

import itertools
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ...problems import Arrays, Spec
from ...runtime.signature import Signature
from ...support import npz
from ...support.errors import Int8CudaError
from ...support.files import PathLike
from ..network import Network
from .layout import Declared, Layout, Sample, is_additive_mask, taken
from .lines import read_texts
from .made_up import made_up
from .text import TextFeeder

_LOOKED_AT = 8  # rows of a file, to tell whether its first axis is the batch


def _misfits(shape: tuple[int, ...], declared: Declared) -> list[int]:
    """The axes whose size the model does not take, or -1 for the wrong rank."""
    if declared is not None and len(shape) != len(declared):
        return [-1]
    return [
        i for i, size in enumerate(declared or ()) if isinstance(size, int) and size != shape[i]
    ]


class Feeder:
    """Turns samples into feeds. Each has one sample, or as many as the model's fixed batch."""

    def __init__(self, net: Network) -> None:
        self._net, self.layout = net, Layout(net)
        self._shapes = self.layout.shapes
        self._text: TextFeeder | None = None
        for x in net.graph.inputs:
            if not isinstance(x.type, ir.TensorType):
                raise Int8CudaError(f"the input {x.name!r} is not a tensor. Export it as one.")
        self._dtypes = {x.name: x.dtype.numpy().name for x in net.graph.inputs}
        self._types = Signature({name: Spec((), kind) for name, kind in self._dtypes.items()}, {})

    def read(
        self,
        samples: npz.Samples | None = None,
        text: PathLike | None = None,
        tokenizer: PathLike | None = None,
        pairs: PathLike | None = None,
    ) -> Iterator[Sample] | None:
        if sum(each is not None for each in (samples, text, pairs)) > 1:
            raise Int8CudaError(
                "there are samples of two kinds. Give only one of --samples, --text and --pairs."
            )
        lines = pairs if text is None else text
        if (lines is None) != (tokenizer is None):
            option = "--text" if pairs is None else "--pairs"
            raise Int8CudaError(f"{option} and --tokenizer go together. Give both.")
        if lines is not None and tokenizer is not None:
            self._text = TextFeeder(self.layout, self._dtypes, tokenizer)
            return self._checked(self._text.feeds(read_texts(lines, pairs is not None)), False)
        if isinstance(samples, str | os.PathLike):
            return self._checked(self._from_file(samples))
        if samples is None:
            return None
        if isinstance(samples, bytes) or not isinstance(samples, Iterable):
            raise Int8CudaError(
                f"the samples are a {type(samples).__name__}. "
                "Give an .npz file's path, a dict of arrays by input name, or several such dicts."
            )
        feeds = [samples] if isinstance(samples, Mapping) else samples
        return self._checked(itertools.chain.from_iterable(map(self._from_arrays, feeds)))

    def made_up(self, count: int = 16, seed: int = 0) -> list[Sample]:
        feeds = made_up(self._net, self.layout, count, seed)
        return list(self._checked(feeds, False)) if feeds else []

    def texts_cut(self) -> tuple[int, int | None]:
        """How many so far, and at what number of tokens."""
        return (self._text.cut, self._text.limit) if self._text else (0, None)

    def _check_names(self, given: Collection[str]) -> None:
        if missing := [name for name in self._shapes if name not in given]:
            raise Int8CudaError(
                f"the samples lack the input {', '.join(missing)}; they have "
                f"{', '.join(map(str, given)) or 'nothing'}. Name each array after its input."
            )
        if extra := [str(name) for name in given if name not in self._shapes]:
            warnings.warn(f"ignoring {', '.join(extra)}: the model has no such input", stacklevel=1)

    def _typed(self, feed: Mapping[str, Any]) -> Arrays:
        with np.errstate(over="ignore"):
            return {name: self._types.host_array(name, feed[name]) for name in self._shapes}

    def _from_file(self, path: PathLike) -> Iterator[Arrays]:
        """A few rows at a time, if the samples are stacked along the first axis."""
        self._check_names(npz.array_names(path))
        firsts = {npz.array_shape(path, name)[:1] for name in self._shapes}
        if len(firsts) == 1 and min(firsts) > (_LOOKED_AT,):
            rows = zip(*(npz.read_rows(path, name) for name in self._shapes), strict=True)
            sizes = (self.layout.declared(name, 0) for name in self._shapes)
            step = next((size for size in sizes if isinstance(size, int)), None)
            chunks = iter(lambda: list(itertools.islice(rows, step or _LOOKED_AT)), [])
            feeds = (
                self._typed(
                    dict(zip(self._shapes, map(np.stack, zip(*chunk, strict=True)), strict=True))
                )
                for chunk in chunks
            )
            head, axes = next(feeds), dict.fromkeys(self._shapes, 0)
            fits = not any(_misfits(x.shape, self._shapes[name]) for name, x in head.items())
            batch = self.layout.batch_of(head, axes) if fits and not step else None
            if fits and (step or (batch and batch.inputs == axes)):
                for feed in itertools.chain([head], feeds):
                    yield from self._unstacked(feed)
                return
        yield from self._unstacked(self._typed(npz.read_arrays(path, self._shapes)))

    def _from_arrays(self, feed: Any) -> Iterator[Arrays]:
        if not isinstance(feed, Mapping):
            raise Int8CudaError(
                f"a sample is a {type(feed).__name__}. Give each as a dict of arrays by input name."
            )
        self._check_names(feed)
        return self._unstacked(self._typed(feed))

    def _unstacked(self, feed: Arrays) -> Iterator[Arrays]:
        """Cuts arrays that hold more than the model takes at once. Others are left for the checks."""
        misfits = {name: _misfits(x.shape, self._shapes[name]) for name, x in feed.items()}
        extra_ranks = {x.ndim - len(self._shapes[name] or ()) for name, x in feed.items()}
        if all(misfits.values()) and extra_ranks == {1} and len(set(map(len, feed.values()))) == 1:
            for arrays in zip(*feed.values(), strict=True):
                yield dict(zip(feed, map(np.asarray, arrays), strict=True))
            return
        axes = {name: each[0] for name, each in misfits.items() if each and each[0] >= 0}
        sizes = {(feed[name].shape[i], self.layout.declared(name, i)) for name, i in axes.items()}
        if len(sizes) != 1 or not all(x.size for x in feed.values()):
            yield feed
            return
        count, step = map(int, sizes.pop())
        for name, x in feed.items():
            if name not in axes and x.shape[:1] == (count,) and self.layout.is_free({name: 0}):
                axes[name] = 0
        # The last batch is filled up with its own rows.
        rows = (np.resize(np.arange(count)[i : i + step], step) for i in range(0, count, step))
        pieces = (taken(feed, axes, each.tolist()) for each in rows)
        first = next(pieces)
        if count % step == 0 and not any(axes.values()):
            can_cut = True
        elif any(_misfits(x.shape, self._shapes[name]) for name, x in first.items()):
            can_cut = False
        else:
            batch = self.layout.batch_of(first)
            is_other_free = batch is not None and self.layout.is_free(batch.inputs)
            can_cut = (batch and batch.inputs == axes) or (step == 1 and not is_other_free)
        yield from itertools.chain([first], pieces) if can_cut else [feed]

    def _check(self, feed: Arrays, number: int) -> None:
        for name, array in feed.items():
            if not array.size or _misfits(array.shape, self._shapes[name]):
                raise Int8CudaError(
                    f"sample {number} of {name!r} has the shape {list(array.shape)}, but the "
                    f"model takes {self._shapes[name]}. Stack the samples along its batch axis."
                )

    def _checked(self, feeds: Iterable[Arrays], may_hold_many: bool = True) -> Iterator[Sample]:
        number, has_real = 0, False
        for feed in feeds:
            self._check(feed, number + 1)
            # A feed of our own making holds several samples only if the model's batch is fixed.
            is_single = not may_hold_many and any(1 in x.shape[:2] for x in feed.values())
            batch = None if is_single else self.layout.batch_of(feed)
            pieces: Iterable[Arrays] = [feed]
            if batch and self.layout.is_free(batch.inputs):
                axes, count, batch = batch.inputs, batch.size(feed), None
                pieces = (taken(feed, axes, [row]) for row in range(count))
            for piece in pieces:
                number += 1
                for name, x in piece.items():
                    if not (np.isfinite(x).all() or is_additive_mask(x)):
                        raise Int8CudaError(
                            f"sample {number} of {name!r} holds NaN or infinity. Remove it."
                        )
                sample = self.layout.sample(piece, batch)
                if sample.real is None or sample.real.any():
                    has_real = True
                    yield sample
        self.layout.release()
        if not number:
            raise Int8CudaError("the samples are empty. Give a few dozen typical inputs.")
        if not has_real:
            raise Int8CudaError(
                "the samples are all padding. Mark their real positions in the mask."
            )
