"""Image and audio models of transformers and timm, and pictures through their own preprocessing."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..problems import Arrays
from ..support.errors import Int8CudaError
from ..support.files import PathLike
from ..support.tracing import log
from .export import export, failing_as, load_pretrained
from .extras import require
from .repository import Repository

MOST_IMAGES = 256
_SETTINGS_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
_AXES = {"pixel_values": ("batch", "channels", "height", "width")}
_INPUTS = ("pixel_values", "input_values", "input_features")


def _is_timm(repository: Repository) -> bool:
    return "pretrained_cfg" in repository.settings("config.json")


def _preprocessing(repository: Repository) -> dict[str, Any]:
    joined = repository.settings("processor_config.json")
    nested = joined.get("image_processor") or joined.get("feature_extractor")
    return nested or repository.settings("preprocessor_config.json")


def is_media_model(repository: Repository) -> bool:
    if repository.path("modules.json").exists():
        return False
    return _is_timm(repository) or bool(_preprocessing(repository))


def settings_files(repository: Repository) -> dict[str, bytes]:
    """What a program needs beside the model: its labels, and its preprocessing."""
    files = map(repository.path, _SETTINGS_FILES)
    return {file.name: file.read_bytes() for file in files if file.exists()}


class Preprocessor:
    def __init__(self, repository: Repository) -> None:
        job = "a model of pictures or sound"
        transformers = require("transformers", job, "hub")
        if _is_timm(repository):
            require("timm", "a model of timm", "timm")
        self.name, self.is_audio = repository.name, "sampling_rate" in _preprocessing(repository)
        self._pillow = None if self.is_audio else require("PIL.Image", job, "hub")
        with failing_as(
            f"read the preprocessing of {self.name}", "Check that transformers reads it."
        ):
            loader = (
                transformers.AutoFeatureExtractor
                if self.is_audio
                else transformers.AutoImageProcessor
            )
            self._processor = loader.from_pretrained(repository.folder, trust_remote_code=False)

    def __call__(self, items: list[Any]) -> Arrays:
        """Masks are left out, as nothing is padded."""
        rate = {"sampling_rate": self._processor.sampling_rate} if self.is_audio else {}
        with failing_as(f"preprocess for {self.name}", "Give arrays with --samples."):
            made = self._processor(items, return_tensors="pt", **rate)
        return {name: np.asarray(made[name], "float32") for name in _INPUTS if name in made}

    def noise(self) -> list[Arrays]:
        """Two batches to export with. They differ in every size that the preprocessing leaves free."""
        rng = np.random.default_rng(0)
        if self._pillow is None:
            rate = self._processor.sampling_rate
            sounds = (
                [rng.standard_normal(n, "float32") / 10] * k for k, n in [(2, rate), (3, 2 * rate)]
            )
            return list(map(self, sounds))
        sizes = [(2, (256, 320, 3)), (3, (384, 288, 3))]
        return [
            self([self._pillow.fromarray(rng.integers(256, size=x, dtype="uint8"))] * k)
            for k, x in sizes
        ]

    def images(self, folder: PathLike) -> Iterator[Arrays]:
        """Those in the folder and below it. Of very many, an even spread."""
        if (pillow := self._pillow) is None:
            raise Int8CudaError(
                f"{self.name} takes sound, not --images. Give arrays with --samples."
            )
        suffixes = {x for x, kind in pillow.registered_extensions().items() if kind in pillow.OPEN}
        files = sorted(
            file
            for file in Path(folder).rglob("*")
            if file.suffix.lower() in suffixes and file.is_file()
            if not any(part.startswith(".") for part in file.relative_to(folder).parts)
        )
        if not files:
            raise Int8CudaError(
                f"{folder} is not a folder with pictures. Give one, of JPEG or PNG files."
            )
        chosen = files[:: -(-len(files) // MOST_IMAGES)]
        if len(chosen) < len(files):
            log.warning("using %d of the %d pictures in %s", len(chosen), len(files), folder)
        return (self([_picture(file)]) for file in chosen)


def _picture(file: Path) -> Any:
    from PIL import Image, ImageOps

    with failing_as(f"read {file}", "Remove it, or save it again."), Image.open(file) as stored:
        picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I;16"):  # converting would clip it to white
            picture = Image.fromarray((np.asarray(picture) >> 8).astype("uint8"))
        return picture.convert("RGB")


def _outputs(given: Any) -> dict[str, Any]:
    """A model with a head gives that head's results, and not the states before it."""
    tensors = {name: x for name, x in given.items() if hasattr(x, "numpy")}
    results = {name: x for name, x in tensors.items() if "hidden_state" not in name}
    return tensors if results.keys() <= {"pooler_output", "extract_features"} else results


def export_media(repository: Repository, preprocessor: Preprocessor) -> onnx.ModelProto:
    transformers = require("transformers", "exporting a model", "hub")
    named = repository.settings("config.json").get("architectures") or []
    loader = next((name for name in named if hasattr(transformers, name)), "AutoModel")
    if _is_timm(repository) and repository.settings("config.json").get("num_classes"):
        loader = "AutoModelForImageClassification"
    log.warning("exporting %s with PyTorch", repository.name)
    run = module = load_pretrained(repository, "", loader)
    if module.config.is_encoder_decoder and "decoder_input_ids" in _parameters(module):
        log.warning("only its encoder is exported, as a decoder needs a key-value cache")
        run = module = module.get_encoder()
    elif hasattr(module, "get_image_features") and hasattr(module, "get_text_features"):
        log.warning("only its image encoder is exported")
        run = module.get_image_features

    def call(inputs: dict[str, Any]) -> dict[str, Any]:
        given = run(**inputs)
        return _outputs(given) if hasattr(given, "items") else {"image_embeds": given}

    first, last = feeds = preprocessor.noise()
    free = {
        name: {
            axis: _AXES.get(name, ("batch", "length", "length"))[axis]
            for axis, size in enumerate(x.shape)
            if size != last[name].shape[axis]
        }
        for name, x in first.items()
    }
    return export(module, call, feeds, free)


def _parameters(module: Any) -> list[str]:
    return list(inspect.signature(module.forward).parameters)
