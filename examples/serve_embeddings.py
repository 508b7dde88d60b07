"""An HTTP service that embeds texts, with Ray Serve's batching.

python examples/serve_embeddings.py
curl localhost:8000 -d '{"text": "Hello"}'
"""

import argparse
import asyncio
import json
import signal
import threading

from cluster import connected, worker_needs
from embedding import Embedder, add_options
from ray import serve, util
from ray.serve._private import replica
from starlette.requests import Request
from starlette.responses import JSONResponse

MOST_BYTES = 1 << 20
USAGE = 'POST JSON such as {"text": "Hello"}.'


def keep_replica_on_loopback() -> None:
    """A replica listens for other replicas on every interface, even in a private Ray. It has no setting."""
    if util.get_node_ip_address() == "127.0.0.1":
        listen = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: listen(server, "127.0.0.1:0")


@serve.deployment
class Embeddings:
    def __init__(self, embedder: Embedder, batch: int) -> None:
        keep_replica_on_loopback()
        self.embedder = embedder
        self.embed.set_max_batch_size(batch)
        embedder(["The first request does not wait for the model to load."])

    @serve.batch(batch_wait_timeout_s=0.002)
    async def embed(self, texts: list[str]) -> list[list[float]]:
        return (await asyncio.to_thread(self.embedder, texts)).tolist()

    async def __call__(self, request: Request) -> JSONResponse:
        """Checks each request alone, as a failure in a batch would fail its neighbours."""
        if request.method != "POST":
            return JSONResponse({"error": USAGE}, 405, {"Allow": "POST"})
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BYTES:
                return JSONResponse({"error": "The request is over 1 MiB. Split the text."}, 413)
        try:
            text = json.loads(body)["text"]
            str.encode(text)  # refuses other types, and halves of surrogate pairs
        except (ValueError, TypeError, KeyError, RecursionError):
            return JSONResponse({"error": USAGE}, 400)
        return JSONResponse({"embedding": await self.embed(text)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    add_options(parser)
    args = parser.parse_args()
    with connected(args):
        replicas = Embeddings.options(
            num_replicas=args.workers,
            max_ongoing_requests=2 * args.batch,
            ray_actor_options=worker_needs(args),
        )
        application = replicas.bind(Embedder(args), args.batch)
        serve.start(http_options={"host": args.host, "port": args.port})
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            serve.run(application)  # requests are answered a little before this returns
            print(f"serving on http://{args.host}:{args.port}", flush=True)
            threading.Event().wait()
        except KeyboardInterrupt:
            serve.delete("default")


if __name__ == "__main__":
    main()
