"""What to admit and what to evict. A policy sees keys and sizes, never memory or streams."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable


class Policy:
    """The base admits everything and evicts nothing."""

    evicts = False
    selects = False  # whether `admit` ever refuses

    def admit(self, key: str, size: int) -> bool:
        """Asked on every miss, before room is looked for."""
        return True

    def retract(self, key: str) -> None:
        """The last `admit` for this key came to nothing, and is not to count."""

    def insert(self, key: str, size: int) -> None:
        """The key was stored, or was named as a victim and had to stay."""

    def touch(self, keys: Iterable[str]) -> None:
        """Hits."""

    def remove(self, key: str) -> None:
        """The key left without being named as a victim."""

    def victim(self) -> str | None:
        """Names the next key to evict, and forgets it."""
        return None

    def reset(self) -> None:
        """The cache was cleared."""


class Lru(Policy):
    """Evicts what was used longest ago."""

    evicts = True

    def __init__(self) -> None:
        self._order: OrderedDict[str, int] = OrderedDict()
        self.insert = self._order.__setitem__  # type: ignore[assignment]  # spares a Python call

    def touch(self, keys: Iterable[str]) -> None:
        deque(map(self._order.move_to_end, keys), maxlen=0)

    def remove(self, key: str) -> None:
        del self._order[key]

    def victim(self) -> str | None:
        return self._order.popitem(last=False)[0] if self._order else None


class S3Fifo(Policy):
    """Three queues that keep a scan from flushing the cache (S3-FIFO, Yang et al., 2023).

    New keys join a small queue, a tenth of the capacity. One that reaches its head moves to the
    main queue if it was hit meanwhile. Otherwise it is evicted and remembered as a ghost, and a
    ghost that comes back goes straight to the main queue. There, each hit, up to three, buys a
    key one more trip through the queue.
    """

    evicts = True

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._small: OrderedDict[str, int] = OrderedDict()
        self._main: OrderedDict[str, None] = OrderedDict()
        self._ghosts: OrderedDict[str, int] = OrderedDict()
        self._hits: dict[str, int] = {}
        self._small_bytes = self._ghost_bytes = 0

    def insert(self, key: str, size: int) -> None:
        self._hits[key] = 0
        if key in self._ghosts:
            self._ghost_bytes -= self._ghosts.pop(key)
            self._main[key] = None
        else:
            self._small[key] = size
            self._small_bytes += size

    def touch(self, keys: Iterable[str]) -> None:
        hits = self._hits
        for key in keys:
            hits[key] += hits[key] < 3

    def remove(self, key: str) -> None:
        del self._hits[key]
        self._small_bytes -= self._small.pop(key, 0)
        self._main.pop(key, None)

    def victim(self) -> str | None:
        while self._hits:
            if not self._main or self._small_bytes * 10 > self._capacity:
                key, size = self._small.popitem(last=False)
                self._small_bytes -= size
                if not self._hits[key]:
                    self._remember(key, size)
                    del self._hits[key]
                    return key
                self._hits[key] = 0
            else:
                key, _ = self._main.popitem(last=False)
                if not self._hits[key]:
                    del self._hits[key]
                    return key
                self._hits[key] -= 1
            self._main[key] = None
        return None

    def _remember(self, key: str, size: int) -> None:
        self._ghosts[key] = size
        self._ghost_bytes += size
        while self._ghost_bytes > self._capacity:
            self._ghost_bytes -= self._ghosts.popitem(last=False)[1]

    def reset(self) -> None:
        self._ghosts.clear()
        self._ghost_bytes = 0


class Threshold(Policy):
    """Admits sizes from the threshold up while there is room, and never evicts."""

    selects = True

    def __init__(self, threshold: int) -> None:
        self._threshold = threshold

    def admit(self, key: str, size: int) -> bool:
        return size >= self._threshold


class Largest(Policy):
    """Surveys one pass, storing nothing, then keeps the largest images that fit. Never evicts.

    The pass is over when one of the chosen comes again. Room that the chosen leave goes to
    whichever other images fit into it first.
    """

    selects = True

    def __init__(self, capacity: int, alignment: int) -> None:
        self._capacity = capacity
        self._alignment = alignment
        self.reset()

    def reset(self) -> None:
        self._surveying = True
        self._smallest_first: list[tuple[int, str]] = []
        self._chosen: dict[str, int] = {}
        self._room = self._capacity

    def admit(self, key: str, size: int) -> bool:
        if key in self._chosen:
            self._surveying = False
            self._smallest_first.clear()
            return True
        size += -size % self._alignment
        if size > (self._capacity if self._surveying else self._room):
            return False
        self._chosen[key] = size
        self._room -= size
        if self._surveying:
            heapq.heappush(self._smallest_first, (size, key))
            while self._room < 0:
                self._room += self._chosen.pop(heapq.heappop(self._smallest_first)[1], 0)
        return not self._surveying

    def remove(self, key: str) -> None:
        self._room += self._chosen.pop(key, 0)

    retract = remove


def make_policy(name: str, capacity: int, alignment: int, threshold: int = 0) -> Policy:
    policies = {
        "lru": Lru(),
        "s3fifo": S3Fifo(capacity),
        "threshold": Threshold(threshold),
        "largest": Largest(capacity - capacity % alignment, alignment),
    }
    return policies[name]
