"""What a user installs."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import tvm_int8cuda
from tvm_int8cuda.importer.operator import CONVERTERS
from tvm_int8cuda.support.tvm_version import FFI_VERSION

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_source_file_and_the_right_pins(tmp_path):
    shutil.copytree(
        ROOT / "tvm_int8cuda",
        tmp_path / "tvm_int8cuda",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    sources = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel"], cwd=tmp_path, check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert sources - set(wheel.namelist()) == set()
        metadata = wheel.read(
            f"tvm_int8cuda-{tvm_int8cuda.__version__}.dist-info/METADATA"
        ).decode()
    assert f"apache-tvm-ffi=={FFI_VERSION}" in metadata


def test_the_docs_name_every_operator_and_public_name():
    operators, api = ((ROOT / "docs" / page).read_text() for page in ("operators.md", "python.md"))
    assert {name for _, name in CONVERTERS} - set(
        operators.replace(",", " ").replace(".", " ").split()
    ) == set()
    assert [name for name in tvm_int8cuda.__all__ if f"`{name}" not in api] == []
    assert all(hasattr(tvm_int8cuda, name) for name in tvm_int8cuda.__all__)
