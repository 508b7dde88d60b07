"""`quantize` and `verify --against` on the command line, with good and bad files."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers

from python_tests.onnx_builder import Builder
from python_tests.quantizer.float_models import (
    VOCABULARY,
    images,
    residual_network,
    sentences,
    transformer,
)
from tvm_int8cuda.cli import main

LINES = [" ".join(f"w{i}" for i in row if i) for row in sentences(12)["input_ids"]]
TEXT = "--text lines.txt --tokenizer tokenizer.json"
VERIFY = "verify out.onnx --device cpu --inputs text.npz"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In a folder of models and samples. Gives what a command printed, or its error."""
    monkeypatch.chdir(tmp_path)
    onnx.save(transformer(), "text.onnx")
    onnx.save(residual_network(), "image.onnx")
    np.savez("text.npz", **sentences(12))
    Path("lines.txt").write_text("\n".join(LINES))
    tokenizer = Tokenizer(
        models.WordLevel({f"w{i}": i for i in range(VOCABULARY + 9)}, unk_token="w1")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")

    def command(words, status=0):
        got, printed = main(words.split()), capsys.readouterr()
        assert got == status, printed
        return printed.out + printed.err if status else printed.out

    return command


def test_it_says_what_it_measured(run):
    assert "on 16 made-up inputs" in run("quantize text.onnx -o out.onnx")
    assert "on 3 samples, after calibrating on 9" in run(f"quantize text.onnx -o out.onnx {TEXT}")
    from_text, from_arrays = (
        json.loads(run(f"quantize text.onnx -o out.onnx --json {samples}"))
        for samples in (TEXT, "--samples text.npz")
    )
    assert from_text["cosine"] == pytest.approx(from_arrays["cosine"], abs=1e-4)


@pytest.mark.parametrize(
    ("between", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-8"), (" \n\n\t", "utf-8")]
)
def test_text_as_people_save_it(between, encoding, run):
    run(f"quantize text.onnx -o clean.onnx {TEXT}")
    Path("lines.txt").write_bytes((between.join(LINES) + between).encode(encoding))
    run(f"quantize text.onnx -o out.onnx {TEXT}")
    assert onnx.load("out.onnx") == onnx.load("clean.onnx")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("image.onnx", "static scales need samples"),
        ("text.onnx --min-cosine 99", "from 0 to 1"),
        ("text.onnx --text lines.txt", "go together"),
        ("text.onnx --text lines.txt --tokenizer lines.txt", "is not a tokenizer.json"),
        ("text.onnx --text empty.txt --tokenizer tokenizer.json", "the samples are empty"),
        ("text.onnx --text foreign.txt --tokenizer tokenizer.json", "suit this model"),
        (f"image.onnx {TEXT}", "text cannot fill"),
        ("image.onnx --samples text.npz", "lack the input image"),
        ("image.onnx --samples channels_last.npz", "has the shape [4, 8, 8, 3]"),
        ("image.onnx --samples nan.npz", "sample 3 of 'image' holds NaN"),
        ("text.onnx --samples padding.npz", "all padding"),
        ("int8.onnx", "quantized already"),
    ],
)
def test_bad_input(arguments, phrase, run):
    pixels = images(4)["image"]
    np.savez("channels_last.npz", image=np.moveaxis(pixels, 1, 3))
    np.savez("nan.npz", image=pixels * np.float32([1, 1, np.nan, 1])[:, None, None, None])
    np.savez("padding.npz", **{name: 0 * x for name, x in sentences(4).items()})
    Path("empty.txt").write_text("\n\n")
    Path("foreign.txt").write_text(f"w{VOCABULARY + 1}")
    run("quantize text.onnx -o int8.onnx")
    assert phrase in run(f"quantize {arguments} -o out.onnx", status=1)
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize("output", ["text.onnx", "weights", "lines.txt", "tokenizer.json"])
def test_the_output_may_not_replace_what_is_read(output, run):
    onnx.save(transformer(), "text.onnx", save_as_external_data=True, location="weights")
    assert "would replace" in run(f"quantize text.onnx -o {output} {TEXT}", status=1)


