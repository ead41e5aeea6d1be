"""Bounds on what all requests together may hold. Past one, a request is refused at once."""

import sys
import threading
from typing import Self

from warmpix.errors import OverloadedError
from warmpix.settings import EngineSettings, ServiceSettings

_KINDS = "requests", "bytes", "pixels"
_COLUMNS = 2 * len(_KINDS) + 1  # what is held, what of that counts, and the refusals


class Load:
    """Counts the requests, bytes and pixels in flight. Processes that share a `table` share limits.

    Each writes only the counts at its own worker index. So there is no lock that a killed one could
    take with it.
    """

    def __init__(
        self,
        pixels: int,
        requests: int = sys.maxsize,
        body_bytes: int = sys.maxsize,
        table: memoryview | None = None,
        worker_index: int = 0,
    ) -> None:
        self.limits = dict(zip(_KINDS, (requests, body_bytes, pixels), strict=True))
        counts = (table or memoryview(bytearray(self.table_bytes(1)))).cast("q")
        self.refusals, *columns = (counts[at::_COLUMNS] for at in range(_COLUMNS))
        self.held = dict(zip(_KINDS, columns[::2], strict=True))
        self.counted = dict(zip(_KINDS, columns[1::2], strict=True))
        self.worker_index = worker_index
        self.lock = threading.RLock()  # a finalizer may end a ticket

    @classmethod
    def of(
        cls,
        engine: EngineSettings,
        service: ServiceSettings,
        table: memoryview | None = None,
        worker_index: int = 0,
    ) -> Self:
        limits = service.max_requests_in_flight, service.max_bytes_in_flight
        return cls(engine.max_pixels_in_flight, *limits, table, worker_index)

    @staticmethod
    def table_bytes(processes: int) -> int:
        return 8 * _COLUMNS * processes

    def vacate(self, worker_index: int) -> None:
        """Clears the counts of a process that has ended."""
        for counts in (*self.held.values(), *self.counted.values()):
            counts[worker_index] = 0

    def has_ample_room(self, size: int) -> bool:
        """Whether answers of so many bytes would all be admitted, however they are divided."""
        return sum(self.counted["pixels"]) + size // 3 < self.limits["pixels"] // 2

    def stats(self) -> dict[str, int]:
        return {f"{kind}_in_flight": sum(counts) for kind, counts in self.held.items()}


class Ticket:
    """One request's share of the load, until its scope ends. Any thread may add to it.

    Of bytes and pixels, a request must leave as much free as it holds, up to a quarter of the
    limit, so large ones leave room for smaller ones. While the others hold no more than an eighth,
    it may have any size, or one that the other limits allow could never be served. It then counts
    as half of the limit, which keeps out a second such request but not the usual ones.
    """

    __slots__ = ("_held", "_load")

    def __init__(self, load: Load) -> None:
        self._load = load
        self._held: dict[str, tuple[int, int]] | None = {}  # and what of it counts

    def _take(self, kind: str, amount: int, keep: bool = True) -> None:
        load = self._load
        counted, limit, index = load.counted[kind], load.limits[kind], load.worker_index
        with load.lock:
            if self._held is None:
                raise OverloadedError("the request was given up")
            former, former_count = self._held.get(kind, (0, 0))
            own = former + amount
            count = min(own, limit // 2 + 1) if keep else former_count
            counted[index] += count - former_count  # first, so that one of two processes sees both
            others = sum(counted) - count
            if amount and others > limit // 8:
                spare = 0 if kind == "requests" else min(own, limit // 4)
                if others + own + spare > limit:
                    counted[index] -= count - former_count
                    load.refusals[index] += 1
                    raise OverloadedError(
                        f"the service is full: max_{kind}_in_flight is {limit:,}; try again shortly"
                    )
            if keep:
                load.held[kind][index] += amount
                self._held[kind] = own, count

    def take_body(self, size: int, keep: bool = True) -> None:
        self._take("bytes", size, keep)

    def take_answer(self, size: int) -> None:
        """Admits an answer of `size` bytes. Three count as a pixel, whatever their type."""
        self._take("pixels", -(-size // 3))

    def end(self) -> None:
        load = self._load
        with load.lock:
            for kind, (amount, count) in (self._held or {}).items():
                load.held[kind][load.worker_index] -= amount
                load.counted[kind][load.worker_index] -= count
            self._held = None

    def __enter__(self) -> Self:
        self._take("requests", 1)
        return self

    def __exit__(self, *error: object) -> None:
        self.end()
