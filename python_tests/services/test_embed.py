import subprocess
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from python_tests.services.processes import assert_only_loopback, family, started, wait_for
from python_tests.text.tiny import sentences
from tvm_int8cuda.cli import main
from tvm_int8cuda.services.corpus import formats


def corpus_in(folder, count):
    texts = [None, "", "too long " * 200, *sentences(count - 3)]
    rows = pa.table({"id": range(count), "body": texts})
    folder.mkdir()
    for i in range(4):
        pq.write_table(rows.slice(count // 4 * i, count // 4), folder / f"{i}.parquet")
    return texts


def check(output, texts, model, tolerance=1e-5):
    got = pq.read_table(output).to_pydict()
    assert list(got) == ["id", "body", "embedding"]
    assert (got["id"], got["body"]) == (list(range(len(texts))), texts)
    assert got["embedding"][0] is None
    errors = np.abs(got["embedding"][1:] - model.encode(texts[1:])).max(1)
    # At another padded length a sum may round the other way, which moves a vector by a step.
    assert np.median(errors) < tolerance
    assert errors.max() < 0.1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_row_is_written_in_order(device, folder, model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(formats, "ROWS", 7)
    monkeypatch.chdir(tmp_path)
    texts = corpus_in(tmp_path / "corpus", 80)
    command = ["embed", str(folder), "corpus", "-o", "o.parquet", "--column", "body"]
    assert main([*command, "--device", device]) == 0
    check("o.parquet", texts, model, 1e-5 if device == "cpu" else 0.05)
    printed = capsys.readouterr()
    assert "wrote 80 rows to o.parquet; 1 texts were cut to 48 tokens" in printed.out
    assert "80/80" in printed.err


@pytest.mark.parametrize("contents", ["id,text\n", "id,text\n1,\n"])
def test_a_corpus_with_no_text_still_gets_its_columns(contents, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.csv").write_text(contents)
    assert main(["embed", str(folder), "c.csv", "-o", "o.parquet", "--device", "cpu"]) == 0
    assert pq.read_table("o.parquet")["embedding"].to_pylist() == [None] * contents.count("1")


def test_a_stopped_run_leaves_the_earlier_output(folder, tmp_path):
    (tmp_path / "c.txt").write_text("some words\n" * 300_000)
    (output := tmp_path / "o.parquet").write_text("earlier")
    command = "embed", folder, tmp_path / "c.txt", "-o", output, "--device", "cpu"
    with started(*command, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: any(tmp_path.glob(".*.tmp")), process)
        process.terminate()
        assert process.wait(300) == 130
    assert output.read_text() == "earlier"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["c.txt", "o.parquet"]


def test_on_ray_every_row_is_written_once_though_a_worker_is_killed(
    folder, model, tmp_path, only_loopback
):
    texts, output = corpus_in(tmp_path / "corpus", 2400), tmp_path / "o.parquet"
    options = "--column", "body", "--device", "cpu", "--workers", 1
    with started("embed", folder, tmp_path / "corpus", "-o", output, *options) as process:

        def working():
            titles = family(process, lambda each: "".join(each.cmdline()))
            return [p for p, title in titles.items() if "Embedder" in title and ".submit" in title]

        def stopped_midway():
            """The worker only crawls, so rows are written long before it could finish."""
            worker.suspend()
            time.sleep(0.5)
            written = sum(each.stat().st_size for each in tmp_path.glob(".*.tmp"))
            return bool(written > 1000 and working()) or worker.resume()

        (worker,) = wait_for(working, process)
        wait_for(stopped_midway, process)
        assert_only_loopback(process)
        worker.kill()
        assert process.wait(600) == 0
    check(output, texts, model)
