"""What to admit and what to evict. A policy sees slots, keys and sizes, never memory or streams."""

import heapq

import numpy as np
from numpy.typing import NDArray

from warmpix.cache.bounded_map import BoundedMap
from warmpix.cache.columns import KEY_WORDS, Columns, grown
from warmpix.cache.queues import Queues
from warmpix.core.images import bytes_of
from warmpix.device.base import ALIGNMENT, NO_ROWS, Ints


class Policy:
    """A cache policy, over arrays of slots. The base admits everything and evicts nothing."""

    evicts = False

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    @property
    def nbytes(self) -> int:
        """The size of the policy's own records."""
        return 0

    def grow(self) -> None:
        """Lengthens the policy's arrays to match the columns."""

    def admit(self, slots: Ints) -> NDArray[np.bool_] | None:
        """Which of these misses to look for room for. None stands for all."""
        return None

    def retract(self, slots: Ints) -> None:
        """Undoes the last `admit` of these slots, which came to nothing."""

    def insert(self, slots: Ints) -> None:
        """Adds slots that were just stored, or whose eviction was deferred until now."""

    def touch(self, slots: Ints) -> None:
        """Notes a hit on each slot."""

    def remove(self, slots: Ints) -> None:
        """Drops those of the slots that are in the policy."""

    def evict(self, slots: Ints) -> None:
        """Drops slots that are evicted to make room."""
        self.remove(slots)

    def victims(self, wanted: int, more: int) -> Ints:
        """Names the next to evict, to about `wanted` bytes and then `more` slots."""
        return NO_ROWS

    def reset(self) -> None:
        """Starts afresh, after the cache was cleared."""


class Lru(Policy):
    """Evicts what was used longest ago."""

    evicts = True

    def __init__(self, columns: Columns) -> None:
        super().__init__(columns)
        self._queues = Queues()

    @property
    def nbytes(self) -> int:
        return self._queues.nbytes

    def grow(self) -> None:
        self._queues.grow(len(self._columns))

    def insert(self, slots: Ints) -> None:
        self._queues.append(slots)

    def touch(self, slots: Ints) -> None:
        self._queues.renew(slots)

    def remove(self, slots: Ints) -> None:
        self._queues.discard(slots)

    def victims(self, wanted: int, more: int) -> Ints:
        return self._queues.peek(self._columns.sizes, wanted, more)


class S3Fifo(Policy):
    """Three queues that keep a scan from flushing the cache (S3-FIFO, Yang et al., 2023).

    New keys join a small queue, a tenth of the capacity. One that reaches its head moves to the
    main queue if it was hit meanwhile. Otherwise it is evicted and remembered as a ghost, and a
    ghost that comes back goes straight to the main queue. There, each hit, up to three, buys a
    key one more trip through the queue.
    """

    evicts = True
    _SMALL, _MAIN = 0, 1
    _MOST_HITS = 3

    def __init__(self, columns: Columns, capacity: int) -> None:
        super().__init__(columns)
        self._capacity, self._queues = capacity, Queues()
        self._hits, self._is_small = np.zeros(0, np.int8), np.zeros(0, np.bool_)
        self._small_bytes = 0
        self.reset()

    def reset(self) -> None:
        self._ghosts = BoundedMap(1, self._capacity)  # each with `_ghost_bytes` as it was before it
        self._ghost_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._queues.nbytes + self._ghosts.nbytes + 2 * len(self._hits)

    def grow(self) -> None:
        length = len(self._columns)
        self._queues.grow(length)
        self._hits, self._is_small = grown(self._hits, length), grown(self._is_small, length)

    def insert(self, slots: Ints) -> None:
        places, births = self._ghosts.get(self._columns.keys.take(slots, 0))
        returning = places[self._ghost_bytes - births[:, 0] <= self._capacity]
        self._hits[slots] = 0
        if len(returning):
            self._queues.append(slots[returning], self._MAIN)
            slots = np.delete(slots, returning)
        self._queues.append(slots, self._SMALL)
        self._is_small[slots] = True
        self._small_bytes += int(self._columns.sizes[slots].sum())

    def touch(self, slots: Ints) -> None:
        self._hits[slots] = np.minimum(self._hits[slots] + 1, self._MOST_HITS)

    def remove(self, slots: Ints) -> None:
        self._queues.discard(slots)
        self._leave_small(slots[self._is_small[slots]])

    def _leave_small(self, slots: Ints) -> None:
        self._is_small[slots] = False
        self._small_bytes -= int(self._columns.sizes[slots].sum())

    def evict(self, slots: Ints) -> None:
        if len(ghosts := slots[self._is_small[slots]]):
            sizes = self._columns.sizes[ghosts]
            births, weight = self._ghost_bytes + sizes.cumsum() - sizes, int(sizes.sum())
            self._ghosts.put(self._columns.keys.take(ghosts, 0), births[:, None], weight)
            self._ghost_bytes += weight
        self.remove(slots)

    def victims(self, wanted: int, more: int) -> Ints:
        queues, sizes = self._queues, self._columns.sizes
        while True:
            excess = self._small_bytes - self._capacity // 10
            if small := excess > 0 or queues.is_empty(self._MAIN):
                oldest = queues.peek(sizes, min(wanted, excess) if excess > 0 else wanted, more)
            else:
                oldest = queues.peek(sizes, wanted, more, self._MAIN)
            was_hit = self._hits[oldest] > 0
            spared, victims = oldest[was_hit], oldest[~was_hit]
            if small:
                self._leave_small(spared)
            self._hits[spared] = 0 if small else self._hits[spared] - 1
            queues.append(spared, self._MAIN)
            if len(victims) or not len(oldest):
                return victims


