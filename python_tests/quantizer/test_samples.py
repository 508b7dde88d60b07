"""Samples as people have them: any batch axis, either kind of mask, and files of text."""

import json
import os
import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto
from tokenizers import Tokenizer, models, pre_tokenizers

from python_tests.onnx_builder import Builder
from tvm_int8cuda import Int8CudaError, quantize
from tvm_int8cuda.quantizer import quantize_model
from tvm_int8cuda.quantizer.prepare import read_float_model
from tvm_int8cuda.quantizer.samples import Feeder
from tvm_int8cuda.quantizer.samples.lines import read_texts

POSITIONS = 20


def encoder(turned=False, padding=0, causal=False, batch="a", length="b", mask="attention_mask"):
    """One attention over a table of positions. If `turned`, its tokens are sequence-first."""
    b = Builder(opset=17)
    ones, sizes = np.ones((1, 1), "int64"), (batch, length)
    ids = b.input(ones, "input_ids", sizes[::-1] if turned else sizes)
    hidden = b.Cast(b.Equal(b.input(ones, mask, sizes), padding), to=TensorProto.FLOAT)
    ids = b.Transpose(ids) if turned else ids
    places = b.Range(0, b.Gather(b.Shape(ids), 1), 1)
    x = b.Add(b.Gather(b.normal(40, 32), ids), b.Gather(b.normal(POSITIONS, 32), places))
    x = b.Add(x, b.Gather(b.normal(2, 32), b.input(ones, "token_type_ids", sizes)))
    scores = b.MatMul(b.MatMul(x, b.normal(32, 32, size=0.02)), b.Transpose(x, perm=[0, 2, 1]))
    scores = b.Add(scores, b.Mul(b.Unsqueeze(hidden, [1]), -1e4))
    if causal:
        later = b.Cast(b.Greater(places, b.Unsqueeze(places, [1])), to=TensorProto.FLOAT)
        scores = b.Add(scores, b.Mul(later, -1e4))
    y = b.Add(x, b.MatMul(b.MatMul(b.Softmax(scores), x), b.normal(32, 32, size=0.2)))
    return b.model(b.Transpose(y, perm=[1, 0, 2]) if turned else y)


def read(model, *args, **options):
    return list(Feeder(read_float_model(model)).read(*args, **options))


@pytest.mark.parametrize("count", [9, 12])  # with 12, the arrays are square
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("turned", [False, True])
def test_the_batch_axis_and_the_mask_are_found(turned, padding, causal, count, tmp_path):
    rng = np.random.default_rng(0)
    ids, real = rng.integers(2, 40, (count, 12)), np.arange(12) < rng.integers(5, 13, (count, 1))
    arrays = {"input_ids": ids.T if turned else ids, "flags": real != padding}
    np.savez(tmp_path / "in.npz", **arrays, token_type_ids=np.tile(np.arange(12) > 3, (count, 1)))
    samples = read(encoder(turned, padding, causal, mask="flags"), tmp_path / "in.npz")
    np.testing.assert_array_equal([each["input_ids"].ravel() for each in samples], ids)
    np.testing.assert_array_equal([each.real.ravel() for each in samples], real)


def running_sum(*declared):
    b = Builder()
    x = b.input(b.normal(1, 1, 8), "x", declared)
    return b.model(b.CumSum(b.MatMul(x, b.normal(8, 8)), 0))


@pytest.mark.parametrize(
    ("declared", "given", "count", "shape"),
    [
        (("batch", "n"), (20, 1), 1, (20, 1)),
        (("batch", "n"), (20, 6), 6, (20, 1)),
        (("time", 1), (20, 6), 6, (20, 1)),
        (("time", 2), (20, 5), 3, (20, 2)),
        ((20, "n"), (20, 6), 6, (20, 1)),
        ((20, 1), (60, 1), 3, (20, 1)),
        (("time", "n"), (11, 20, 1), 11, (20, 1)),
    ],
)
@pytest.mark.parametrize("as_file", [False, True])
def test_a_sequence_is_never_cut(declared, given, count, shape, as_file, tmp_path):
    arrays = {"x": Builder().normal(*given, 8)}
    np.savez(tmp_path / "in.npz", **arrays)
    samples = read(running_sum(*declared), tmp_path / "in.npz" if as_file else arrays)
    assert [each["x"].shape for each in samples] == [(*shape, 8)] * count


