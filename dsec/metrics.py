"""Prometheus metrics, for both daemons. Each works out its own when it is scraped."""

import hashlib
import hmac
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from aiohttp import web

from dsec import __version__
from dsec.config import Monitoring
from dsec.serving import ERRORS, bearer_token

if TYPE_CHECKING:
    from prometheus_client import Metric

# By the values of their labels, with spaces between them.
Series = Mapping[str, float]


class Family(NamedTuple):
    kind: Literal["gauge", "counter"]
    name: str
    description: str
    # The names of the labels, with spaces between them.
    labels: str
    series: Series


@dataclass(slots=True)
class Timing:
    """How often something was done, and how long that took in all."""

    count: int = 0
    seconds: float = 0
    _began: float = 0

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.add(time.monotonic() - self._began)

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds

    def families(self, name: str, what: str) -> list[Family]:
        return [
            counter(name, f"{what}.", self.count),
            counter(f"{name}_seconds", f"{what}: the time that they took.", self.seconds),
        ]


def gauge(name: str, description: str, value: float | Series, labels: str = "") -> Family:
    return Family("gauge", name, description, labels, _series(value))


def counter(name: str, description: str, value: float | Series, labels: str = "") -> Family:
    return Family("counter", name, description, labels, _series(value))


def _series(value: float | Series) -> Series:
    return value if isinstance(value, Mapping) else {"": value}


def is_scraper(config: Monitoring, http: web.Request) -> bool:
    token = bearer_token(http)
    sha256 = hashlib.sha256(token.encode(errors="replace")).hexdigest()
    return bool(token) and hmac.compare_digest(sha256, config.scrape_token_sha256)


def exposition(app: web.Application, families: Iterable[Family]) -> web.Response:
    """With those that every daemon has."""
    # Only now, so that a daemon that nobody scrapes starts sooner and is smaller.
    from prometheus_client import ProcessCollector, generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    common = [
        gauge("build_info", "The daemon's release.", {__version__: 1}, "version"),
        counter("request_errors", "HTTP requests that got an error.", app[ERRORS], "code"),
    ]

    class Scrape:
        def collect(self) -> Iterator["Metric"]:
            for kind, name, description, labels, series in (*common, *families):
                make = GaugeMetricFamily if kind == "gauge" else CounterMetricFamily
                metric = make(f"dsec_{name}", description, labels=labels.split())
                for values, number in series.items():
                    metric.add_metric(values.split(), number)
                yield metric
            yield from ProcessCollector(registry=None).collect()

    content_type = "text/plain; version=0.0.4; charset=utf-8"
    return web.Response(body=generate_latest(Scrape()), headers={"Content-Type": content_type})
