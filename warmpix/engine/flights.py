"""One decode for each key, however many callers miss it at once."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence

from warmpix.cache import Cache, Entry
from warmpix.engine.requests import Request
from warmpix.errors import NotCachedError
from warmpix.keys import Key

_RUN_OF_MISSES = 8


class Flights:
    """The keys being decoded. Whoever `claim`s a key must `land` or `crash` it.

    Later callers for the same key are handed the same outcome, also when the cache cannot keep
    it. They count as hits: nothing is decoded for them.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._flying: set[str] = set()
        self._waiting: dict[str, list[tuple[Request, int]]] = {}
        self._counts = {"misses": 0, "decodes": 0, "failures": 0, "coalesced": 0}
        self._decodes_by_decoder: defaultdict[str, int] = defaultdict(int)
        self._fallbacks: defaultdict[str, int] = defaultdict(int)
        self._losses: Counter[str] = Counter()
        self._recent_misses = 0  # since the last claim of which half or more were hits

    @property
    def expects_misses(self) -> bool:
        """Whether the next claim is likely to be for new keys."""
        return self._recent_misses >= _RUN_OF_MISSES

    def look_up(self, request: Request, indices: Sequence[int], keys: Sequence[str]) -> list[int]:
        """Delivers the hits. Returns the places in `keys` of the others."""
        return self._deliver_hits(request, indices, self._cache.acquire(keys))

    @staticmethod
    def _deliver_hits(
        request: Request, indices: Sequence[int], found: Sequence[Entry | None]
    ) -> list[int]:
        hits = list(filter(None, found))
        if len(hits) == len(found):
            if hits:
                request.deliver(indices, hits, True)
            return []
        if hits:
            request.deliver([i for i, e in zip(indices, found, strict=True) if e], hits, True)
        return [place for place, entry in enumerate(found) if entry is None]

    def refuse_key(self, request: Request, index: int, key: Key) -> None:
        with self._lock:
            self._counts["misses"] += 1
        request.fail(index, key, NotCachedError.of(key))

    def claim(self, request: Request, indices: Sequence[int], keys: Sequence[Key]) -> list[int]:
        """Delivers hits and joins flights. Returns the places of the rest, which are claimed."""
        flying, distinct = self._flying, set(keys)
        with self._lock:  # around the look-up too, or a flight could land unseen in between
            found = self._cache.acquire(keys)
            if not any(found) and len(distinct) == len(keys) and flying.isdisjoint(distinct):
                flying |= distinct  # a cold batch takes no step in Python for each key
                self._counts["misses"] += len(keys)
                self._recent_misses += len(keys)
                return list(range(len(keys)))
            mine = []
            for place, (key, entry) in enumerate(zip(keys, found, strict=True)):
                if entry is not None:
                    continue
                if key in flying:
                    self._waiting.setdefault(key, []).append((request, indices[place]))
                    self._counts["coalesced"] += 1
                else:
                    flying.add(key)
                    mine.append(place)
            self._counts["misses"] += len(mine)
            self._recent_misses = (self._recent_misses + len(mine)) * (2 * len(mine) > len(keys))
        self._deliver_hits(request, indices, found)
        return mine

    def land(self, request: Request, indices: Sequence[int], entries: Sequence[Entry]) -> None:
        """Hands published entries, and the writer's holds on them, to all who asked."""
        waiting = self._waiting
        with self._lock:
            self._flying.difference_update([entry.key for entry in entries])
            joined = (
                [(e, waiting.pop(e.key)) for e in entries if e.key in waiting] if waiting else []
            )
            self._counts["decodes"] += len(entries)
            self._decodes_by_decoder[entries[0].decoder] += len(entries)
        for entry, others in joined:
            for other, index in others:
                self._cache.share(entry)
                other.deliver([index], [entry], entry.resident)
        request.deliver(indices, entries, False)

    def crash(self, request: Request, index: int, key: Key, error: BaseException) -> None:
        with self._lock:
            self._flying.remove(key)
            others = self._waiting.pop(key, [])
            self._counts["misses"] += len(others)
            self._counts["failures"] += 1 + len(others)
        for other, place in ((request, index), *others):
            other.fail(place, key, error)

    def refuse(self, request: Request, index: int, error: BaseException) -> None:
        """Fails a source that never got as far as a key."""
        with self._lock:
            self._counts["failures"] += 1
        request.fail(index, None, error)

    def count_fallback(self, reason: str) -> None:
        with self._lock:
            self._fallbacks[reason] += 1

    def count_losses(self, kinds: Sequence[str]) -> None:
        with self._lock:
            self._losses.update(kinds)

    def stats(self) -> dict[str, object]:
        with self._lock:
            return {
                **self._counts,
                "decodes_by_decoder": dict(self._decodes_by_decoder),
                "fallbacks": dict(self._fallbacks),
                "lossy_conversions": dict(self._losses),
            }