@pytest.mark.parametrize("count", [5, 9, 17])
def test_a_fixed_batch_is_filled_and_measured_by_sample(count, tmp_path):
    b = Builder()
    model = b.model(b.MatMul(b.input(b.normal(4, 32), "x"), b.normal(32, 32)))
    np.savez(tmp_path / "in.npz", x=b.normal(count, 32))
    assert [each.count for each in read(model, tmp_path / "in.npz")] == [4] * -(-count // 4)


@pytest.fixture
def tokenizer(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(40)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = {"type": "BertProcessing", "cls": ["w1", 1], "sep": ["w2", 2]}
    settings = json.loads(words.to_str()) | {"post_processor": ends}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    return tmp_path / "tokenizer.json"


@pytest.fixture
def written(tmp_path):
    def write(text, name="lines.txt"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("length", ["b", 9])
def test_pairs(turned, padding, length, tokenizer, written):
    model = encoder(turned, padding, length=length)
    (sample,) = read(model, pairs=written("w5 w6\tw7\n"), tokenizer=tokenizer)
    assert sample["input_ids"].shape[turned] == 1
    assert sample["input_ids"].ravel()[:6].tolist() == [1, 5, 6, 2, 7, 2]
    assert sample["token_type_ids"].ravel()[:6].tolist() == [0, 0, 0, 0, 1, 1]
    assert (sample["attention_mask"] != padding).sum() == sample.real.sum() == 6


def test_texts_are_cut_at_the_models_limit_and_counted(tokenizer, written):
    text = written("\n".join(" ".join(f"w{3 + i}" for i in range(n)) for n in (4, 18, 19, 7, 30)))
    samples = read(encoder(), text=text, tokenizer=tokenizer)
    assert [each["input_ids"].size for each in samples] == [6, POSITIONS, POSITIONS, 9, POSITIONS]
    assert all(each["input_ids"][0, -1] == 2 for each in samples)
    model, report = quantize_model(encoder(), text=text, tokenizer=tokenizer)
    assert report["texts_cut"] == 2
    assert f"cut at {POSITIONS} tokens: 2" in model.doc_string


def test_a_pipe_loses_nothing(tokenizer, written):
    rows = np.random.default_rng(0).integers(3, 40, (30, 8))
    text = "".join(" ".join(f"w{i}" for i in row) + "\n" for row in rows)
    reader, writer = os.pipe()
    os.write(writer, text.encode())
    os.close(writer)
    piped = quantize(encoder(), text=f"/dev/fd/{reader}", tokenizer=tokenizer)
    os.close(reader)
    assert piped == quantize(encoder(), text=written(text), tokenizer=tokenizer)


def test_a_huge_line_takes_little_memory(written):
    path = written("word " * 10**6 + "\t" + "more " * 10**6 + "\nlast\tpair")
    tracemalloc.start()
    (query, document), last = read_texts(path, pairs=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (query[:9], document[:9], last) == ("word word", "more more", ("last", "pair"))
    assert peak < 2**20


@pytest.mark.parametrize(
    ("text", "name", "pairs", "phrase"),
    [
        ('{"text": "a b"}\n{"text": "c"}\n', "lines.txt", False, "looks like JSONL"),
        ('id,text\n1,"a, b"\n2,c\n', "lines.txt", False, "looks like CSV"),
        ("id,the text\n1,a b\n2,c\n", "lines.txt", False, "looks like CSV"),
        ("a b,1\nc,0\n", "LINES.CSV", False, "looks like CSV"),
        ("a b\t1\nc\t0\n", "lines.txt", False, "looks like TSV.*pairs"),
        ("a,b\nc,d\n", "pairs.csv", True, "looks like CSV"),
        ("a\tb\nc\n", "pairs.tsv", True, "pair 2 .* a tab"),
        ("a b\nc\n".encode("utf-16"), "lines.txt", False, "not UTF-8"),
        ("a b\nc\n".encode("utf-16-le"), "lines.txt", False, "not UTF-8"),
    ],
)
def test_files_that_are_not_plain_text(text, name, pairs, phrase, written):
    with pytest.raises(Int8CudaError, match=phrase):
        list(read_texts(written(text, name), pairs))


def test_prose_with_commas_and_braces_is_plain_text(written):
    lines = ["Well, no", "Yes, please", "{x} is a set, too", "a\tb, c"]
    assert len(list(read_texts(written("\n".join(lines))))) == 4


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("turned", [False, True])
def test_made_up_inputs_are_whole_sequences(turned, padding):
    samples = Feeder(read_float_model(encoder(turned, padding))).made_up()
    assert len(samples) >= 8
    assert all(each["input_ids"].shape[turned] == 1 and each.real.all() for each in samples)
    assert max(each["input_ids"].size for each in samples) > 4
