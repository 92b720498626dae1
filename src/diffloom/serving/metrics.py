"""What Prometheus reads at /metrics. Keys are counted by their names."""

import functools
import typing
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from diffloom.serving.queue.messages import Place

_SECONDS = 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 600
_WHOSE = "key", "model"


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict = {"namespace": "diffloom", "registry": self.registry}
        self.requests = Counter("requests", "HTTP requests.", ["route", "status", *_WHOSE], **own)
        self.images = Counter(
            "pictures", "Images that were drawn, failed or were cancelled.", ["outcome", *_WHOSE], **own
        )
        self.waiting = Gauge("pictures_waiting", "Images in the queue.", **own)
        self.drawing = Gauge("pictures_drawing", "Images that are taking steps.", **own)
        self.queue_seconds = Histogram(
            "queue_seconds", "An image's time in the queue.", _WHOSE, buckets=_SECONDS, **own
        )
        self.drawing_seconds = Histogram(
            "drawing_seconds", "An image's time after it leaves the queue.", _WHOSE, buckets=_SECONDS, **own
        )
        self.batch = Histogram(
            "batch_pictures",
            "How many images shared an image's steps, on average.",
            buckets=(1, 2, 4, 8, 16, 32),
            **own,
        )
        self.loads = Counter("model_loads", "How often a model was brought to the device.", ["model", "outcome"], **own)
        self._places = Gauge("model_place", "1 where a model is: device, host or disk.", ["model", "place"], **own)

    def watch_places(self, places: Mapping[str, Place]) -> None:
        def is_at(model: str, place: str) -> float:
            return places.get(model) == place

        for model in places:
            for place in typing.get_args(Place):
                self._places.labels(model, place).set_function(functools.partial(is_at, model, place))
