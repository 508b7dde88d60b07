"""What `quantize` did and measured."""

from collections import defaultdict
from typing import TypedDict

from .recipe import WORDS


class OutputReport(TypedDict):
    cosine: float
    least_cosine: float
    top_answers: float | None
    rank_correlation: float | None
    text: str


class Report(TypedDict):
    scales: str
    layers: dict[str, int]  # how many have each precision
    made_precise: dict[str, str]  # to reach min_cosine
    left_in_float: dict[str, str]  # for another reason, which it gives
    tables: str | None  # the type that embedding tables are stored in
    calibrated_on: int
    measured_on: int
    made_up: bool  # whether the inputs that it was measured on were
    texts_cut: int
    cosine: float | None  # the centred one, for the worst output
    least_cosine: float | None
    outputs: dict[str, OutputReport]
    caveats: list[str]


def describe(report: Report) -> str:
    lines = ["layers: " + ", ".join(f"{n} {WORDS[kind]}" for kind, n in report["layers"].items())]
    lines += [
        f"made more precise, {WORDS[k]}: {name}" for name, k in report["made_precise"].items()
    ]
    by_reason = defaultdict(list)
    for name, reason in report["left_in_float"].items():
        by_reason[reason].append(name)
    lines += [f"{len(x)} left in float ({why}): {', '.join(x)}" for why, x in by_reason.items()]
    if report["tables"]:
        lines.append(f"embedding tables: {report['tables']}")
    lines += [f"note: {caveat}" for caveat in report["caveats"]]
    if report["cosine"] is None:
        return "\n".join(lines)
    count, calibrated = report["measured_on"], report["calibrated_on"]
    if report["made_up"]:
        where = f"on {count} made-up inputs. As they were made up, check it on real samples too"
    else:
        where = f"on {count} samples, after calibrating on {calibrated}"
    lines += [f"output {name!r}: {each['text']}" for name, each in report["outputs"].items()]
    return "\n".join([*lines, f"centred cosine to the float model: {report['cosine']:.4f} {where}"])
