"""A quantized text model with all that it needs, and the folder that holds one."""

import dataclasses
import json
import shutil
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from ..importer.loading import parse_onnx
from ..support.errors import Int8CudaError
from ..support.files import PathLike
from ..support.names import __version__
from .tokens import Tokenizer

FORMAT = 1
SETTINGS_FILE, _MODEL_FILE, _TOKENIZER_FILE = _FILES = (
    "text_model.json",
    "model.onnx",
    "tokenizer.json",
)


@dataclass(frozen=True)
class Settings:
    """Users' folders store these names and defaults."""

    name: str
    max_seq_length: int
    positions: int | None  # the most tokens that the network can take
    pad_id: int
    cuts_left: bool
    has_types: bool  # whether the tokenizer's type ids go to the network
    dimension: int = 0  # of a vector, or how many scores a pair gets
    activation: str | None = None  # of a cross-encoder's scores; None for an embedding model
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    similarity: str = "cosine"
    accuracy: dict[str, Any] = field(default_factory=dict)

    def tokenizer(self, definition: str) -> Tokenizer:
        return Tokenizer(
            definition, self.max_seq_length, self.pad_id, self.cuts_left, self.has_types
        )


@dataclass(frozen=True)
class Parts:
    model: onnx.ModelProto
    tokenizer: str  # as in tokenizer.json
    settings: Settings

    def files(self) -> dict[str, bytes]:
        settings = {"format": FORMAT, "made_by": __version__, **dataclasses.asdict(self.settings)}
        return {
            _MODEL_FILE: self.model.SerializeToString(),
            _TOKENIZER_FILE: self.tokenizer.encode(),
            SETTINGS_FILE: json.dumps(settings, indent=2).encode(),
        }


def read_parts(folder: Path | zipfile.Path) -> Parts:
    try:
        stored = json.loads((folder / SETTINGS_FILE).read_bytes())
        if stored["format"] > FORMAT:
            raise Int8CudaError(
                f"{folder} has format {stored['format']}, from a later release. Upgrade tvm-int8cuda."
            )
        settings = Settings(**{k: x for k, x in stored.items() if k not in ("format", "made_by")})
        tokenizer = (folder / _TOKENIZER_FILE).read_bytes().decode("utf-8-sig")
        json.loads(tokenizer)
        model = parse_onnx((folder / _MODEL_FILE).read_bytes(), str(folder / _MODEL_FILE))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Int8CudaError(f"{folder} is damaged: {error}. Save the model again.") from error
    return Parts(model, tokenizer, settings)


def check_folder(folder: PathLike) -> None:
    """Only a folder that holds nothing, or nothing but a saved model, may be replaced."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise Int8CudaError(f"cannot save to {folder}: it is a file. Give a folder's name.")
    names = {each.name for each in path.iterdir()} if path.exists() else set()
    if names and (SETTINGS_FILE not in names or not names <= set(_FILES)):
        raise Int8CudaError(f"cannot save to {folder}: it holds other files. Give a new folder.")


def write_parts(parts: Parts, folder: PathLike) -> None:
    """The folder appears whole, or not at all."""
    check_folder(folder)
    target = Path(folder).resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            for name, contents in parts.files().items():
                (new / name).write_bytes(contents)
            if target.exists():
                shutil.copymode(target, new)
                target.rename(old)
            try:
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise Int8CudaError(
            f"cannot save to {folder}: {error.strerror}. Free some space, or save elsewhere."
        ) from error
