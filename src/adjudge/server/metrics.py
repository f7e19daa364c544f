"""What /metrics reports. No label holds anything that a client chose."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from adjudge.schema import Response
from adjudge.server.limits import Room

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics(Collector):
    def __init__(self, room: Room, computed_tokens: Callable[[], int]) -> None:
        self._computed_tokens = computed_tokens
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter("adjudge_requests", "HTTP requests.", ("route", "status"), registry=registry)
        self._seconds = Histogram(
            "adjudge_decision_seconds", "From a parsed request to its answer.", buckets=_SECONDS, registry=registry
        )
        self._questions = Counter("adjudge_questions", "Questions answered.", registry=registry)
        self._input_tokens = Counter("adjudge_input_tokens", "The sum of usage.input_tokens.", registry=registry)
        queued = Gauge("adjudge_queued_requests", "Requests accepted and not yet answered.", registry=registry)
        queued.set_function(lambda: room.requests)
        Gauge("adjudge_queue_limit", "The most requests that can be queued.", registry=registry).set(room.places)

    def collect(self) -> Iterator[CounterMetricFamily]:
        """The engine keeps this count itself."""
        yield CounterMetricFamily("adjudge_computed_tokens", "Tokens run through the model.", self._computed_tokens())

    def answered(self, response: Response, seconds: float) -> None:
        self._seconds.observe(seconds)
        self._questions.inc(len(response.answers))
        self._input_tokens.inc(response.usage.input_tokens)
