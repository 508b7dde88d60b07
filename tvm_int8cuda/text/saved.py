"""A quantized text model with all that it needs, and the folder that holds one."""

import dataclasses
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from ..hub.folders import MODEL_FILE, serialized
from ..importer.loading import parse_onnx
from ..support.errors import Int8CudaError
from ..support.names import __version__
from .tokens import Tokenizer

FORMAT = 1
SETTINGS_FILE, _TOKENIZER_FILE = "text_model.json", "tokenizer.json"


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
            MODEL_FILE: serialized(self.model),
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
        model = parse_onnx((folder / MODEL_FILE).read_bytes(), str(folder / MODEL_FILE))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Int8CudaError(f"{folder} is damaged: {error}. Save the model again.") from error
    return Parts(model, tokenizer, settings)
