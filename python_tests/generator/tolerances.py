"""How close a drawn graph's outputs must be. The less is rounded on the way, the closer."""

import numpy as np


def assert_exact(have, want):
    """Floats may differ in their last digits, as two libraries' exp or tanh do."""
    if want.dtype.kind == "f":
        allowed = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-6}[want.dtype.name]
        np.testing.assert_allclose(have, want, allowed, allowed)
    else:
        np.testing.assert_array_equal(have, want)


def assert_within_a_step(have, want):
    """For one layer in fp32: nearly every element agrees, and a few may round the other way."""
    error = np.abs(have.astype("float64") - want)
    if want.dtype.kind == "f":
        largest = np.abs(want).max()
        assert np.mean(error > 1e-4 * largest) <= 0.05, "over 5 % of the elements differ"
        assert error.max() <= 0.05 * largest, f"off by {error.max()} in {largest}"
    else:
        assert error.max() <= 1, f"off by {error.max()} steps"
        assert error.sum() <= max(1, 0.01 * error.size), "over 1 % of the elements differ"


def noise(model, floats, computes_in_fp16):
    """The relative error that is allowed.

    In fp16 every quantizer rounds some values the other way, so only fp32 finds small faults.
    """
    quantizers = sum(node.op_type.endswith("QuantizeLinear") for node in model.graph.node)
    in_fp16 = max(0.015, 0.008 * quantizers**0.5)
    if computes_in_fp16:
        return 2 * in_fp16
    return in_fp16 if floats == "fp16" else 0.002


def relative_error(have, want):
    """Quantized outputs are taken to be about 25 steps in size, and floats at least 0.01."""
    x, y = (each[np.isfinite(want)].astype("float64") for each in (have, want))
    assert np.isfinite(x).all(), "a result is not finite"
    if want.dtype.kind == "f":
        size = max(np.linalg.norm(y), 0.01 * y.size**0.5)
    else:
        size = 25 * y.size**0.5
    return np.linalg.norm(x - y) / (size or 1)
