"""The Ray that the examples run on: the one that RAY_ADDRESS names, or else a private one.

Import this before Ray, which reads its settings when it is imported.
"""

import argparse
import contextlib
import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from tvm_int8cuda import Int8CudaError

PRIVATE = os.environ.get("RAY_ADDRESS", "") in ("", "local")
if PRIVATE:
    if "ray" in sys.modules:
        raise ImportError("import cluster before ray, or Ray listens on every interface")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this means loopback only

import ray  # noqa: E402


def worker_needs(args: argparse.Namespace) -> dict[str, float]:
    """No core is reserved, or a small machine would have none left to read and write."""
    return {"num_gpus": int(args.device == "cuda"), "num_cpus": 0}


def _start_private_ray() -> None:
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
        ray.init("local", include_dashboard=False, resources={"TPU": 0})
    finally:
        os.environ["HOME"] = str(real_home)


@contextlib.contextmanager
def connected(args: argparse.Namespace) -> Iterator[None]:
    """Also turns an error into one line."""
    try:
        _start_private_ray() if PRIVATE else ray.init()
        gpus = ray.cluster_resources().get("GPU", 0)
        if PRIVATE and args.device == "cuda" and gpus < args.workers:
            raise Int8CudaError(
                f"this machine has {gpus:.0f} GPUs for {args.workers} workers. "
                "Give fewer --workers, or --device cpu."
            )
        yield
    except Int8CudaError as error:
        sys.exit(f"error: {error}")
    finally:
        ray.shutdown()
