"""The file of tuning records."""

import pytest

from tvm_int8cuda import Int8CudaError
from tvm_int8cuda.backends.registry import BACKENDS
from tvm_int8cuda.problems import Epilogue, Gemm
from tvm_int8cuda.strategy.records import read
from tvm_int8cuda.strategy.selection import Strategy
from tvm_int8cuda.support.gpu import Gpu

# Format 1, as users have it on disk. It must keep applying.
LINE = (
    '{"version": 1, "problem": {"is": "Gemm", "constant_b": true, "epilogue": {"is": "Epilogue", '
    '"out_dtype": "int8", "steps": ["gelu"]}, "m": 96, "n": 64, "k": 768}, "arch": "sm_90", '
    '"device": "NVIDIA H100", "backend": "dp4a", "config": {"kind": "dp4a", "threads": 16, '
    '"repeats": 8, "tile_k": 16}, "status": "ok", "microseconds": 3.5, "detail": ""}\n'
)
PROBLEM = Gemm(96, 64, 768, constant_b=True, epilogue=Epilogue("int8", steps=("gelu",)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


@pytest.mark.filterwarnings("ignore:.*another GPU")
def test_format_1_applies(path):
    path.write_text(LINE)
    (variant,) = Strategy(Gpu(90), records=path).choose(PROBLEM).variants
    assert str(variant.config) == "dp4a threads=16 repeats=8 tile_k=16"


def test_records_for_another_gpu_are_ignored_with_a_warning(path):
    path.write_text(LINE)
    with pytest.warns(UserWarning, match=r"another GPU, NVIDIA H100 \(sm_90\); they are ignored"):
        assert Strategy(Gpu(80), records=path).choose(PROBLEM).backend.name == "cutlass"


def test_a_line_may_be_torn_anywhere_even_before_another_file(path):
    for cut in range(len(LINE) - 1):
        path.write_text(LINE + LINE[:cut])
        assert len(read(path)) == 1
        path.write_text(LINE + LINE[:cut] + LINE)
        assert len(read(path)) == 2


def test_what_editors_do_to_a_file_is_harmless(path):
    path.write_bytes(2 * f"\ufeff{LINE}\n".replace("\n", " \r\n").encode())
    assert len(read(path)) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINE.replace('"version": 1', '"version": 2'), "Upgrade"),
        (LINE + "[1]", "line 2"),
        (LINE.strip() + ",", "line 1"),
        (LINE.replace("3.5", "null"), "line 1"),
    ],
)
def test_other_contents_are_refused(text, message, path):
    path.write_text(text)
    with pytest.raises(Int8CudaError, match=message):
        read(path)


def chosen(path, line):
    path.write_text(line)
    strategy = Strategy(Gpu(90), records=path)
    (variant,) = strategy.choose(PROBLEM).variants
    strategy.warn_if_records_are_unused()
    return variant


DP4A = '"dp4a", "config": {"kind": "dp4a", "threads": 16, "repeats": 8, "tile_k": 16}'
WGMMA = '"cutlass", "config": {"kind": "wgmma", "tile_m": 64, "tile_n": 32, "stages": 2}'


@pytest.mark.filterwarnings("ignore:.*another GPU")
def test_a_valid_config_applies_with_defaults_though_it_is_no_guess(path):
    variant = chosen(path, LINE.replace(DP4A, WGMMA))
    assert (variant.origin, variant.config.stages) == ("tuning records", 2)
    assert variant.config not in BACKENDS["cutlass"].configs(PROBLEM, Gpu(90), PROBLEM)


@pytest.mark.filterwarnings("ignore:.*another GPU")
@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"stages": 2', '"stages": 99', "shared memory"),
        ('"stages": 2', '"stages": "2);"', "its stages cannot be"),
        ('"stages"', '"floors"', "its fields are not"),
        ('"wgmma"', '"magic"', "no config of the kind"),
        ('"cutlass"', '"cublas"', "cublas has no wgmma"),
        ('"cutlass"', '"magic"', "no backend"),
    ],
)
def test_an_invalid_config_is_ignored_with_a_warning(old, new, fault, path):
    with pytest.warns(UserWarning, match=f"is ignored: .*{fault}"):
        assert chosen(path, LINE.replace(DP4A, WGMMA.replace(old, new))).origin == "estimate"


@pytest.mark.filterwarnings("ignore:.*another GPU")
def test_a_file_that_matches_nothing_gets_a_warning(path):
    with pytest.warns(UserWarning, match="no record for any problem"):
        chosen(path, LINE.replace('"m": 96', '"m": 97'))