class Threshold(Policy):
    """Admits sizes from the threshold up while there is room, and never evicts."""

    def __init__(self, columns: Columns, threshold: int) -> None:
        super().__init__(columns)
        self._threshold = threshold

    def admit(self, slots: Ints) -> NDArray[np.bool_]:
        return bytes_of(self._columns.layouts.take(slots, 0)) >= self._threshold


class Largest(Policy):
    """Surveys one pass, storing nothing, then keeps the largest images that fit. Never evicts.

    The pass is over when one of the chosen comes again. Room that the chosen leave goes to
    whichever other images fit into it first. Unlike the others, it takes its misses one by one.
    """

    _BYTES_PER_CHOICE = 170  # a key, a size and their place in a dict

    def __init__(self, columns: Columns, capacity: int) -> None:
        super().__init__(columns)
        self._capacity = capacity
        self.reset()

    @property
    def nbytes(self) -> int:
        return self._BYTES_PER_CHOICE * len(self._chosen)

    def reset(self) -> None:
        self._surveying = True
        self._smallest_first: list[tuple[int, bytes]] = []
        self._chosen: dict[bytes, int] = {}
        self._room = self._capacity

    def _keys_of(self, slots: Ints) -> list[bytes]:
        rows = self._columns.keys.take(slots, 0)
        keys: list[bytes] = rows.view(f"V{8 * KEY_WORDS}")[:, 0].tolist()
        return keys

    def admit(self, slots: Ints) -> NDArray[np.bool_]:
        sizes = self._columns.sizes[slots].tolist()
        return np.array(list(map(self._admit_one, self._keys_of(slots), sizes)), bool)

    def _admit_one(self, key: bytes, size: int) -> bool:
        if key in self._chosen:
            self._surveying = False
            self._smallest_first.clear()
            return True
        if size > (self._capacity if self._surveying else self._room):
            return False
        self._chosen[key] = size
        self._room -= size
        if self._surveying:
            heapq.heappush(self._smallest_first, (size, key))
            while self._room < 0:
                self._room += self._chosen.pop(heapq.heappop(self._smallest_first)[1], 0)
        return not self._surveying

    def remove(self, slots: Ints) -> None:
        self._room += sum(self._chosen.pop(key, 0) for key in self._keys_of(slots))

    retract = remove


def make_policy(name: str, columns: Columns, capacity: int, threshold: int) -> Policy:
    match name:
        case "s3fifo":
            return S3Fifo(columns, capacity)
        case "threshold":
            return Threshold(columns, threshold)
        case "largest":
            return Largest(columns, capacity - capacity % ALIGNMENT)
    return Lru(columns)
