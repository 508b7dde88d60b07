import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from python_tests.text import tiny
from python_tests.text.tiny import (
    TEXTS,
    WIDTH,
    centred_cosine,
    older_layout,
    pooling,
    sentences,
    transformer,
)
from tvm_int8cuda import Int8CudaError, TextModel, inspect
from tvm_int8cuda.text import batching, prepare

PROMPTS = {"prompts": {"query": "q1 ", "passage": "p2 "}, "default_prompt_name": "passage"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return older_layout(
        tmp_path_factory.mktemp("embedder"), pooling("mean_tokens"), overall=PROMPTS
    )


@pytest.fixture(scope="module")
def model(folder):
    return TextModel(folder, device="cpu")


@pytest.fixture(scope="module")
def peer(folder):
    return tiny.peer(folder)


@pytest.fixture(scope="module")
def reranker_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    return transformer(folder, "BertForSequenceClassification", num_labels=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt_name": "query", "batch_size": 5},
        {"prompt": "", "normalize_embeddings": True, "truncate_dim": 40},
    ],
)
def test_encode_gives_what_sentence_transformers_gives(model, peer, options):
    have, want = model.encode(TEXTS, **options), peer.encode(TEXTS, **options)
    assert (have.shape, have.dtype) == (want.shape, want.dtype)
    assert centred_cosine(have, want).min() > 0.99
    np.testing.assert_allclose(*(np.linalg.norm(x, axis=1) for x in (have, want)), rtol=0.01)


def test_the_forms_of_texts_and_results(model, peer, capsys):
    want = model.encode(TEXTS[:3])
    for texts in (iter(TEXTS[:3]), tuple(TEXTS[:3]), np.array(TEXTS[:3])):
        np.testing.assert_array_equal(model.encode(texts), want)
    options = {"normalize_embeddings": True, "truncate_dim": 40}
    for text, row in zip(TEXTS[-4:], model.encode(TEXTS[-4:], **options), strict=True):
        np.testing.assert_allclose(model.encode(text, **options), row, atol=0.003, strict=True)
    assert model.encode([]).shape == (0, WIDTH) == (0, model.get_embedding_dimension())
    tensor = model.encode(TEXTS[:3], convert_to_tensor=True, show_progress_bar=True)
    np.testing.assert_array_equal(tensor.numpy(), want)
    assert "3/3" in capsys.readouterr().err
    np.testing.assert_array_equal(model.encode_query("a"), model.encode("a", prompt="q1 "))
    np.testing.assert_allclose(model.similarity(want, want), peer.similarity(want, want), atol=1e-5)


def test_it_says_how_many_texts_were_cut(model, caplog):
    texts = ["a " * 46, "a " * 47, "", "a " * 1_000_000]
    results = model.embed(texts, prompt="")
    assert results.tokens.tolist() == [48, 48, 2, 48]
    assert results.cut.tolist() == [False, True, False, True]
    model.encode(texts, prompt="")
    assert "2 of 4 texts were cut to the limit of 48 tokens" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_threads_get_their_own_results_in_order(folder, peer, device, monkeypatch):
    monkeypatch.setattr(batching, "_WINDOW", range(16, 33))
    model = TextModel(folder, device=device)
    model.warm_up()
    work = [sentences(100, seed, most_words=20) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for texts, have in zip(work, pool.map(model.encode, work), strict=True):
            assert centred_cosine(have, peer.encode(texts)).min() > 0.98
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.encode(TEXTS), model.encode(TEXTS))


@pytest.mark.parametrize("device", DEVICES)
def test_a_cross_encoder(reranker_folder, device):
    model = TextModel(reranker_folder, device=device)
    peer = tiny.peer(reranker_folder, "CrossEncoder")
    pairs = [("what is it", text) for text in TEXTS]
    have, want = model.predict(pairs), peer.predict(pairs)
    assert np.corrcoef(have, want)[0, 1] > 0.98 and np.abs(have - want).max() < 0.01
    assert model.predict(pairs[0]).shape == ()
    raw = model.predict(pairs, activation_fn=lambda logits: logits.clone())
    np.testing.assert_allclose(1 / (1 + np.exp(-raw)), have, atol=1e-6)
    best = np.argsort(-have)[:3]
    assert model.rank("what is it", TEXTS, top_k=3, return_documents=True) == [
        {"corpus_id": i, "score": have[i], "text": TEXTS[i]} for i in best
    ]
    assert model.rank("what is it", []) == []
    with pytest.raises(Int8CudaError, match="is a cross-encoder"):
        model.encode("a")
    with pytest.raises(Int8CudaError, match="pair 1 is not two strings"):
        model.predict([("a", "b"), ("a", None)])


