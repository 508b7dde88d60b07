"""The types of what `inspect` gives, which a compiled file also carries. docs/usage.md has the keys."""

from typing import TypedDict


class _EveryLaunch(TypedDict):
    op: str
    backend: str


class Launch(_EveryLaunch, total=False):
    node: str
    call: str
    problem: str
    config: str
    config_from: str
    reasons: dict[str, str]
    operations: int
    bytes: int
    smaller_sizes: list[dict[str, int | str]]


class _EveryReport(TypedDict):
    arch: str
    int8_ops: int
    int8_ops_offloaded: int
    kernels: list[Launch]
    libraries: list[str]
    notes: list[str]


class Report(_EveryReport, total=False):
    padding: str  # the first release's files do not have these
    padding_reason: str
    other_arches: list["Report"]  # only if there are several
