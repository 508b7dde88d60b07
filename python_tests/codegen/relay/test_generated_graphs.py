"""Drawn graphs and every kind of problem, from ONNX through Relay."""

import numpy as np
import pytest
from tvm import relay

import tvm_int8cuda
from python_tests.codegen.relay.cases import ARCH, exported, kinds_in, run
from python_tests.generator import NETWORKS, draw
from python_tests.generator.case import FIXED_FP32
from python_tests.generator.together import faults, side_by_side
from python_tests.image_builder import ImageBuilder, mobile_block, unet
from python_tests.importer.test_attention_operators import grouped
from python_tests.onnx_builder import encoder
from python_tests.passes.test_token_scales import feed_forward
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.codegen.relay.partition import fused, read
from tvm_int8cuda.driver.verify import cosine
from tvm_int8cuda.graph.interpreter import interpret
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu

TARGET = tvm_int8cuda.target(ARCH)
DRAWN = [draw(seed, NETWORKS, [FIXED_FP32]) for seed in range(1, 139, 6)]


@pytest.mark.parametrize("case", DRAWN, ids=lambda case: str(case.seed))
def test_a_graph_that_is_written_as_relay_and_read_again_means_the_same(case):
    model, options = side_by_side([case])
    module = tvm_int8cuda.relay_from_onnx(model, options["shapes"])
    main = module["main"]
    outputs = main.body.fields if isinstance(main.body, relay.Tuple) else [main.body]
    graph = fused(read(main.params, outputs), Strategy(Gpu(90)), "fp32")

    def interpreted(feeds):
        inputs = {str(i): feeds[param.name_hint] for i, param in enumerate(main.params)}
        names = (value.name for value in model.graph.output)
        return dict(zip(names, interpret(graph, inputs, {}).values(), strict=True))

    assert not faults([case], interpreted)
    partitioned = tvm_int8cuda.partition_for_int8cuda(module, TARGET, float="fp32")
    assert partitioned["main"].ret_type == main.ret_type


def many_kinds():
    b = ImageBuilder()
    image, tokens = b.image(2, 16, 8, 8), b.input(b.normal(2, 5, 256))
    outputs = mobile_block(b, image), unet(b, image, 1), feed_forward(b, tokens)
    return b.model(*outputs, grouped(pairs=16)(b)), b.feeds


def agree(outputs, expected):
    return all(cosine(x, y) > 0.999 for x, y in zip(outputs, expected.values(), strict=True))


def test_partitioning_gives_each_kind_of_problem_that_compiling_does():
    model, _ = many_kinds()
    plan = make_plan(model, Gpu.named(ARCH), Options())
    wanted = {choice.problem.op for choice in plan.choices}
    assert wanted >= {"depthwise_conv2d", "attention", "max_pool", "norm", "generated"}
    assert wanted & {"heads", "gemm_heads"}
    module = tvm_int8cuda.partition_for_int8cuda(tvm_int8cuda.relay_from_onnx(model), TARGET)
    assert kinds_in(module).keys() == wanted


@pytest.mark.gpu
def test_they_run_in_one_workspace(tmp_path):
    model, feeds = many_kinds()
    module = tvm_int8cuda.relay_from_onnx(model)
    used = {param.name_hint for param in relay.analysis.free_vars(module["main"].body)}
    outputs = run(exported(module, TARGET, tmp_path), runs=3, **{n: feeds[n] for n in used})
    assert agree(outputs, make_plan(model, Gpu.named(ARCH), Options()).run_reference(feeds))


@pytest.mark.gpu
def test_a_dynamic_model_skips_its_padding():
    (model, feeds), options = (
        encoder(1, dynamic=True),
        {"shapes": "batch=2,seq=9", "padding": "skip"},
    )
    compiled = tvm_int8cuda.compile(model, **options)
    plan = make_plan(model, Gpu.named(ARCH), Options(**options))
    assert compiled.inspect()["padding"] == "skipped"
    for lengths in ([[9], [5]], [[2], [7]]):
        feeds["attention_mask"] = (np.arange(9) < lengths).astype("int64")
        assert agree(compiled(feeds).values(), plan.run_reference(feeds))
