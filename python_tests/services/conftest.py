import os

import pytest

from python_tests.text.tiny import older_layout, pooling, transformer
from tvm_int8cuda import TextModel

# Every Python process of a command runs this first. It notes each host, and lets only loopback pass.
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


@pytest.fixture
def only_loopback(monkeypatch, tmp_path):
    (watched := tmp_path / "watched").mkdir()
    (watched / "sitecustomize.py").write_text(WATCH.format(loopback=LOOPBACK))
    monkeypatch.setenv("PYTHONPATH", str(watched), prepend=os.pathsep)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    yield
    hosts = set((watched / "hosts").read_text().split())
    assert hosts and hosts <= LOOPBACK


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Saved, so that a command opens it with no PyTorch. It pools by the first token, not the mean."""
    root = tmp_path_factory.mktemp("embedder")
    source = older_layout(
        root / "float", pooling("cls_token"), overall={"prompts": {"query": "q1 "}}
    )
    TextModel(source, "cpu", min_cosine=0.5).save(root / "tiny")
    return root / "tiny"


@pytest.fixture(scope="session")
def model(folder):
    return TextModel(folder, "cpu")


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    root = tmp_path_factory.mktemp("reranker")
    source = transformer(root, "BertForSequenceClassification", num_labels=1)
    return TextModel(source, "cpu", min_cosine=0.5)
