import contextlib
import copy
import http.client
import json
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import uvicorn

from python_tests.services.processes import assert_only_loopback, started
from python_tests.text.tiny import WIDTH, sentences
from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.cli import main
from tvm_int8cuda.services.server.app import Limits, make_app
from tvm_int8cuda.services.server.listening import KEY_VARIABLE

TEXTS = sentences(5)


@contextlib.contextmanager
def running(model, **options):
    listening = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(make_app(model, "tiny", **options), log_config=None))
    thread = threading.Thread(target=server.run, args=([listening],))
    port = listening.getsockname()[1]
    thread.start()
    try:
        yield port
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def port(model):
    with running(model) as port:
        yield port


def ask(port, path, body=None, **headers):
    """The status, and the body as JSON or as text."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        sent = json.dumps(body) if isinstance(body, dict) else body
        link.request("GET" if body is None else "POST", path, sent, headers)
        response = link.getresponse()
        is_json = "json" in response.getheader("content-type", "")
        return response.status, json.load(response) if is_json else response.read().decode()


def client(port, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct).embeddings


def metric(port, name):
    lines = ask(port, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"int8cuda_{name}{{"))


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def held(model):
    """A model whose calls wait for an event, and which fails on the text "fault"."""
    slow, go = copy.copy(model), threading.Event()

    def embed(texts, **options):
        go.wait(120)
        if "fault" in texts:
            raise Int8CudaError("an overflow")
        return model.embed(texts, **options)

    slow.embed = embed
    return slow, go


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8}])
def test_the_openai_client_gets_unit_vectors_and_usage(options, model, port):
    answer = client(port).create(input=TEXTS, model="any", **options)
    want = model.encode(TEXTS, normalize_embeddings=True, truncate_dim=options.get("dimensions"))
    np.testing.assert_allclose([each.embedding for each in answer.data], want, atol=1e-6)
    assert [each.index for each in answer.data] == [0, 1, 2, 3, 4]
    tokens = sum(len(text.replace(" ", "")) + 2 for text in TEXTS)
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == (
        ("tiny", tokens, tokens)
    )


@pytest.mark.parametrize(
    ("options", "field"),
    [
        *(({"input": bad}, "input") for bad in ("", [], ["a", ""], [1, 2], [[1, 2]], ["a", None])),
        *(({"dimensions": bad}, "dimensions") for bad in (0, WIDTH + 1, "8", 1.5)),
        ({"encoding_format": "int8"}, "encoding_format"),
    ],
)
def test_the_openai_client_gets_its_errors(options, field, port):
    with pytest.raises(openai.BadRequestError) as raised:
        client(port).create(**{"input": "a", "model": "any"} | options)
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", field)


def test_embed_follows_text_embeddings_inference(model, port):
    body = {"inputs": TEXTS, "normalize": False, "prompt_name": "query"}
    np.testing.assert_allclose(
        ask(port, "/embed", body)[1], model.encode(TEXTS, "query"), atol=1e-6
    )
    assert np.linalg.norm(ask(port, "/embed", {"inputs": "a"})[1]) == pytest.approx(1)
    long = {"inputs": ["a", "b " * 99]}
    assert ask(port, "/embed", long)[0] == 200
    status, error = ask(port, "/embed", long | {"truncate": False})
    assert (status, error["error"][:24]) == (413, "text 1 is over 48 tokens")
    assert ask(port, "/rerank", {"query": "a", "texts": ["b"]})[0] == 424


def test_rerank_follows_text_embeddings_inference(reranker):
    raw = reranker.score([("q", text) for text in TEXTS], raw_scores=True).values[:, 0]
    with running(reranker) as port:
        body = {"query": "q", "texts": TEXTS}
        ranked = ask(port, "/rerank", body | {"return_text": True})[1]
        unscaled = ask(port, "/rerank", body | {"raw_scores": True})[1]
        assert ask(port, "/embed", {"inputs": "a"})[0] == 424
    order = np.argsort(-raw)
    assert [(each["index"], each["text"]) for each in ranked] == [(i, TEXTS[i]) for i in order]
    assert [each["score"] for each in ranked] == pytest.approx(1 / (1 + np.exp(-raw[order])))
    assert [each["score"] for each in unscaled] == pytest.approx(raw[order])


def test_a_bad_request_never_reaches_the_model(port, caplog):
    calls = metric(port, "call_texts_count")
    malformed = ["", "{", "[]", '{"inputs": "\\ud800"}', b"\xff\xfe\xfd", "[" * 100_000]
    assert [ask(port, "/embed", body)[0] for body in malformed] == [400] * 6
    invalid = [{}, {"inputs": 5}, {"inputs": "secret", "prompt_name": "secret"}]
    answers = [ask(port, "/embed", body) for body in invalid]
    assert [status for status, _ in answers] == [422] * 3
    assert ask(port, "/embed", {"inputs": ["a"] * 2049})[0] == 413
    assert ask(port, "/embed", "", **{"content-length": str(1 << 40)})[0] == 413
    assert (ask(port, "/embed")[0], ask(port, "/other")[0]) == (405, 404)
    with socket.create_connection(("127.0.0.1", port)) as dropped:
        dropped.sendall(b"POST /embed HTTP/1.1\r\nhost: a\r\ncontent-length: 99\r\n\r\n{")
    assert metric(port, "call_texts_count") == calls
    assert "secret" not in str(answers) + caplog.text
    assert 'status="500"' not in ask(port, "/metrics")[1]


def test_a_body_of_unstated_length_has_the_limit_too(model):
    with running(model, limits=Limits(body_bytes=100)) as port:
        assert ask(port, "/embed", iter([b'{"inputs": "', b"a" * 100 + b'"}']))[0] == 413


def test_waiting_requests_share_a_call_and_a_fault_harms_only_its_own(model):
    (slow, go), texts = held(model), sentences(12)
    with running(slow, limits=Limits(queued_texts=12)) as port, ThreadPoolExecutor(12) as pool:
        for last, status in (texts[-1], 200), ("fault", 500):
            go.clear()
            calls, answers = metric(port, "call_texts_count"), []
            for text in (*texts[:-1], last):
                answers.append(pool.submit(ask, port, "/embed", {"inputs": text}))
                until(lambda sent=answers: metric(port, "queued_texts") == len(sent))
            with pytest.raises(openai.RateLimitError):
                client(port).create(input="one more", model="any")
            go.set()
            assert [each.result()[0] for each in answers] == [200] * 11 + [status]
            assert metric(port, "call_texts_count") - calls == 4  # three alone, and then the rest
            want = model.encode(texts[:-1], batch_size=1, normalize_embeddings=True)
            np.testing.assert_allclose([x.result()[1][0] for x in answers[:-1]], want, atol=1e-5)


def test_a_key_guards_all_but_health(model):
    with running(model, key="sesame") as port:
        assert len(client(port, "sesame").create(input="a", model="any").data) == 1
        with pytest.raises(openai.AuthenticationError):
            client(port, "sesam").create(input="a", model="any")
        asked = ask(port, "/embed", {"inputs": "a"}), ask(port, "/metrics"), ask(port, "/health")
        assert [status for status, _ in asked] == [401, 401, 200]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_it_does_not_start_beyond_loopback_without_a_key(host, monkeypatch, capsys):
    monkeypatch.setenv(KEY_VARIABLE, " ")
    assert main(["serve", "no-model-is-read", "--host", host]) == 1
    assert f"needs a key. Set {KEY_VARIABLE}" in capsys.readouterr().err


def test_a_port_in_use_is_named_before_the_model_loads(port, capsys):
    assert main(["serve", "no-model-is-read", "--port", str(port)]) == 1
    assert f"cannot listen on 127.0.0.1, port {port}" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [(), ("--workers", 1)], ids=["alone", "on Ray"])
def test_the_command_serves_and_finishes_what_it_accepted(
    workers, folder, model, only_loopback, tmp_path
):
    command = "serve", folder, "--port", 0, "--device", "cpu", *workers
    with (
        (tmp_path / "log").open("w") as log,
        started(*command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        line = next(line for line in process.stdout if line.startswith("serving on"))
        port = int(line.rpartition(":")[2])
        assert ask(port, "/health")[0] == 200
        assert_only_loopback(process)
        (answer,) = client(port).create(input="secret", model="any").data
        want = model.encode("secret", normalize_embeddings=True)
        np.testing.assert_allclose(answer.embedding, want, atol=1e-6)
        assert ask(port, "/embed", {"inputs": ["a"] * 2049})[0] == 413

        with ThreadPoolExecutor() as pool:
            long = pool.submit(ask, port, "/embed", {"inputs": ["a long text " * 9] * 2048})
            until(lambda: metric(port, "call_texts_count") == 2)
            process.terminate()
            assert (long.result()[0], len(long.result()[1])) == (200, 2048)
        assert process.wait(300) == 0
        assert "secret" not in process.stdout.read() + (tmp_path / "log").read_text()
