"""Bounds attention's scores, to tell whether a mask such as -10000 is large enough to hide a key."""

import math

import numpy as np

from ...graph.ir import Graph
from ...graph.kernels import KernelCall
from ...problems import Attention
from ...problems.kinds.attention import AttentionScalars
from ..analysis.lengths import Lengths
from ..attention.scores import ABSORBING, UnfusableError, find_scores
from .masks import masking_operands

_MILDEST_MASK = -1000


def limit_scores(graph: Graph) -> None:
    """Before kernels hide the weights. It takes a while, so only if some mask may need it."""
    numbers = (node.scalar for node in graph.find("const") if "float" in node.dtype)
    if not any(_MILDEST_MASK >= -abs(number or 0) > ABSORBING for number in numbers):
        return
    lengths, limits = Lengths(), []
    for softmax in graph.find("softmax"):
        try:
            scores = find_scores(graph, softmax.inputs[0])
        except UnfusableError:
            continue
        if scores and scores.masks:
            limits.append(scores.largest(lengths))
    graph.largest_score = max(limits, default=math.inf)


def largest_score(graph: Graph, call: KernelCall) -> float:
    """Of a fused attention, before its masks. The types of Q and K give a bound too."""
    problem = call.problem
    assert isinstance(problem, Attention)
    if problem.bias and "bias" not in masking_operands(call):  # DeBERTa's terms
        return -ABSORBING / 4
    peak = float(np.finfo("float16").max) if problem.dtype == "float16" else 255
    scale = abs(float(AttentionScalars.of(call.operands["scalars"].value).score_scale))
    return min(graph.largest_score, peak**2 * problem.head_size * scale)
