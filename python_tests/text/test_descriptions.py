"""Before it is quantized, the graph must give just what sentence-transformers gives."""

import json
import logging

import numpy as np
import onnx
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from python_tests.text import tiny
from python_tests.text.tiny import TEXTS, WIDTH, older_layout, pooling, transformer
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.driver.onnx_runtime import onnxruntime_session
from tvm_int8cuda.hub.repository import Repository
from tvm_int8cuda.text.description import describe
from tvm_int8cuda.text.head import PROMPT_LENGTH, add_head
from tvm_int8cuda.text.network import float_network, read_settings
from tvm_int8cuda.text.prepare import input_types
from tvm_int8cuda.text.scores import ACTIVATIONS

ALL_MODES = ["lasttoken", "max", "cls", "weightedmean", "mean", "mean_sqrt_len_tokens"]


def network_of(folder):
    repository = Repository(folder)
    description = describe(repository)
    definition, settings = read_settings(repository, description)
    tokenizer = settings.tokenizer(definition)
    model = float_network(repository, description, tokenizer, settings.has_types)
    return model, repository, description, tokenizer, settings


def in_float(folder, items, prompt=""):
    model, repository, description, tokenizer, settings = network_of(folder)
    add_head(model, repository, description)
    tokens, types = tokenizer(items, prompt), input_types(model)
    feed = tokenizer.arrays(tokens, types)
    if PROMPT_LENGTH in types:
        feed[PROMPT_LENGTH] = np.full((len(items), 1), tokenizer.prompt_length(prompt))
    (values,) = onnxruntime_session(model).run(None, feed)
    return ACTIVATIONS[settings.activation or "Identity"](values)


def check(folder, prompt=""):
    want = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, prompt=prompt)
    np.testing.assert_allclose(in_float(folder, TEXTS, prompt), want, atol=2e-4)


def test_the_oldest_layout(tmp_path):
    weights = {"linear.weight": torch.randn(24, 3 * WIDTH) / 9, "linear.bias": torch.randn(24)}
    dense = {"in_features": 3 * WIDTH, "out_features": 24, "bias": True}
    dense["activation_function"] = "torch.nn.modules.activation.Tanh"
    older_layout(
        tmp_path,
        pooling("mean_tokens", "max_tokens", "cls_token"),
        ("Dense", dense, weights),
        ("Normalize", {}),
        part="0_Transformer",
        do_lower_case=True,
        tokenizer={"do_lower_case": False},
    )
    check(tmp_path)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_the_newest_layout_with_every_module(tmp_path, include_prompt):
    first = modules.Transformer(str(transformer(tmp_path / "bare")), max_seq_length=40)
    layers = [
        modules.Pooling(WIDTH, ALL_MODES, include_prompt),
        modules.Dropout(),
        modules.Dense(6 * WIDTH, 32, False, torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(32),
        modules.Dense(32, 32, activation_function=None, use_residual=True),
    ]
    SentenceTransformer(modules=[first, *layers], device="cpu").save(str(tmp_path / "saved"))
    check(tmp_path / "saved", prompt="query 1 ")


@pytest.mark.parametrize(
    ("kind", "mode", "config"),
    [
        ("BertForMaskedLM", "mean", {"tokenizer": {"truncation_side": "left"}}),
        ("Qwen3ForCausalLM", "lasttoken", {"num_key_value_heads": 1, "head_dim": 32}),
        ("T5Model", "mean", {"d_ff": 64, "d_kv": 32, "tokenizer": {"model_max_length": 50}}),
    ],
)
def test_a_model_with_no_description(tmp_path, caplog, kind, mode, config):
    with caplog.at_level(logging.WARNING):
        check(transformer(tmp_path, kind, **config))
    assert f"it gets {mode} pooling" in caplog.text


IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.mark.parametrize(
    "config",
    [
        {"num_labels": 1},
        {"num_labels": 3},
        {"num_labels": 1, "sbert_ce_default_activation_function": IDENTITY},
    ],
)
def test_a_cross_encoder(tmp_path, config):
    transformer(tmp_path, "BertForSequenceClassification", **config)
    pairs = [*zip(TEXTS, TEXTS[::-1], strict=True), ("long " * 300, "longer " * 400)]
    want = CrossEncoder(str(tmp_path), device="cpu").predict(pairs, prompt="q ")
    np.testing.assert_allclose(in_float(tmp_path, pairs, "q ").squeeze(), want, atol=2e-4)


def test_a_saved_cross_encoder_keeps_its_activation_and_limit(tmp_path):
    bare = transformer(tmp_path / "bare", "BertForSequenceClassification", num_labels=1)
    peer = CrossEncoder(str(bare), device="cpu", activation_fn=torch.nn.Tanh(), max_length=20)
    peer.save(str(tmp_path / "saved"))
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    np.testing.assert_allclose(
        in_float(tmp_path / "saved", pairs)[:, 0], peer.predict(pairs), atol=2e-4
    )


def test_a_float_onnx_file_is_used_in_place_of_the_weights(tmp_path, caplog):
    older_layout(tmp_path, pooling("mean_tokens"))
    want, model = in_float(tmp_path, TEXTS), network_of(tmp_path)[0]
    for number, value in enumerate(model.graph.input):
        value.type.tensor_type.shape.dim[1].dim_param = f"length_{number}"
    (tmp_path / "onnx").mkdir()
    onnx.save(
        model, tmp_path / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data"
    )
    (tmp_path / "model.safetensors").unlink()
    np.testing.assert_allclose(in_float(tmp_path, TEXTS), want, atol=1e-5)

    model = onnx.load(tmp_path / "onnx/model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 8
    onnx.save(model, tmp_path / "onnx/model.onnx")
    with pytest.raises(Int8CudaError, match=r"has no model\.safetensors"):
        network_of(tmp_path)
    assert "its shapes are fixed" in caplog.text


@pytest.mark.parametrize(
    ("module", "named"),
    [
        (("CNN", {}), "sentence_transformers.models.CNN"),
        (("Pooling", {"pooling_mode": "median"}), "Pooling, Pooling in that order"),
        (("Dense", {"activation_function": "mine.Swirl"}, {}), "activation mine.Swirl"),
        (("Normalize", {"module_input_name": "token_embeddings"}), "on token_embeddings"),
    ],
)
def test_what_is_lacking_is_refused_by_name(tmp_path, module, named):
    with pytest.raises(Int8CudaError, match=named):
        in_float(older_layout(tmp_path, pooling("mean_tokens"), module), TEXTS)


def test_code_in_the_folder_is_never_run(tmp_path):
    transformer(tmp_path)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    auto_map = {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}
    tiny.write(tmp_path / "config.json", config | {"model_type": "mine", "auto_map": auto_map})
    with pytest.raises(Int8CudaError, match="needs code from its repository"):
        network_of(tmp_path)
    tiny.write(tmp_path / "modules.json", [{"path": "", "type": "mine.Transformer"}])
    with pytest.raises(Int8CudaError, match=r"the module mine\.Transformer"):
        network_of(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_missing_weights_and_tokenizers_are_not_made_up(tmp_path):
    transformer(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tiny.write(tmp_path / "config.json", config | {"num_hidden_layers": 2})
    with pytest.raises(Int8CudaError, match=r"no weights for encoder\.layer\.1"):
        network_of(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(Int8CudaError, match="tokenizer"):
        network_of(tmp_path)
