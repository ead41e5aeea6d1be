"""The engine's own statistics. The cache counts the rest."""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals = dict.fromkeys(("misses", "decodes", "failures", "coalesced"), 0)
        self._labelled = {
            name: Counter[str]()
            for name in ("decodes_by_decoder", "fallbacks", "lossy_conversions")
        }

    def add(self, name: str, amount: int) -> None:
        with self._lock:
            self._totals[name] += amount

    def add_labels(self, name: str, labels: Iterable[str]) -> None:
        with self._lock:
            self._labelled[name].update(labels)

    def add_decodes(self, decoder: str, amount: int) -> None:
        with self._lock:
            self._totals["decodes"] += amount
            self._labelled["decodes_by_decoder"][decoder] += amount

    def stats(self) -> dict[str, Any]:
        with self._lock:
            return self._totals | {name: dict(counts) for name, counts in self._labelled.items()}
