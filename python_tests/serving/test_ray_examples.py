"""The examples, started as their users start them. Their Ray keeps to loopback."""

import contextlib
import http.client
import json
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from python_tests.onnx_builder import encoder
from tvm_int8cuda.driver.verify import onnxruntime_session
from tvm_int8cuda.support.gpu import devices

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = [f"w{i}" for i in range(50)]
MODEL = encoder(layers=1)[0]
MODEL.doc_string = "." * 200_000  # Ray sends large arguments another way, and real models are large


# Every Python process of an example runs this first. It notes each host, and lets only loopback pass.
WATCH = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo" and arguments[0]:
        host = arguments[0]
    else:
        return
    with open(os.path.join(os.path.dirname(__file__), "hosts"), "a") as hosts:
        print(host, file=hosts)
    if host not in {loopback}:
        raise OSError("not loopback")

sys.addaudithook(watch)
"""
LOOPBACK = {"127.0.0.1", "::1", "localhost"}


@pytest.fixture(autouse=True)
def no_other_host_is_contacted(monkeypatch, tmp_path):
    (watched := tmp_path / "watched").mkdir()
    (watched / "sitecustomize.py").write_text(WATCH.format(loopback=LOOPBACK))
    monkeypatch.setenv("PYTHONPATH", str(watched), prepend=os.pathsep)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    yield
    hosts = set((watched / "hosts").read_text().split())
    assert hosts and hosts <= LOOPBACK


@pytest.fixture
def options(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    onnx.save(MODEL, tmp_path / "m.onnx")
    files = ["--model", tmp_path / "m.onnx", "--tokenizer", tmp_path / "tokenizer.json"]
    return [*files, "--batch", "4", "--tokens", "64", "--device", "cuda" if devices() else "cpu"]


def sentences(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(count)]


def assert_embeds(texts, vectors):
    session = onnxruntime_session(MODEL)
    for text, vector in zip(texts, vectors, strict=True):
        ids = np.array([[1, *map(WORDS.index, (text or "").split())]])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        wanted = session.run(None, feed)[0].sum((0, 1))
        assert wanted @ vector / np.linalg.norm(wanted) > 0.99


@contextlib.contextmanager
def started(example, *arguments):
    process = psutil.Popen([sys.executable, EXAMPLES / example, *arguments])
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not (answer := condition()):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return answer


def family(process, ask):
    """What `ask` says of the process and of each of its descendants that is still there."""
    answers = {}
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            answers[each] = ask(each)
    return answers


def assert_only_loopback(process):
    sockets = [s for each in family(process, psutil.Process.net_connections).values() for s in each]
    hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert {"127.0.0.1"} <= hosts <= LOOPBACK


def test_every_row_is_embedded_once_though_a_worker_is_killed(options, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    corpus, output, texts = tmp_path / "corpus", tmp_path / "out", [None, "", *sentences(1918)]
    rows = pa.table({"id": range(len(texts)), "text": texts})
    corpus.mkdir()
    for i in range(4):
        pq.write_table(rows.slice(480 * i, 480), corpus / f"{i}.parquet")

    with started("embed_parquet.py", corpus, output, *options) as process:

        def working():
            titles = family(process, lambda each: "".join(each.cmdline()))
            return [
                p for p, title in titles.items() if "AddEmbeddings" in title and ".submit" in title
            ]

        def stopped_midway():
            """The worker only crawls, so rows are written long before it could finish."""
            worker.suspend()
            time.sleep(0.5)
            return bool(any(output.glob("*.parquet")) and working()) or worker.resume()

        (worker,) = wait_for(working, process)
        wait_for(stopped_midway, process)
        assert_only_loopback(process)
        worker.kill()
        assert process.wait(300) == 0
    got = pq.read_table(output).sort_by("id").to_pydict()
    assert (got["id"], got["text"]) == (list(range(len(texts))), texts)
    assert_embeds(texts, got["embedding"])


def test_the_service_refuses_bad_requests_and_keeps_serving(options):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def ask(body, method="POST"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as link:
            link.request(method, "/", body)
            response = link.getresponse()
            return response.status, response.read()

    def is_up():
        with contextlib.suppress(ConnectionError):
            return ask('{"text": ""}')[0] == 200

    bad = ["", "{", "[]", '{"txt": "w2"}', '{"text": 5}', '{"text": "\\ud800"}', b"\xff\xfe\xfd"]
    texts = sentences(len(bad))
    good = [json.dumps({"text": text}) for text in texts]
    with started("serve_embeddings.py", "--port", str(port), *options) as process:
        wait_for(is_up, process)
        assert_only_loopback(process)
        assert ask("", "GET")[0] == 405
        assert ask(json.dumps({"text": "w2 " * 350_000}))[0] == 413
        assert ask(json.dumps({"text": "w2 " * 1000}))[0] == 200
        mixed = [body for pair in zip(bad, good, strict=True) for body in pair]
        answers = list(ThreadPoolExecutor(8).map(ask, mixed))
        assert [status for status, _ in answers] == [400, 200] * len(bad)
        assert_embeds(texts, [json.loads(body)["embedding"] for _, body in answers[1::2]])
        process.terminate()
        assert process.wait(60) == 0
