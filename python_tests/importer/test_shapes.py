import pytest

from tvm_int8cuda.importer.shapes import parse_shapes

TWO = {"input_ids": (8, 128), "a/b:0": (8, 128)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("input_ids:8x128,a/b:0:8x128", TWO),
        (" input_ids: 8 x 128 , 'a/b:0' : 8X128 ", TWO),
        ("input_ids:[8,128] a/b:0:[8, 128]", TWO),
        ('input_ids=(8,128); "a/b:0"=8\u00d7128,', TWO),
        ("batch=8,seq=128", {"batch": (8,), "seq": (128,)}),
        ("batch size = 8  längd=128", {"batch size": (8,), "längd": (128,)}),
        ({"batch": 8, "x": [1, 2]}, {"batch": (8,), "x": (1, 2)}),
    ],
)
def test_spellings(text, expected):
    assert parse_shapes(text) == expected
