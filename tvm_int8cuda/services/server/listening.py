"""Where the server listens, who may use it, and running it in this process."""

import contextlib
import ipaddress
import os
import signal
import socket
from dataclasses import dataclass
from typing import Any

import uvicorn

from ...support.errors import Int8CudaError

KEY_VARIABLE = "TVM_INT8CUDA_API_KEY"
GRACE_SECONDS = 60  # for accepted requests, after SIGTERM


@dataclass(frozen=True)
class Endpoint:
    """Its socket is bound, so a port in use shows before the model loads. It does not listen yet."""

    bound: socket.socket
    key: str

    @staticmethod
    def at(host: str, port: int) -> "Endpoint":
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not 0 <= port < 1 << 16:
            raise Int8CudaError(f"there is no port {port}. Give --port a number up to 65535.")
        try:
            found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = found[0]
            if not key and not ipaddress.ip_address(address[0]).is_loopback:
                raise Int8CudaError(
                    f"other machines can reach {address[0]}, so the server needs a key. "
                    f"Set {KEY_VARIABLE}, or leave out --host."
                )
            bound = socket.socket(family, kind, protocol)
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except (OSError, UnicodeError) as error:
            raise Int8CudaError(
                f"cannot listen on {host}, port {port}: {error}. Give another --host or --port."
            ) from error
        return Endpoint(bound, key)

    @property
    def url(self) -> str:
        host, port = self.bound.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_here(app: Any, endpoint: Endpoint) -> None:
    config = uvicorn.Config(
        app, log_level="error", access_log=False, timeout_graceful_shutdown=GRACE_SECONDS
    )
    # uvicorn finishes what it accepted, and then raises the signal again.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        endpoint.bound.listen(config.backlog)
        print(f"serving on {endpoint.url}", flush=True)
        uvicorn.Server(config).run([endpoint.bound])
