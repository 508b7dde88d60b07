"""Integer arithmetic that wraps must not be read as a dequantization."""

import numpy as np
import pytest

from tvm_int8cuda.codegen.relay.idioms import to_float
from tvm_int8cuda.graph import ops
from tvm_int8cuda.graph.interpreter import interpret
from tvm_int8cuda.graph.ir import Graph


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32"])
@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda x: x,
        lambda x: ops.subtract(x, 100),
        lambda x: ops.add(x, x),
        lambda x: ops.multiply(x, 3),
    ],
)
def test_a_cast_to_float_keeps_every_value(arithmetic, dtype):
    x = ops.placeholder((256,), "int8")
    integers = arithmetic(ops.cast(x, dtype))
    graph = Graph({"x": x}, {"read": to_float(integers), "plain": ops.cast(integers, "float32")})
    found = interpret(graph, {"x": np.arange(-128, 128).astype("int8")}, {})
    np.testing.assert_array_equal(found["read"], found["plain"])
