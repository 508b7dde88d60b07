"""A bad index under TVM's graph executor, where no caller of ours can raise it."""

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib.graph_executor import GraphModule

import tvm_int8cuda
from python_tests.onnx_builder import encoder
from tvm_int8cuda.codegen.relay.codegen import functions_in

ONNX, FEEDS = encoder()
BAD = FEEDS | {"input_ids": np.full((2, 9), 50)}


def partitioned(change):
    main = tvm_int8cuda.relay_from_onnx(ONNX, "batch=2,seq=9")["main"]
    module = tvm.IRModule.from_expr(relay.Function(main.params, change(main.body)))
    return tvm_int8cuda.partition_for_int8cuda(module)


@pytest.mark.parametrize(
    ("change", "waits"),
    [
        (lambda y: y, False),
        (lambda y: relay.Tuple([y, relay.reshape(y, (-1,))]), False),
        (lambda y: relay.cast(y, "int32"), True),
        (relay.argsort, True),
    ],
)
def test_a_region_waits_unless_every_output_would_show_nan(change, waits):
    ((_, commands),) = functions_in(partitioned(change))
    assert commands.spoiled
    assert commands.waits == waits


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_bad_call_gives_nan_or_raises_and_the_next_is_fine(dtype, capfd):
    built = relay.build(partitioned(lambda y: relay.cast(y, dtype)), tvm_int8cuda.target())
    executor = GraphModule(built["default"](tvm.cuda()))

    def run(feeds):
        executor.run(**feeds)
        return executor.get_output(0).numpy()

    want = run(FEEDS)
    for _ in range(2):
        if dtype == "int32":
            with pytest.raises(tvm.TVMError, match="index 50"):
                run(BAD)
        else:
            assert np.isnan(run(BAD)).all()
        np.testing.assert_array_equal(run(FEEDS), want)
        assert ("index 50" in capfd.readouterr().err) == (dtype == "float32")
