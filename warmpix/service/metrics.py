"""Prometheus metrics. Timings belong to the process; the rest is read from stats when scraped."""

import copy
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from warmpix.service.stats import Stats

_HELD_OBSERVATIONS = 256


class Buffered:
    """A histogram that takes its values in bulk.

    One at a time they cost several times as much: each answer's bytes push the code out of the
    processor's caches. Any thread may call `observe`.
    """

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self._values: deque[float] = deque()

    def observe(self, value: float) -> None:
        self._values.append(value)
        if len(self._values) >= _HELD_OBSERVATIONS:
            self.flush()

    def flush(self) -> None:
        with suppress(IndexError):
            while True:
                self._histogram.observe(self._values.popleft())


REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_SECONDS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]
_SECONDS = [round(bound, 5) for bound in _SECONDS]

REQUESTS = Counter(
    "warmpix_requests", "requests answered", ["method", "route", "status"], registry=REGISTRY
)
REQUEST_SECONDS = Histogram(
    "warmpix_request_seconds", "time to answer", ["route"], registry=REGISTRY, buckets=_SECONDS
)
BATCH_SIZES = Histogram(
    "warmpix_batch_size",
    "images that were decoded together",
    registry=REGISTRY,
    buckets=[1 << power for power in range(13)],
)
_STAGE_SECONDS = Histogram(
    "warmpix_stage_seconds", "time in each stage", ["stage"], registry=REGISTRY, buckets=_SECONDS
)
STAGES = {
    stage: Buffered(_STAGE_SECONDS.labels(stage))
    for stage in ("upload", "queue", "decode", "shard", "batch", "render", "send")
}


def collect_own() -> list[Metric]:
    """This process's metrics."""
    for stage in STAGES.values():
        stage.flush()
    return list(REGISTRY.collect())


def note_stages(arrived: float, started: float) -> None:
    """Counts the stages of a request that a batch has just answered. Processes share the clock."""
    STAGES["queue"].observe(started - arrived)
    STAGES["decode"].observe(time.perf_counter() - started)


class timed:
    """Counts its scope as a stage. Cheaper than Histogram.time."""

    def __init__(self, stage: str) -> None:
        self._stage, self._start = stage, time.perf_counter()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        STAGES[self._stage].observe(time.perf_counter() - self._start)


def families_of(stats: Mapping[str, Any]) -> list[Metric]:
    families: list[Metric] = []
    for name, value in stats.items():
        if name == "up":
            families.append(GaugeMetricFamily("warmpix_up", "0 once the device has failed", value))
        field = Stats.model_fields.get(name)
        if field is None or isinstance(value, str | list):
            continue
        kind = cast(dict[str, Any], field.json_schema_extra or {})
        make = CounterMetricFamily if kind.get("counter") else GaugeMetricFamily
        label = kind.get("label")
        family = make(f"warmpix_{name}", str(field.description), labels=[label] if label else [])
        for text, amount in value.items() if label else [("", value)]:
            family.add_metric([text], amount)
        families.append(family)
    return families


def summed(families: Iterable[Metric]) -> list[Metric]:
    """Joins families of one name, and adds up their samples of one name and labels.

    Of the times of their creation, the first counts.
    """
    sums: dict[str, tuple[Metric, dict[Any, Sample]]] = {}
    for family in families:
        _, samples = sums.setdefault(family.name, (copy.copy(family), {}))
        for sample in family.samples:
            series = sample.name, *sample.labels.items()
            if former := samples.get(series):
                join = min if sample.name.endswith("_created") else sum
                sample = sample._replace(value=join((former.value, sample.value)))
            samples[series] = sample
    for family, samples in sums.values():
        family.samples = list(samples.values())
    return [family for family, _ in sums.values()]


class _Scrape(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return summed(self._families)  # the format wants each name once


def exposition(families: list[Metric], accept: str) -> tuple[bytes, str]:
    """The text, and its media type."""
    encode, media_type = choose_encoder(accept)
    return encode(_Scrape(families)), media_type
