"""Measuring on GPUs behind TVM's RPC tracker."""

import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.base import Kernel
from ..backends.harness import Call
from ..problems import Arrays, Problem
from ..support.errors import Int8CudaError
from ..support.gpu import Device, Gpu
from ..support.tvm_version import is_relay_generation
from ..toolchain.build import Unit
from ..toolchain.tvm_loader import import_tvm


def remote_unit(kernel: Kernel, gpu: Gpu) -> Unit:
    return Unit(
        f'#include "tuning/remote.cuh"\nINT8CUDA_REMOTE({kernel.name})\n', gpu.arch, ("tvm_ffi",)
    )


@dataclass(frozen=True)
class Tracker:
    host: str
    port: int
    key: str

    @staticmethod
    def parse(address: str | None, key: str | None) -> "Tracker":
        match = re.fullmatch(r"(.+):(\d{1,5})", (address or "").strip())
        if not (match and key and int(match[2]) < 65536):
            raise Int8CudaError("give both --rpc HOST:PORT and --rpc-key KEY.")
        if is_relay_generation():
            raise Int8CudaError("--rpc needs TVM 0.27. Under 0.19, use AutoTVM's RPCRunner.")
        return Tracker(match[1], int(match[2]), key)

    def _connect(self) -> Any:
        import_tvm(compiler=False)
        from tvm import rpc

        try:
            # Fail early: TVM would retry for a minute.
            socket.create_connection((self.host, self.port), 10).close()
            return rpc.connect_tracker(self.host, self.port)
        except (OSError, RuntimeError) as error:
            raise Int8CudaError(
                f"no RPC tracker answers at {self.host}:{self.port}. "
                "Start one: python -m tvm.exec.rpc_tracker"
            ) from error

    def servers(self) -> int:
        listed = self._connect().summary()["server_info"]
        count = sum(server["key"].removeprefix("server:") == self.key for server in listed)
        if not count:
            raise Int8CudaError(
                f"the tracker has no server with the key {self.key!r}. Start one: "
                f"python -m tvm.exec.rpc_server --tracker {self.host}:{self.port} --key {self.key}"
            )
        return count

    def session(self, seconds: float) -> Any:
        """The server ends it after `seconds`, which frees a GPU whose kernel hangs."""
        return self._connect().request(self.key, session_timeout=seconds)

    def device(self) -> Device:
        self.servers()
        gpu = self.session(60).cuda(0)
        if not gpu.exist:
            raise Int8CudaError(
                f"the RPC server {self.key!r} has no NVIDIA GPU. Start it on a machine with one."
            )
        try:
            return Device(str(gpu.device_name), Gpu.named(str(gpu.compute_version)))
        except RuntimeError as error:
            # With PyTorch installed, importing TVM starts CUDA, which a forked session cannot use.
            raise Int8CudaError(
                f"the RPC server {self.key!r} cannot use its GPU. Start it with "
                "TVM_FFI_DISABLE_TORCH_C_DLPACK=1 in its environment, or with --no-fork."
            ) from error


def run(
    session: Any, library: Path, problem: Problem, kernel: Kernel, operands: Arrays
) -> tuple[Arrays, float]:
    tvm, call = import_tvm(compiler=False), Call.of(problem, kernel, operands)
    session.upload(str(library))
    arrays = [
        call.byte_counts,
        call.sizes,
        *(np.zeros(1, "uint8") if b is None else b for b in call.buffers),
    ]
    tensors = [tvm.runtime.tensor(array, session.cpu()) for array in arrays]
    seconds = session.load_module(library.name)["measure"](kernel.workspace, *tensors)
    return {name: tensors[2 + problem.slots.index(name)].numpy() for name in call.outputs}, seconds
