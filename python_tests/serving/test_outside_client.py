"""fastembed, unchanged, with our class in the place of onnxruntime's."""

import functools

import numpy as np
import onnxruntime

from models import minilm
from tvm_int8cuda import InferenceSession
from tvm_int8cuda.support.gpu import devices

TEXTS = [
    "The ferry leaves at dawn.",
    "Whisk the eggs, then fold in the flour a little at a time.",
    "Interest rates rose again.",
    "A boat departs early in the morning.",
    "Kittens",
]


def test_fastembed_gives_the_same_embeddings(monkeypatch, tmp_path):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import hf_hub_download

    (tmp_path / "model.onnx").write_bytes(minilm.fetch()[0].read_bytes())
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        (tmp_path / f"{name}.json").symlink_to(hf_hub_download(minilm.REPOSITORY, f"{name}.json"))
    source = ModelSource(hf=minilm.REPOSITORY)
    TextEmbedding.add_custom_model("int8-minilm", PoolingType.MEAN, True, source, 384, "model.onnx")

    def embed(session_class):
        made = []

        def session(*arguments, **keywords):
            made.append(session_class(*arguments, **keywords))
            return made[-1]

        monkeypatch.setattr(onnxruntime, "InferenceSession", session)
        client = TextEmbedding("int8-minilm", specific_model_path=str(tmp_path), cuda=False)
        vectors = np.array(list(client.embed(TEXTS, batch_size=3)))
        assert len(made) == 1
        return vectors

    def exact(path, sess_options, theirs=onnxruntime.InferenceSession, **keywords):
        """On some CPUs, onnxruntime's int8 sums saturate without this."""
        sess_options.add_session_config_entry("session.x64quantprecision", "1")
        return theirs(path, sess_options, **keywords)

    theirs = embed(exact)
    ours = embed(functools.partial(InferenceSession, device="cuda" if devices() else "cpu"))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    # Two of onnxruntime's own optimization levels agree on this model to 0.995.
    assert (ours * theirs).sum(1).min() > 0.99
    assert np.argsort(ours @ ours[0])[-2] == 3
