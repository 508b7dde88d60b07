import http.server
import json
import sys
import threading

import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from huggingface_hub import constants
from PIL import Image

from python_tests.text import tiny
from tvm_int8cuda import InferenceSession, TextModel
from tvm_int8cuda.cli import main


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


def test_a_text_model_becomes_a_folder(tmp_path, capsys):
    folder = tiny.older_layout(tmp_path / "float", tiny.pooling("mean_tokens"))
    (tmp_path / "lines.txt").write_text("\n".join(tiny.sentences(40)))
    assert quantize(folder, "-o", tmp_path / "out", "--text", tmp_path / "lines.txt", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["calibrated_on"] + report["measured_on"] == 40
    model = TextModel(tmp_path / "out", device="cpu")
    assert model.accuracy["cosine"] == report["cosine"]
    assert model.encode("a b").shape == (tiny.WIDTH,)

    for arguments, message in [
        (["-o", folder], "holds other files"),
        (["-o", tmp_path / "new", "--images", tmp_path], "is a text model"),
    ]:
        assert quantize(folder, *arguments) == 1
        assert message in capsys.readouterr().err


def test_pictures_go_through_the_model_s_own_preprocessing(tmp_path, capsys):
    torch.manual_seed(0)
    config = tf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], num_labels=16)
    network = tf.ResNetForImageClassification(config).eval()
    network.save_pretrained(folder := tmp_path / "float")
    preprocessing = {
        "image_processor_type": "ViTImageProcessor",
        "size": 32,
        "image_std": [0.1] * 3,
    }
    tiny.write(folder / "preprocessor_config.json", preprocessing)
    rng, pictures = np.random.default_rng(0), []
    (tmp_path / "photos/more").mkdir(parents=True)
    for number in range(24):
        picture = Image.fromarray(rng.integers(256, size=(2, 3, 3), dtype="uint8")).resize((50, 40))
        name = ["a.png", "b.JPG", "more/c.png"][number % 3].replace(".", f"{number}.")
        picture.convert("L" if number == 3 else "RGB").save(tmp_path / "photos" / name)
        pictures.append(picture)
    for other in ("._a.png", "notes.txt"):
        (tmp_path / "photos" / other).write_text("not a picture")

    assert quantize(folder, "-o", tmp_path / "out", "--images", tmp_path / "photos") == 0
    assert "on 6 samples, after calibrating on 18" in capsys.readouterr().out
    processor = tf.AutoImageProcessor.from_pretrained(tmp_path / "out")
    x = processor(pictures, return_tensors="pt")["pixel_values"]
    session = InferenceSession(tmp_path / "out/model.onnx", device="cpu")
    (have,) = session.run(["logits"], {"pixel_values": x.numpy()})
    assert tiny.centred_cosine(have, network(x).logits.detach().numpy()).mean() > 0.98

    (tmp_path / "photos/broken.png").write_text("not a picture")
    for more, message in [(["--images", tmp_path / "photos"], "broken.png"), ([], "need samples")]:
        assert quantize(folder, "-o", tmp_path / "other.onnx", *more) == 1
        assert message in capsys.readouterr().err


def test_a_speech_model_gives_its_encoder(tmp_path, capsys):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{part}_{name}": x for part in ("encoder", "decoder") for name, x in sizes.items()}
    config = tf.WhisperConfig(d_model=64, max_source_positions=50, init_std=0.08, **sizes)
    tf.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    tf.WhisperFeatureExtractor(chunk_length=1).save_pretrained(tmp_path)
    assert quantize(tmp_path, "-o", tmp_path / "int8.onnx") == 0
    assert "only its encoder" in capsys.readouterr().err
    (features,) = onnx.load(tmp_path / "int8.onnx").graph.input
    assert [d.dim_param or d.dim_value for d in features.type.tensor_type.shape.dim] == [
        "batch",
        80,
        100,
    ]


def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    tiny.transformer(tmp_path / "float")
    for module in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    assert quantize(tmp_path / "float", "-o", tmp_path / "out") == 1
    assert 'pip install ".[hub]"' in capsys.readouterr().err


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as the hub does for a gated model, and for one that does not exist."""

    def do_GET(self):
        self.send_response(403 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "is_offline", "message"),
    [
        ("someone/gated", False, "is gated. Accept its terms"),
        ("mispelt", False, "neither a folder nor a model"),
        ("someone/model", True, "Check the name, the network"),
        ("./no/such", False, "there is no folder"),
    ],
)
def test_a_model_that_cannot_be_had(tmp_path, capsys, monkeypatch, name, is_offline, message):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        status = quantize(name, "-o", tmp_path / "out")
        server.shutdown()
    assert status == 1 and message in capsys.readouterr().err
