"""A backend's configs as an AutoTVM search space, with a numeric knob for each field."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm.autotvm.task.space import ConfigEntity, ConfigSpace

from ...backends.base import Config

_KIND = "is_"  # begins the knobs that say which kind of config it is
_TEXT = "config"  # the only knob in the first release's logs; its value is str(config)


def _knobs(config: Config) -> dict[str, int]:
    fields = dataclasses.asdict(config)
    return {_KIND + config.kind: 1} | {name: int(value) for name, value in fields.items()}


class _ListedSpace(ConfigSpace):
    """An index is a position in the list of configs, whose best guess is first.

    TVM's own space is the product of its knobs. Fewer than one in a thousand of those are configs,
    and with a filter for them XGBTuner's random walks take hours.
    """

    configs: Sequence[Config]
    indices: np.ndarray  # by config and knob: the index of its value among the knob's

    @property
    def range_length(self) -> int:
        return len(self.configs)

    def get(self, index: int) -> Any:
        if not 0 <= index < len(self.configs):
            raise IndexError(f"there are {len(self.configs)} configs, so none has index {index}")
        spaces = zip(self.space_map.items(), self.indices[index], strict=True)
        entities = OrderedDict((name, space[i]) for (name, space), i in spaces)
        return ConfigEntity(index, self.code_hash, entities, [])

    def point2knob(self, point: int) -> list[int]:
        return self.indices[point].tolist()

    def knob2point(self, knob: Sequence[int]) -> int:
        """The nearest config."""
        return int((self.indices != knob).sum(1).argmin())

    def random_walk(self, point: int) -> int:
        """To another config, and more likely to a near one."""
        weights = 0.5 ** (self.indices != self.indices[point]).sum(1)
        weights[point] = len(weights) == 1
        return int(np.random.choice(len(weights), p=weights / weights.sum()))


def define(space: Any, configs: Sequence[Config]) -> None:
    """Fills the empty space that AutoTVM hands to a task's function."""
    every = [_knobs(config) for config in configs]
    columns = []
    for name in dict.fromkeys(name for knobs in every for name in knobs):
        values, indices = np.unique([knobs.get(name, 0) for knobs in every], return_inverse=True)
        space.define_knob(name, values.tolist())
        columns.append(indices)
    space.__class__ = _ListedSpace  # AutoTVM makes the object, and has no way to replace it
    space.configs, space.indices = configs, np.transpose(columns)


def _parse_knobs(text: str) -> dict[str, int]:
    kind, *fields = text.split()
    pairs = (field.partition("=") for field in fields)
    values = {name: {"": "1", "False": "0"}.get(value, value) for name, _, value in pairs}
    return {_KIND + kind: 1} | {name: int(value) for name, value in values.items()}


def config_of(point: Any, kinds: Sequence[type[Config]]) -> Config | None:
    """What a log's line or a tuner's pick stands for. A field that it lacks has its default."""
    knobs = {name: point[name].val for name in point}
    try:
        knobs = _parse_knobs(knobs[_TEXT]) if _TEXT in knobs else knobs
        kind = next(kind for kind in kinds if knobs.get(_KIND + kind.kind))
        fields: list[Any] = [field for field in dataclasses.fields(kind) if field.name in knobs]
        return Config.from_json(
            {"kind": kind.kind} | {f.name: f.type(knobs[f.name]) for f in fields}
        )
    except (StopIteration, TypeError, ValueError):
        return None
