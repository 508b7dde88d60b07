"""A model's files: in a folder, or on the Hugging Face Hub."""

import contextlib
import fnmatch
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..support.errors import Int8CudaError
from ..support.files import PathLike
from .extras import require

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_OWNERS = ("sentence-transformers/", "cross-encoder/")  # tried first for a name that has none
_SETTINGS = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja"]


class _NoBar(tqdm):
    def __init__(self, *given: Any, **named: Any) -> None:
        named.pop("name", None)  # the hub's own bars take one
        named["disable"] = True
        super().__init__(*given, **named)


@contextlib.contextmanager
def _hub(name: str) -> Iterator[Any]:
    """The hub's client, with its errors in our words."""
    hub = require("huggingface_hub", "loading a model by its name", "quantize")
    errors = require("huggingface_hub.errors", "loading a model by its name", "quantize")
    try:
        yield hub
    except errors.GatedRepoError as error:
        raise Int8CudaError(
            f"{name} is gated. Accept its terms on its page of the hub, then run: hf auth login"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Int8CudaError(
            f"{name!r} is neither a folder nor a model on the Hugging Face Hub. Check the "
            "spelling, as in 'sentence-transformers/all-MiniLM-L6-v2'. If it is private, "
            "run: hf auth login"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise Int8CudaError(f"{name} has no such revision. Check it.") from error
    except Exception as error:  # those of its HTTP library share no base with its own
        raise Int8CudaError(
            f"cannot download {name}: {first_line(error.__cause__ or error)}. Check the name, the "
            "network and HF_HUB_OFFLINE, or give a folder that holds the model."
        ) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


class Repository:
    """Its settings and its tokenizer are in `folder`. Weights come only when they are fetched."""

    def __init__(self, name: PathLike, revision: str | None = None) -> None:
        if not (isinstance(name, str) or hasattr(name, "__fspath__")):
            raise Int8CudaError(f"the model is a {type(name).__name__}. Give a name or a folder.")
        self.name, self.folder = str(name), Path(name).expanduser()
        self._is_local = bool(self.name) and self.folder.is_dir()
        if self._is_local:
            return
        if self.folder.is_file():
            raise Int8CudaError(f"{name} is a file. Give the model's folder, or its name.")
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise Int8CudaError(f"there is no folder {str(name)!r}. Check the path.")
        for owner in () if "/" in name else _OWNERS:
            with contextlib.suppress(Int8CudaError):
                self._open(owner + name, revision)
                return
        self._open(name, revision)

    def _open(self, name: str, revision: str | None) -> None:
        """With no network, the hub's client gives what it has in its cache."""
        with _hub(name) as hub:
            folder = hub.snapshot_download(
                name, revision=revision, allow_patterns=_SETTINGS, tqdm_class=_NoBar
            )
        self.name, self.folder = name, Path(folder)

    @property
    def version(self) -> str:
        """It changes whenever the files do."""
        if not self._is_local:
            return f"{self.name}@{self.folder.name}"
        files = sorted(x for depth in ("*", "*/*", "*/*/*") for x in self.folder.glob(depth))
        states = [(x.resolve(), x.stat()) for x in files if x.is_file()]
        return repr([(str(x), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for x, s in states])

    def path(self, *parts: str) -> Path:
        relative = Path(*parts)
        if relative.is_absolute() or ".." in relative.parts:
            raise Int8CudaError(f"{self.name} names {relative}, which is outside its folder.")
        return self.folder / relative

    @functools.cached_property
    def _listing(self) -> list[str] | Int8CudaError:
        """The files on the hub, or why they are not known."""
        try:
            with _hub(self.name) as hub:
                return hub.list_repo_files(self.name, revision=self.folder.name)
        except Int8CudaError as error:
            return error

    def fetch(self, part: str, pattern: str) -> list[Path]:
        """The files in the subfolder `part` that match. With no network, those in the cache."""
        folder = self.path(part)
        if not self._is_local and isinstance(self._listing, list):
            for file in fnmatch.filter(self._listing, str(Path(part, pattern))):
                with _hub(self.name) as hub:
                    hub.hf_hub_download(self.name, file, revision=self.folder.name)
        return sorted(folder.glob(pattern))

    def fetch_weights(self, part: str) -> Path:
        """PyTorch's weights. Gives the subfolder."""
        if not (self.fetch(part, "model*.safetensors") or self.fetch(part, "pytorch_model*.bin")):
            if not self._is_local and isinstance(self._listing, Int8CudaError):
                raise self._listing
            raise Int8CudaError(
                f"{Path(self.name, part)} has no model.safetensors or pytorch_model.bin. "
                "Give a model with float weights."
            )
        return self.path(part)

    def settings(self, *parts: str) -> Any:
        """A JSON file's contents, or an empty dict if there is no such file."""
        try:
            return json.loads(self.path(*parts).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise Int8CudaError(
                f"cannot read {self.path(*parts)}: {error}. Download or save the model again."
            ) from error
