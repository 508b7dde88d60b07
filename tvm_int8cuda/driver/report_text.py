"""A report as people read it: within 100 columns, with repeated layers counted."""

import re
import textwrap
from collections import Counter, defaultdict

from ..runtime.report import Launch, Report

COLUMNS = 100
MOST_NOTES = 8


def _wrapped(first: str, text: str) -> str:
    return textwrap.fill(
        text,
        COLUMNS,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_on_hyphens=False,
    )


def summary(report: Report, verbose: bool = False) -> str:
    """The notes, then the counts. Notes that differ only in their numbers are shown once."""
    alike = defaultdict(list)
    for note in report["notes"]:
        alike[note if verbose else re.sub(r"\d+", "", note)].append(note)
    lines = [
        _wrapped("note: ", f"{first} (and {len(rest)} like it)" if rest else first)
        for first, *rest in alike.values()
    ]
    if len(lines) > MOST_NOTES and not verbose:
        lines[MOST_NOTES:] = [f"note: and {len(lines) - MOST_NOTES} more, which `inspect -v` lists"]
    backends = Counter(launch["backend"] for launch in report["kernels"])
    counts = (
        f"{report['int8_ops_offloaded']} of {report['int8_ops']} int8 products offloaded; "
        f"{backends.total()} launches ({', '.join(f'{n} {name}' for name, n in backends.items())})"
    )
    if (
        any(launch["op"].endswith("attention") for launch in report["kernels"])
        and "padding" in report
    ):
        lines.append(_wrapped(f"padding is {report['padding']}: ", report["padding_reason"]))
    return "\n".join([*lines, _wrapped(f"{report['arch']}: ", counts)])


def _details(launch: Launch, verbose: bool) -> tuple[str, ...]:
    lines = [f"{launch['op']} {launch.get('problem', '')}"]
    if verbose and "config" in launch:
        lines.append(f"config: {launch['config']} ({launch['config_from']})")
        lines += [f"up to {v['up_to']}: {v['config']}" for v in launch.get("smaller_sizes", ())]
        lines += [f"{backend}: {why}" for backend, why in launch["reasons"].items()]
    return tuple(lines)


def launch_table(report: Report, verbose: bool = False) -> str:
    groups = defaultdict(list)
    for launch in report["kernels"]:
        groups[launch["backend"], _details(launch, verbose)].append(launch.get("node", ""))
    lines = [f"count  {'backend':10}  the first such node, and what runs"]
    for (backend, details), nodes in groups.items():
        first, *rest = filter(None, (repr(nodes[0])[1:-1], *details))
        margin = f"{len(nodes):5}  {backend:10}  "
        lines += [_wrapped(margin, first), *(_wrapped(" " * (len(margin) + 2), x) for x in rest)]
    return "\n".join(lines)
