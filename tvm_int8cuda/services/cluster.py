"""The Ray that workers run on: the one that RAY_ADDRESS names, or else a private one.

Ray reads its settings when it is imported, so import it only inside `connected`.
"""

import contextlib
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..hub.extras import require
from ..support.errors import Int8CudaError
from ..text.model import TextModel

_PRIVATE_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this means loopback only
    # On a busy machine, Ray Serve's proxy misses the default 5 and 10 s and is started over.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
}


class ShippedModel:
    """A model on its way to workers, which may share neither a disk nor a GPU with this process."""

    def __init__(self, model: TextModel, device: str) -> None:
        if device not in ("cuda", "cpu"):
            raise Int8CudaError("Ray gives each worker its GPU. With --workers, use --device cuda.")
        self.device = device
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, "model"))
            self._files = {each.name: each.read_bytes() for each in Path(folder, "model").iterdir()}

    @property
    def resources(self) -> dict[str, Any]:
        """No core is reserved, or a small machine would have none left to read and write."""
        return {"num_gpus": int(self.device == "cuda"), "num_cpus": 0}

    def open(self) -> TextModel:
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in self._files.items():
                Path(folder, name).write_bytes(contents)
            model = TextModel(folder, self.device)
        model.warm_up()
        return model


def _start_private(ray: Any) -> None:
    # Even with its statistics off, Ray asks the clouds' metadata services where it is, unless it
    # finds a cluster's configuration in its home folder. So it gets a home that has one, which is
    # never removed, as Ray may read it late.
    real_home = Path.home()
    caches = os.environ.get("XDG_CACHE_HOME") or str(real_home / ".cache")
    home = Path(caches, "tvm-int8cuda-ray")
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=str(home), XDG_CACHE_HOME=caches, PYTHONUSERBASE=site.getuserbase())
    try:
        # It would also ask Google's about any TPU that it found.
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, logging_level="warning")
    finally:
        os.environ["HOME"] = str(real_home)


@contextlib.contextmanager
def connected(workers: int, device: str) -> Iterator[None]:
    address = os.environ.get("RAY_ADDRESS", "")
    is_private = address in ("", "local")
    if is_private:
        if "ray" in sys.modules:
            raise Int8CudaError(
                "Ray is imported already, and would listen on every interface. "
                "Run this command in a process of its own, or set RAY_ADDRESS."
            )
        os.environ.update(_PRIVATE_SETTINGS)
    ray = require("ray", "--workers", "ray")
    try:
        try:
            _start_private(ray) if is_private else ray.init(logging_level="warning")
        except ConnectionError as error:
            raise Int8CudaError(
                f"no Ray cluster answers at {address}. Start one, or unset RAY_ADDRESS."
            ) from error
        gpus = ray.cluster_resources().get("GPU", 0)
        # Another cluster may grow when it is asked for more.
        if is_private and device == "cuda" and gpus < workers:
            raise Int8CudaError(
                f"this machine has {gpus:.0f} GPUs for {workers} workers. "
                "Give fewer --workers, or --device cpu."
            )
        yield
    finally:
        ray.shutdown()
