"""Runs many cases as one model, since compiling each would take seconds."""

import onnx
from onnx import compose

ATTEMPTS = 4
HOPELESS = 20  # times the allowed noise: more than a rounding that went the other way explains


def side_by_side(cases):
    """One model that holds them all, and its options. They must have one mode."""
    (mode,) = {case.mode for case in cases}
    merged = onnx.ModelProto()
    for case in cases:
        merged.graph.MergeFrom(compose.add_prefix_graph(case.model.graph, f"{case.seed}/"))
    merged.opset_import.extend(cases[0].model.opset_import)
    merged.ir_version = cases[0].model.ir_version
    return merged, mode.options(merged)


def faults(cases, run):
    """A line for each case that is wrong. `run` runs the model from `side_by_side`.

    One flipped rounding step can move a whole result. So a case may be somewhat off on some inputs,
    if it is close on others of the same size.
    """
    found = {}
    for sizes in cases[0].mode.sizes:
        undecided = {case: [] for case in cases if case not in found}
        for attempt in range(ATTEMPTS):
            feeds = {case: case.feed(sizes, attempt) for case in cases}
            outputs = run({f"{c.seed}/{n}": x for c in cases for n, x in feeds[c].items()})
            for case, errors in list(undecided.items()):
                own = {v.name: outputs[f"{case.seed}/{v.name}"] for v in case.model.graph.output}
                try:
                    errors.append(round(float(case.error(feeds[case], own)), 2))
                    if errors[-1] <= 1:
                        del undecided[case]
                    assert errors[-1] < HOPELESS and (errors[-1] <= 1 or len(errors) < ATTEMPTS), (
                        f"off by {errors}"
                    )
                except AssertionError as error:
                    found[case] = f"{case} at {sizes}: {' '.join(str(error).split())[:300]}"
                    undecided.pop(case, None)
            if not undecided:
                break
    return list(found.values())
