"""serve a text model over HTTP, with the interfaces of OpenAI and text-embeddings-inference"""

import argparse
from pathlib import Path

from ..hub.extras import require
from .text_options import add_text_model, device_here


def configure(parser: argparse.ArgumentParser) -> None:
    add_text_model(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="any but loopback needs a key in TVM_INT8CUDA_API_KEY"
    )
    parser.add_argument("--port", type=int, default=8000)


def main(args: argparse.Namespace) -> None:
    for module in ("orjson", "prometheus_client", "pydantic", "starlette", "uvicorn"):
        require(module, "serve", "serve")
    from ..services import cluster
    from ..services.server.app import make_app
    from ..services.server.listening import Endpoint, serve_here
    from ..text.model import TextModel

    endpoint = Endpoint.at(args.host, args.port)
    model = TextModel(args.model, device_here(args))
    # Clients are not to learn this machine's paths.
    name = Path(args.model).resolve().name if Path(args.model).is_dir() else args.model
    if args.workers:
        shipped = cluster.ShippedModel(model, args.device)
        with cluster.connected(args.workers, args.device):
            from ..services.server.on_ray import serve_on_ray

            serve_on_ray(shipped, name, endpoint, args.workers)
    else:
        model.warm_up()
        serve_here(make_app(model, name, endpoint.key), endpoint)
