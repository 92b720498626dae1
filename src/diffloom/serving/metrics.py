"""What Prometheus reads at /metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 600


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict = {"namespace": "diffloom", "registry": self.registry}
        self.requests = Counter("requests", "HTTP requests.", ["route", "status"], **own)
        self.pictures = Counter("pictures", "Pictures that were drawn, failed or were cancelled.", ["outcome"], **own)
        self.waiting = Gauge("pictures_waiting", "Pictures in the queue.", **own)
        self.drawing = Gauge("pictures_drawing", "Pictures that are taking steps.", **own)
        self.queue_seconds = Histogram("queue_seconds", "A picture's time in the queue.", buckets=_SECONDS, **own)
        self.drawing_seconds = Histogram("drawing_seconds", "A picture's time after that.", buckets=_SECONDS, **own)
        self.batch = Histogram(
            "batch_pictures", "How many shared a picture's steps, on average.", buckets=(1, 2, 4, 8, 16, 32), **own
        )
