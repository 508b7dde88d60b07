"""Real libraries, unchanged, after `patch_onnxruntime`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession as ImportedEarlier

from python_tests.text import tiny
from tvm_int8cuda import InferenceSession, Int8CudaError, patch_onnxruntime, quantize
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.hub.repository import Repository
from tvm_int8cuda.text.description import describe
from tvm_int8cuda.text.network import float_network, read_settings

ROOT = Path(__file__).parents[2]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def with_onnx_files(folder):
    repository = Repository(folder)
    definition, settings = read_settings(repository, description := describe(repository))
    model = float_network(repository, description, settings.tokenizer(definition), True)
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx/model.onnx")
    onnx.save(quantize(model), folder / "onnx/model_int8.onnx")
    return folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    tokenizer = {"model_max_length": 48}
    return with_onnx_files(
        tiny.older_layout(folder, tiny.pooling("mean_tokens"), tokenizer=tokenizer)
    )


def test_only_int8_models_come_to_us_and_only_while_it_is_patched(embedder, caplog):
    floats, int8 = embedder / "onnx/model.onnx", embedder / "onnx/model_int8.onnx"
    providers = onnxruntime.get_available_providers()
    with patch_onnxruntime("cpu"):
        assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        assert isinstance(ImportedEarlier(int8.read_bytes()), InferenceSession)
        assert isinstance(theirs := ImportedEarlier(path_or_bytes=floats), ImportedEarlier)
        assert isinstance(theirs.io_binding(), onnxruntime.IOBinding)
        assert f"onnxruntime runs {floats}, as it is not int8" in caplog.text
        # Or `verify` would compare us with ourselves.
        assert isinstance(onnxruntime_session(onnx.load(int8)), ImportedEarlier)
    assert isinstance(ImportedEarlier(int8), ImportedEarlier)
    assert onnxruntime.get_available_providers() == providers
    with pytest.raises(Int8CudaError, match="no option 'max_shape'"):
        patch_onnxruntime("cpu", max_shape="batch=2")


@pytest.mark.filterwarnings("ignore::RuntimeWarning:fastembed")
@pytest.mark.parametrize("device", DEVICES)
def test_fastembed(embedder, device):
    pytest.importorskip("fastembed")
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    tiny.write(embedder / "special_tokens_map.json", {"pad_token": "[PAD]"})

    def embed(file, cuda):
        name, source = f"{device}-{file}-{cuda}", ModelSource(hf="tiny")
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, source, tiny.WIDTH, file)
        client = TextEmbedding(name, specific_model_path=str(embedder), cuda=cuda)
        return np.array(list(client.embed(tiny.TEXTS, batch_size=8))), client.model.model

    with patch_onnxruntime(device):
        want, session = embed("onnx/model.onnx", False)
        assert isinstance(session, ImportedEarlier)
        for cuda in (False, True):
            have, session = embed("onnx/model_int8.onnx", cuda)
            assert isinstance(session, InferenceSession)
            assert tiny.centred_cosine(have, want).min() > 0.99


@pytest.mark.parametrize("device", DEVICES)
def test_optimum_pipelines_and_sentence_transformers(embedder, tmp_path, device):
    if not (older := next(ROOT.glob(".venv-optimum/lib/*/site-packages"), None)):
        pytest.skip("needs the packages that scripts/test installs into .venv-optimum")
    classifier = with_onnx_files(tiny.transformer(tmp_path, "BertForSequenceClassification"))
    path = os.pathsep.join([str(older), str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "python_tests.serving.optimum_clients"]
    subprocess.run(
        [*command, embedder, classifier, device], env=os.environ | {"PYTHONPATH": path}, check=True
    )
