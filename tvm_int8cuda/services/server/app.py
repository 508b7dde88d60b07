"""The web application. It is the same in one process and in each replica of Ray Serve."""

import base64
import functools
import hmac
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import orjson
import prometheus_client
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ...support.errors import Int8CudaError
from ...support.tracing import log
from ...text.model import TextModel
from ...text.pipeline import Results
from ...text.scores import ACTIVATIONS, normalized
from .batcher import Batcher, QueueFullError, Run
from .metrics import Metrics
from .protocol import Body, EmbedRequest, OpenAiRequest, RefusalError, RerankRequest

B = TypeVar("B", bound=Body)
Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Limits:
    """docs/services.md states them."""

    body_bytes: int = 4 << 20
    texts: int = 2048
    queued_texts: int = 16384
    queued_bytes: int = 64 << 20


def _json(body: Any, status: int = 200, results: Results | None = None) -> Response:
    headers = {"x-truncated-inputs": str(np.count_nonzero(results.cut))} if results else None
    text = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(text, status, headers, "application/json")


class _Service:
    def __init__(self, model: TextModel, name: str, key: str, limits: Limits, worker: str) -> None:
        self._model, self._name, self._key, self._limits = model, name, key.encode(), limits
        self._metrics = Metrics(worker)
        self._batcher = Batcher(
            limits.queued_texts, limits.queued_bytes, self._metrics.calls.observe
        )
        self._metrics.queued.set_function(lambda: self._batcher.texts)
        self._embed = {
            prompt_name: functools.partial(model.embed, prompt_name=prompt_name)
            for prompt_name in (None, *model.prompts)
        }
        self._score = functools.partial(model.score, raw_scores=True)

    def route(self, method: str, path: str, handle: Handler) -> Route:
        """With the key checked, and every failure answered in the route's own form."""

        def refused(refusal: RefusalError) -> Response:
            status, body = refusal.for_openai() if path.startswith("/v1") else refusal.for_tei()
            response = _json(body, status)
            if header := {401: ("www-authenticate", "Bearer"), 429: ("retry-after", "1")}.get(
                status
            ):
                response.headers.append(*header)
            return response

        async def endpoint(request: Request) -> Response:
            start = time.perf_counter()
            try:
                self._check_key(request)
                response = await handle(request)
            except RefusalError as refusal:
                response = refused(refusal)
            except Exception as error:
                # Only our own messages are known to quote no text.
                cause = str(error) if isinstance(error, Int8CudaError) else type(error).__name__
                log.error("%s failed: %s", path, cause)
                response = refused(RefusalError(500, f"the model failed: {cause}"))
            self._metrics.answered(path, response.status_code, time.perf_counter() - start)
            return response

        return Route(path, endpoint, methods=[method])

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), self._key)
        if self._key and not (matches and scheme.lower() == "bearer"):
            raise RefusalError(
                401, "the key is missing or wrong. Send `Authorization: Bearer KEY`."
            )

    async def _read(self, request: Request, kind: type[B]) -> tuple[B, int]:
        most, body = self._limits.body_bytes, bytearray()
        too_large = RefusalError(413, f"the request is over {most} bytes. Split it.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise too_large
            return kind.model_validate_json(body), len(body)
        except ClientDisconnect:
            raise RefusalError(400, "the client left before it had sent its request.") from None
        except ValidationError as error:
            raise RefusalError.of_body(error) from None

    async def _run(self, run: Run, items: list[Any], size: int, may_cut: bool | None) -> Results:
        if len(items) > (most := self._limits.texts):
            raise RefusalError(413, f"the request has {len(items)} texts. Send at most {most}.")
        try:
            results = await self._batcher.submit(run, items, size)
        except QueueFullError:
            raise RefusalError(429, "the queue is full. Try again shortly.") from None
        self._metrics.tokens.inc(int(results.tokens.sum()))
        self._metrics.cut.inc(np.count_nonzero(results.cut))
        if may_cut is False and results.cut.any():
            raise RefusalError(
                413,
                f"text {results.cut.argmax()} is over {self._model.max_seq_length} tokens. "
                "Shorten it, or set `truncate`.",
            )
        return results

    def _embedder(self, dimensions: int | None, prompt_name: str | None = None) -> Run:
        if self._model.is_cross_encoder:
            raise RefusalError(424, "this model is a reranker. Use /rerank.", "model")
        if (dimensions or 0) > (most := self._model.get_embedding_dimension()):
            raise RefusalError(422, f"dimensions: this model has at most {most}.", "dimensions")
        if prompt_name not in self._embed:
            known = ", ".join(self._model.prompts) or "none"
            raise RefusalError(422, f"prompt_name: this model's prompts are: {known}.")
        return self._embed[prompt_name]

    async def openai_embeddings(self, request: Request) -> Response:
        body, size = await self._read(request, OpenAiRequest)
        results = await self._run(self._embedder(body.dimensions), body.input, size, True)
        vectors: Any = normalized(results.values[:, : body.dimensions])
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(each).decode() for each in vectors.astype("<f4")]
        tokens = int(results.tokens.sum())
        answer = {
            "object": "list",
            "data": [
                {"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(vectors)
            ],
            "model": self._name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return _json(answer, results=results)

    async def embed(self, request: Request) -> Response:
        body, size = await self._read(request, EmbedRequest)
        run = self._embedder(body.dimensions, body.prompt_name)
        results = await self._run(run, body.inputs, size, body.truncate)
        vectors = np.ascontiguousarray(results.values[:, : body.dimensions])
        return _json(normalized(vectors) if body.normalize else vectors, results=results)

    async def rerank(self, request: Request) -> Response:
        body, size = await self._read(request, RerankRequest)
        if not self._model.is_cross_encoder or self._model.get_embedding_dimension() != 1:
            raise RefusalError(424, "this model is not a reranker with one score. Use /embed.")
        pairs = [(body.query, text) for text in body.texts]
        # The tokenizer reads the query once for each text.
        size += min(len(body.query) * len(pairs), self._limits.body_bytes)
        results = await self._run(self._score, pairs, size, body.truncate)
        raw = results.values[:, 0]
        scores = raw if body.raw_scores else ACTIVATIONS["Sigmoid"](raw)
        ranked = [
            {"index": i, "score": scores[i]} | ({"text": body.texts[i]} if body.return_text else {})
            for i in np.argsort(-raw, kind="stable").tolist()
        ]
        return _json(ranked, results=results)

    async def metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


async def _health(request: Request) -> Response:
    return _json({"status": "ready"})


def make_app(
    model: TextModel, name: str, key: str = "", limits: Limits | None = None, worker: str = "0"
) -> Starlette:
    """The model is warm already. With an empty key, anyone who can connect is served."""
    service = _Service(model, name, key, limits or Limits(), worker)
    routes = [
        service.route("POST", "/v1/embeddings", service.openai_embeddings),
        service.route("POST", "/embed", service.embed),
        service.route("POST", "/rerank", service.rerank),
        service.route("GET", "/metrics", service.metrics),
        Route("/health", _health),
    ]
    return Starlette(routes=routes)
