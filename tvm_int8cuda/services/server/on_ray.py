"""Runs the application on Ray Serve, with one GPU for each replica."""

import contextlib
import signal
import threading
from typing import Any

import ray
from ray import serve
from ray.serve._private import replica

from ...support.errors import Int8CudaError
from ..cluster import ShippedModel
from .app import Limits, make_app
from .listening import GRACE_SECONDS, Endpoint

_APPLICATION = "tvm-int8cuda"


def _keep_replica_on_loopback() -> None:
    """A replica listens for others on every interface, even in a private Ray. It has no setting."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        listen = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: listen(server, "127.0.0.1:0")


class Replica:
    def __init__(self, model: ShippedModel, name: str, key: str) -> None:
        _keep_replica_on_loopback()
        worker = serve.get_replica_context().replica_id.unique_id
        self._app = make_app(model.open(), name, key, worker=worker)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def serve_on_ray(model: ShippedModel, name: str, endpoint: Endpoint, workers: int) -> None:
    url, (host, port) = endpoint.url, endpoint.bound.getsockname()[:2]
    endpoint.bound.close()  # for Ray's proxy
    if (running := serve.status()).proxies or running.applications:
        # Its proxies would keep their own address, where this one might need a key.
        raise Int8CudaError(
            "this cluster runs Ray Serve already. Stop it with `serve shutdown`, or unset RAY_ADDRESS."
        )
    replicas = serve.deployment(
        serve.ingress()(type(Replica.__name__, (Replica,), {})),
        num_replicas=workers,
        # More than the queue holds, so that it is the application that says when it is full.
        max_ongoing_requests=2 * Limits.queued_texts,
        ray_actor_options=model.resources,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=GRACE_SECONDS,
        health_check_timeout_s=120,
        max_constructor_retry_count=2,
    )
    quiet = {"enable_access_log": False, "log_level": "WARNING"}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            options = {"host": host, "port": port, "location": "HeadOnly"}
            serve.start(http_options=options, logging_config=quiet)
            serve.run(
                replicas.bind(model, name, endpoint.key), name=_APPLICATION, logging_config=quiet
            )
            print(f"serving on {url}", flush=True)
            threading.Event().wait()
        serve.delete(_APPLICATION)  # this waits for the requests that were accepted
    except RuntimeError as error:
        raise Int8CudaError(
            f"Ray Serve did not start: {str(error).strip().splitlines()[-1]} Check that every "
            "machine of the cluster has this package, and try without --workers."
        ) from error
    finally:
        serve.shutdown()
