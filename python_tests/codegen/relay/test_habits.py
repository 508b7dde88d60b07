"""The calls that a user of TVM 0.19 tries first."""

import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_int8cuda
from python_tests.codegen.relay.cases import ARCH, choices_in, embedded
from python_tests.onnx_builder import encoder
from tvm_int8cuda.cli import main


def test_importing_the_package_is_enough():
    program = (
        "import tvm_int8cuda, tvm; from tvm.driver.tvmc import composite_target; "
        "assert tvm.get_global_func('relay.ext.int8cuda'); "
        "assert 'int8cuda' in composite_target.get_codegen_names()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "target", ["int8cuda, cuda -arch=sm_80", "cuda -keys=int8cuda,cuda,gpu -arch=sm_80"]
)
def test_tvmc_builds_our_kernels_for_the_target_s_gpu(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docs = (Path(__file__).parents[3] / "docs/relay.md").read_text()
    exec(re.search(r"## tvmc.*?```python\n(.*?)```", docs, re.DOTALL)[1], {})
    assert main(["tvmc", "compile", "model.onnx", "--target", target, "-o", "m.tar"]) == 0
    with tarfile.open("m.tar") as archive:
        (tmp_path / "m.so").write_bytes(archive.extractfile("mod.so").read())
    assert len(embedded("m.so")) == 1
    assert b"sm_80" in (tmp_path / "m.so").read_bytes()


def test_weights_may_be_given_as_to_other_partitioners():
    c, params = relay.const, {"w": tvm.nd.array(np.ones((16, 32), "int8"))}
    x, w = relay.var("x", shape=(8, 32), dtype="int8"), relay.var("w", shape=(16, 32), dtype="int8")
    sums = relay.qnn.op.dense(x, w, c(0), c(0), c(0.5), c(0.5), units=16)
    module = tvm.IRModule.from_expr(relay.qnn.op.dequantize(sums, c(0.25), c(0)))
    for partitioned in (
        tvm_int8cuda.partition_for_int8cuda(module, params),
        tvm_int8cuda.partition_for_int8cuda(module, tvm_int8cuda.target(ARCH), params=params),
    ):
        assert [choice.problem.constant_b for choice in choices_in(partitioned)] == [True]
    assert len(module["main"].params) == 2


def test_a_tvm_without_cuda_is_named_before_anything_is_built(monkeypatch):
    found = tvm.get_global_func
    monkeypatch.setattr(
        tvm, "get_global_func", lambda n, *x, **y: None if "build.cuda" in n else found(n, *x, **y)
    )
    model, shapes = encoder(layers=1)[0], "batch=2,seq=9"
    with pytest.raises(tvm_int8cuda.Int8CudaError, match=r"without CUDA.*setup-relay"):
        tvm_int8cuda.compile(model, shapes, arch=ARCH)
    with pytest.raises(tvm_int8cuda.Int8CudaError, match="without CUDA"):
        relay.build(tvm_int8cuda.relay_from_onnx(model, shapes), tvm_int8cuda.target(ARCH))
