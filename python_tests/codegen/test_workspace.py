"""Where the executor's intermediate tensors lie."""

import itertools
import re

import numpy as np
import pytest

from python_tests.onnx_builder import encoder
from tvm_int8cuda.codegen.arena import Arena
from tvm_int8cuda.codegen.model_source import Buffer, Memory, ModelSource
from tvm_int8cuda.codegen.plan import Options, make_plan
from tvm_int8cuda.codegen.relax import pipeline
from tvm_int8cuda.codegen.relax.commands import Commands
from tvm_int8cuda.codegen.relax.emit import to_module
from tvm_int8cuda.codegen.targets import make_target
from tvm_int8cuda.runtime.signature import Signature
from tvm_int8cuda.support.gpu import Gpu


def workspace_bytes(source):
    return int(re.search(r"(\d+), weight_offsets", source)[1])


@pytest.mark.parametrize("seed", range(20))
def test_tensors_that_are_alive_together_share_no_byte(seed):
    rng, model = np.random.default_rng(seed), ModelSource(Signature({}, {}), can_fault=False)
    tensors, lives = [], {}
    for now in range(40):
        read = [tensors[i] for i in rng.integers(max(now - 6, 0), now, 2)] if now else []
        tensors.append(Memory(int(rng.integers(0, 5000))))
        lives |= {x: (tensors.index(x), now) for x in (*read, tensors[-1])}
        buffers = [*map(Buffer, (tensors[-1], *read))]
        model.add("kernel", "@" * len(buffers), buffers, recordable=True)
    size = workspace_bytes(model.text())
    start = {x: int(x.address.split()[-1]) for x in tensors}
    assert all(start[x] % 512 == 0 and start[x] + x.bytes <= size for x in tensors)
    assert size < sum(x.bytes for x in tensors) / 2
    for early, late in itertools.combinations(tensors, 2):
        if lives[early][1] >= lives[late][0]:
            ends = start[early] + early.bytes, start[late] + late.bytes
            assert min(ends) <= max(start[early], start[late])


def test_small_tensors_share_the_room_of_a_large_one():
    arena = Arena()
    assert [arena.take(*x) for x in [(8, 0, 0), (4, 1, 2), (4, 1, 1), (2, 2, 2)]] == [0, 0, 4, 4]
    assert arena.size == 8


def test_a_deeper_encoder_needs_no_more():
    def needed(layers):
        plan = make_plan(encoder(layers)[0], Gpu(90), Options(max_shapes="batch=8,seq=64"))
        target = make_target(Gpu(90))
        module, choices = pipeline.schedule(to_module(plan.graph, plan.strategy), target)
        function = pipeline.with_allocations(module, target, choices)["main"]
        return workspace_bytes(Commands(function, choices, {}, plan.signature).source())

    widest_tensor = 8 * 64 * 128
    assert widest_tensor < needed(3) == needed(6)
