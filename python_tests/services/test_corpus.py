"""Reading a corpus, as people and their programs save one."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.services.corpus import formats
from tvm_int8cuda.services.corpus.reading import Corpus

CLEAN = 'id,text\n007,"café, ""ok"""\n2,\n3,NA\n'
ROWS = [{"id": "007", "text": 'café, "ok"'}, {"id": "2", "text": None}, {"id": "3", "text": "NA"}]


def rows_of(path, column="text"):
    corpus = Corpus(path, column, path.parent / "out.parquet")
    rows = [row for table in corpus.tables() for row in table.to_pylist()]
    assert len(rows) == corpus.rows
    return rows


def saved(folder, name, contents):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return folder / name


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("7,", "7, ").replace("3,", "3, "),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        'id\ttext\r\n007\t"café, ""ok"""\r\n2\t\r\n3\tNA\r\n'.encode("utf-16"),
        'sep=;\nid;text\n007;"café, ""ok"""\n2;\n3;NA\n',
        "A title,\n,\n" + CLEAN + ",\n\n",
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("id,text", "id, TEXT "),
        CLEAN.replace("2,\n", "2\n\n"),
    ],
)
def test_a_spreadsheet_s_file_reads_as_the_clean_one(contents, tmp_path):
    assert rows_of(saved(tmp_path, "Corpus.CSV", contents)) == ROWS


def test_one_column_may_hold_any_delimiter(tmp_path):
    path = saved(tmp_path, "c.csv", 'text\na, b\nc; d\n"e,\n""f"""\n')
    assert [row["text"] for row in rows_of(path)] == ["a, b", "c; d", 'e,\n"f"']


def test_lines_end_only_at_line_ends_even_across_reads(tmp_path):
    long = "a" * ((1 << 20) - 1)
    path = saved(tmp_path, "c.txt", f"{long}\r\n\r\n \r\nb\u2028c\x0cd\r\ne")
    assert [row["text"] for row in rows_of(path)] == [long, "b\u2028c\x0cd", "e"]


def test_a_folder_gives_every_file_s_columns_in_the_order_of_their_names(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "ROWS", 1)
    (folder := tmp_path / "corpus").mkdir()
    lines = [{"n": 1}, {"text": "2020-01-01", "n": 2.5, "tags": ["x"]}]
    saved(folder, "a.jsonl", "\n\n".join(map(json.dumps, lines)))
    pq.write_table(pa.table({"Text": pa.array(["b"], pa.large_string())}), folder / "b.parquet")
    saved(folder, "c.txt", "c\n")
    saved(folder, "_SUCCESS", "")
    assert [(row["text"], row["n"], row["tags"]) for row in rows_of(folder)] == [
        (None, 1, None),
        ("2020-01-01", 2.5, ["x"]),
        ("b", None, None),
        ("c", None, None),
    ]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("c.csv", "id;body\n1;text\n", "no column 'text'.*'id', 'body'"),
        ("c.jsonl", '{"body": "a"}', "no column 'text'.*'body'"),
        ("c.csv", "", "no column 'text'.*none"),
        ("c.csv", CLEAN.encode("cp1252"), "not UTF-8.*CSV UTF-8"),
        ("c.csv", "id,text\n1,a\n2,b, c\n", "line 3 .*3 cells"),
        ("c.csv", 'id,text\n1,"a\n2,b\n', "line 3 .*end of data"),
        ("c.csv", "id,id,text\n1,2,a\n", "two columns named 'id'"),
        ("c.csv", "text,embedding\na,b\n", "'embedding' already"),
        ("c.jsonl", '{"text": "a"}\n{"text"', "line 2"),
        ("c.jsonl", '{"text": 5}', "holds int64"),
        ("c.jsonl", '{"text": "a", "n": 1}\n{"text": "b", "n": "x"}', "one type throughout"),
        ("c.jsonl", '{"text": "\\ud800"}', "surrogates"),
        ("c.parquet", "PAR1", "cannot read"),
        ("c.xlsx", "", "does not say its format"),
        ("out.parquet", "", "would replace"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(name, contents, message, tmp_path):
    with pytest.raises(Int8CudaError, match=message):
        rows_of(saved(tmp_path, name, contents))