@pytest.mark.parametrize(
    ("device", "include_prompt"),
    [("cpu", True), ("cpu", False), pytest.param("cuda", False, marks=pytest.mark.gpu)],
)
def test_every_pooling_skips_the_padding(tmp_path, device, include_prompt):
    modes = ("cls_token", "max_tokens", "mean_tokens", "weightedmean_tokens", "lasttoken")
    older_layout(
        tmp_path / "float", pooling(*modes, include_prompt=include_prompt), ("Normalize", {})
    )
    model = TextModel(tmp_path / "float", device=device)
    want = tiny.peer(tmp_path / "float").encode(TEXTS, prompt="ab ")
    assert centred_cosine(model.encode(TEXTS, prompt="ab "), want).min() > 0.99
    model.save(tmp_path / "int8")
    report = inspect(tmp_path / "int8/model.onnx", max_shapes="input_ids:8x48", arch="sm_90")
    assert any(kernel["op"] == "place_tokens" for kernel in report["kernels"]), report["padding"]


def test_a_saved_folder_opens_with_no_pytorch_and_no_network(model, tmp_path):
    model.save(tmp_path / "saved")
    model.save(tmp_path / "saved")
    assert [each.name for each in tmp_path.iterdir()] == ["saved"]
    program = """if True:
        import sys
        sys.modules |= dict.fromkeys(["torch", "transformers", "huggingface_hub", "onnxruntime"])
        import tvm_int8cuda
        print(tvm_int8cuda.TextModel(sys.argv[1], device="cpu").encode("abc").tolist())"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "saved"])
    assert json.loads(printed) == model.encode("abc").tolist()


def test_saving_and_opening_refuse_what_would_go_wrong(model, folder, tmp_path):
    with pytest.raises(Int8CudaError, match="holds other files"):
        model.save(folder)
    model.save(tmp_path)
    with pytest.raises(Int8CudaError, match="quantized already, so samples cannot apply"):
        TextModel(tmp_path, device="cpu", samples=TEXTS)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(Int8CudaError, match="is damaged"):
        TextModel(tmp_path, device="cpu")
    (tmp_path / "text_model.json").write_text('{"format": 2}')
    with pytest.raises(Int8CudaError, match="from a later release"):
        TextModel(tmp_path, device="cpu")


def test_the_cache_serves_until_the_folder_or_the_samples_change(tmp_path, monkeypatch):
    older_layout(tmp_path, pooling("mean_tokens"))
    accuracy = TextModel(tmp_path, device="cpu").accuracy
    assert accuracy["cosine"] > 0.98 and f"{accuracy['cosine']:.4f}" in accuracy["summary"]
    monkeypatch.setattr(prepare, "_made", lambda *_: 1 / 0)
    assert TextModel(tmp_path, device="cpu", max_seq_length=9).embed(TEXTS).tokens.max() == 9
    with pytest.raises(ZeroDivisionError):
        TextModel(tmp_path, device="cpu", samples=TEXTS)
    older_layout(tmp_path, pooling("cls_token"))
    with pytest.raises(ZeroDivisionError):
        TextModel(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.encode(["a", None]), "text 1 is a NoneType"),
        (lambda m: m.encode(b"a"), "the texts are a bytes"),
        (lambda m: m.encode(["a\ud800"] * 600), "not valid Unicode"),
        (lambda m: m.encode("a", prompt_name="quer"), "Did you mean 'query'"),
        (lambda m: m.encode("a", batch_size=0), "batch_size is 0"),
        (lambda m: m.encode("a", precision="int8"), "does not take precision='int8'"),
        (lambda _: TextModel("a", "cpu", trust_remote_code=True), "not take trust_remote_code"),
        (lambda m: m.predict([("a", "b")]), "is an embedding model"),
        (lambda m: setattr(m, "max_seq_length", 65), "takes at most 64"),
    ],
)
def test_bad_calls_name_their_cause(model, call, message):
    with pytest.raises(Int8CudaError, match=message):
        call(model)
