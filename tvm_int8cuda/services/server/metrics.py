"""What /metrics shows."""

from typing import Any

import prometheus_client as prometheus

_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)


class Metrics:
    """Each has the label `worker`, as a scrape reaches only one of several."""

    def __init__(self, worker: str) -> None:
        self.worker, self.registry = worker, prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)

        def made(kind: type, name: str, text: str, *labels: str, **options: object) -> Any:
            labels = "worker", *labels
            return kind(name, text, labels, "int8cuda", registry=self.registry, **options)

        counter, gauge, histogram = prometheus.Counter, prometheus.Gauge, prometheus.Histogram
        self._requests = made(counter, "requests", "Answered requests", "route", "status")
        self._seconds = made(histogram, "request_seconds", "Their time", "route", buckets=_SECONDS)
        self.tokens = made(counter, "tokens", "Tokens that the model read").labels(worker)
        self.cut = made(counter, "cut_texts", "Texts that were too long").labels(worker)
        self.queued = made(gauge, "queued_texts", "Texts that await their answer").labels(worker)
        sizes = [4**n for n in range(6)]
        self.calls = made(histogram, "call_texts", "Texts in a call", buckets=sizes).labels(worker)

    def answered(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(self.worker, route, status).inc()
        self._seconds.labels(self.worker, route).observe(seconds)
