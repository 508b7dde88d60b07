"""Writing a quantized model's folder, so that it appears whole and never costs a user's files."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx

from ..support.errors import Int8CudaError
from ..support.files import PathLike

MODEL_FILE = "model.onnx"
_LIST_FILE = ".tvm-int8cuda.json"  # names the files that we wrote


def check_folder(folder: PathLike) -> None:
    """Only a folder that holds nothing but what we wrote may be replaced."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise Int8CudaError(f"cannot save to {folder}: it is a file. Give a folder's name.")
    try:
        ours = {_LIST_FILE, *json.loads((path / _LIST_FILE).read_bytes())}
    except (OSError, ValueError, TypeError):
        ours = set()
    if path.exists() and not {each.name for each in path.iterdir()} <= ours:
        raise Int8CudaError(f"cannot save to {folder}: it holds other files. Give a new folder.")


def serialized(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except Exception as error:  # protobuf's differs by version
        raise Int8CudaError(
            "the int8 model is over 2 GiB, which a folder cannot hold. Export it to ONNX yourself, "
            "and quantize that file."
        ) from error


def write_folder(folder: PathLike, files: Mapping[str, bytes]) -> None:
    check_folder(folder)
    target = Path(folder).resolve()
    if Path.cwd() == target:
        raise Int8CudaError("cannot replace the current folder. Give a new folder's name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            for name, contents in {**files, _LIST_FILE: json.dumps([*files]).encode()}.items():
                (new / name).write_bytes(contents)
            try:
                if target.exists():
                    shutil.copymode(target, new)
                    target.rename(old)
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise Int8CudaError(
            f"cannot save to {folder}: {error.strerror}. Free some space, or save elsewhere."
        ) from error
