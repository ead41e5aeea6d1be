"""One decode for each key, however many callers miss it at once."""

import threading
from collections import Counter
from collections.abc import Sequence

from warmpix.cache import Cache, Entry
from warmpix.engine.requests import Request
from warmpix.errors import NotCachedError
from warmpix.keys import Key
from warmpix.sources import Item


class Flights:
    """The keys being decoded. Whoever `claim`s a key must `land` or `crash` it.

    Later callers for the same key are handed the same outcome, also when the cache cannot keep
    it. They count as hits: nothing is decoded for them.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._waiting: dict[str, tuple[tuple[Request, int], ...]] = {}
        self._counts = Counter(misses=0, decodes=0, failures=0, coalesced=0)
        self._decodes_by_decoder: Counter[str] = Counter()
        self._fallbacks: Counter[str] = Counter()

    def look_up(self, request: Request, indices: Sequence[int], keys: Sequence[str]) -> list[int]:
        """Delivers the hits. Returns the places in `keys` of the others."""
        return self._deliver_hits(request, indices, self._cache.acquire(keys))

    @staticmethod
    def _deliver_hits(
        request: Request, indices: Sequence[int], found: Sequence[Entry | None]
    ) -> list[int]:
        hits = [entry for entry in found if entry is not None]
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

    def claim(
        self, request: Request, items: Sequence[Item], keys: Sequence[Key], owned: dict[str, Item]
    ) -> list[int]:
        """Delivers hits and joins flights. The rest are added to `owned`, and their places in
        `items` returned."""
        mine = []
        waiting = self._waiting
        with self._lock:  # around the look-up too, or a flight could land unseen in between
            found = self._cache.acquire(keys)
            fresh: dict[str, tuple[()]] = dict.fromkeys(keys, ())
            if not any(found) and len(fresh) == len(keys) and waiting.keys().isdisjoint(fresh):
                owned.update(zip(keys, items, strict=True))
                waiting.update(fresh)
                self._counts["misses"] += len(keys)
                return list(range(len(keys)))
            for place, (item, entry) in enumerate(zip(items, found, strict=True)):
                if entry is not None:
                    continue
                if item.key in waiting:
                    waiting[item.key] += ((request, item.index),)
                    self._counts["coalesced"] += 1
                else:
                    owned[item.key] = item
                    waiting[item.key] = ()
                    mine.append(place)
            self._counts["misses"] += len(mine)
        self._deliver_hits(request, [item.index for item in items], found)
        return mine

    def land(self, request: Request, indices: Sequence[int], entries: Sequence[Entry]) -> None:
        """Hands published entries, and the writer's holds on them, to all who asked."""
        with self._lock:
            joined = [
                (entry, others) for entry in entries if (others := self._waiting.pop(entry.key))
            ]
            self._counts["decodes"] += len(entries)
            self._decodes_by_decoder[entries[0].decoder] += len(entries)
        for entry, others in joined:
            for other, index in others:
                self._cache.share(entry)
                other.deliver([index], [entry], entry.resident)
        request.deliver(indices, entries, False)

    def crash(self, request: Request, item: Item, error: BaseException) -> None:
        with self._lock:
            others = self._waiting.pop(item.key)
            self._counts["misses"] += len(others)
            self._counts["failures"] += 1 + len(others)
        for other, index in ((request, item.index), *others):
            other.fail(index, item.key, error)

    def refuse(self, request: Request, index: int, error: BaseException) -> None:
        """Fails a source that never got as far as a key."""
        with self._lock:
            self._counts["failures"] += 1
        request.fail(index, None, error)

    def count_fallback(self, reason: str) -> None:
        with self._lock:
            self._fallbacks[reason] += 1

    def stats(self) -> dict[str, object]:
        with self._lock:
            return {
                **self._counts,
                "decodes_by_decoder": dict(self._decodes_by_decoder),
                "fallbacks": dict(self._fallbacks),
            }
