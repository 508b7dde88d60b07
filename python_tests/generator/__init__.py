"""Seeded ONNX graphs, each run at several sizes against onnxruntime or onnx.reference.

A kind is a function that draws a graph on a `Drawing` and returns its outputs. To add
- a kind: write the function, and list it below;
- a near miss of a pattern: call `b.near_miss` where the pattern is drawn;
- one fixed graph: mark a function with `@known` in known.py.

The tests run a few hundred seeds, and long_run.py runs thousands.
"""

import math

from python_tests.generator import encoders, images, operators, quantized, scales, tokens
from python_tests.generator.case import MODES, Case

# A kind that is listed twice is drawn twice as often.
NETWORKS = (
    *(tokens.blocks, operators.operator, tokens.lengths, images.image, encoders.attention),
    *(operators.operator, tokens.blocks, images.image, tokens.lengths, encoders.encoder),
    operators.operator,
)
LAYERS = (
    *(quantized.dense, quantized.batched, quantized.integer, quantized.convolution),
    *(quantized.attention, quantized.dense, quantized.norm, quantized.convolution, quantized.ties),
)
SCALES = (scales.badly_scaled, scales.badly_scaled)


def draw(seed, kinds=NETWORKS + LAYERS, modes=MODES):
    """Consecutive seeds go through every pair of a kind and a mode."""
    # Without the shift, lists whose lengths share a factor would always pair up in the same way.
    shift = seed // math.lcm(len(kinds), len(modes))
    return Case(seed, kinds[seed % len(kinds)], modes[(seed + shift) % len(modes)])
