"""The Prometheus metrics at /metrics. The label `key` holds an API key's name, never the key itself."""

import typing

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from diffloom.serving.queue.messages import Place

_SECONDS = 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 600


class Metrics:
    """The counters, gauges and histograms of one server."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        common: dict = {"namespace": "diffloom", "registry": self.registry}
        self.requests = Counter("requests", "HTTP requests.", ["route", "status", "key", "model"], **common)
        self.images = Counter(
            "pictures", "Images that were generated, failed or were cancelled.", ["outcome", "key", "model"], **common
        )
        self.waiting = Gauge("pictures_waiting", "Images in the queue.", **common)
        self.running = Gauge("pictures_drawing", "Images that are being generated.", **common)
        self.queue_seconds = Histogram(
            "queue_seconds", "An image's time in the queue.", ["key", "model"], buckets=_SECONDS, **common
        )
        self.generation_seconds = Histogram(
            "drawing_seconds", "The time to generate an image.", ["key", "model"], buckets=_SECONDS, **common
        )
        self.batch_size = Histogram(
            "batch_pictures", "The mean batch size of an image's steps.", buckets=(1, 2, 4, 8, 16, 32), **common
        )
        self.loads = Counter("model_loads", "Loads of a model onto the device.", ["model", "outcome"], **common)
        self._places = Gauge("model_place", "1 where a model is: device, host or disk.", ["model", "place"], **common)

    def set_places(self, places: dict[str, Place]) -> None:
        """Record where each model's weights are."""
        for model, current in places.items():
            for place in typing.get_args(Place):
                self._places.labels(model, place).set(place == current)