def test_against_the_float_model(run):
    run("quantize text.onnx -o out.onnx --samples text.npz")
    text = run(f"{VERIFY} --against text.onnx")
    assert re.search(r"mean cosine to float.*\n(0\.999|1\.000)\d ", text)
    assert "was not checked" not in text
    assert "below 0.999999" in run(f"{VERIFY} --against text.onnx --min-cosine 0.999999", status=1)


@pytest.mark.parametrize("scales", ["token", "static"])
def test_a_ruined_layer_is_found_and_fails(scales, run):
    run(f"quantize text.onnx -o out.onnx --samples text.npz --scales {scales}")
    model = onnx.load("out.onnx")
    (weights,) = (t for t in model.graph.initializer if t.dims == [256, 64])
    weights.raw_data = (numpy_helper.to_array(weights) & -128).tobytes()
    onnx.save(model, "out.onnx")
    run(VERIFY)
    text = run(f"{VERIFY} --against text.onnx", status=1)
    last = [node.name for node in transformer().graph.node if node.op_type == "MatMul"][-1]
    assert re.search(rf"lose most\n[-\d.]+ +{last}\n0\.99", text)
    assert "below 0.98" in text


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--against out.onnx", "is quantized"),
        ("--against image.onnx", "that it was made from"),
        ("--against missing.onnx", "cannot read"),
        ("--min-cosine 0.9", "needs the float model"),
    ],
)
def test_against_the_wrong_file(options, phrase, run):
    run("quantize text.onnx -o out.onnx")
    assert phrase in run(f"{VERIFY} {options}", status=1)


def test_a_name_means_the_same_values_in_a_rotated_file(run):
    onnx.save(transformer(2, loudness=5), "text.onnx")
    assert "rotated" in run("quantize text.onnx -o out.onnx")
    layers = run(f"{VERIFY} --against text.onnx").partition("lose most\n")[2].splitlines()
    assert float(layers[0].split()[0]) > 0.99


def _detector(rounded):
    """Boxes in pixels and scores from 0 to 1, in one output."""
    b = Builder()
    x = b.input(b.normal(4, 16, 8, 8), "image", ["batch"])
    y = b.Sigmoid(b.Reshape(b.Conv(x, b.normal(8, 16, 1, 1, size=0.25)), [0, 8, 64]))
    y = b.Mul(y, np.repeat(np.float32([[640], [1]]), 4, 0))
    return b, b.fake_quantize(y, 2.51, np.uint8(0)) if rounded else y


def _reranker(rounded):
    b = Builder()
    y = b.Add(
        b.MatMul(b.input(b.normal(20, 16), "x", ["batch"]), b.normal(16, 1, size=0.04)), -11.0
    )
    return b, b.fake_quantize(y, 5.5) if rounded else y


@pytest.mark.parametrize("inputs", ["--inputs in.npz", "--shapes batch=2"])
@pytest.mark.parametrize(
    ("build", "phrase"), [(_detector, "4 to 7 of 8"), (_reranker, "rank corr")]
)
def test_ruin_that_the_plain_cosine_hides(build, phrase, inputs, run):
    for name, rounded in ("float.onnx", False), ("ruined.onnx", True):
        b, y = build(rounded)
        b.nodes.append(onnx.helper.make_node("Identity", [y], ["y"]))
        onnx.save(b.model("y"), name)
    np.savez("in.npz", **b.feeds)
    text = run(f"verify ruined.onnx --device cpu {inputs} --against float.onnx", status=1)
    assert phrase in text
    assert "below 0.98" in text


def test_a_file_that_misses_the_bar_is_not_written(run):
    b = Builder()
    x = b.Add(b.input(b.normal(40, 32), "x", ["batch"]), 500.0)  # all that varies is rounded away
    onnx.save(b.model(b.MatMul(x, b.normal(32, 32))), "offset.onnx")
    np.savez("in.npz", **b.feeds)
    command = "quantize offset.onnx -o out.onnx --samples in.npz --scales static"
    assert "nothing was written" in run(command, status=1)
    assert not Path("out.onnx").exists()
    assert "too alike" in run(f"{command} --min-cosine 1e-6")


def test_a_classifier_gets_its_share_of_equal_answers(run):
    np.savez("images.npz", **images(40))
    assert "equal top answers" in run("quantize image.onnx -o out.onnx --samples images.npz")
