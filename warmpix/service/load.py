"""Bounds on what all requests together may hold. Past one, a request is refused at once."""

import sys
import threading
from typing import Self

from warmpix.errors import OverloadedError
from warmpix.settings import EngineSettings, ServiceSettings

_KINDS = "requests", "bytes", "pixels"


class Load:
    """Processes that share a `table` share the limits.

    Each has a seat, and writes only its own counts. So there is no lock that a killed one could
    take with it.
    """

    def __init__(
        self,
        pixels: int,
        requests: int = sys.maxsize,
        body_bytes: int = sys.maxsize,
        table: memoryview | None = None,
        seat: int = 0,
    ) -> None:
        self.limits = dict(zip(_KINDS, (requests, body_bytes, pixels), strict=True))
        counts = (table or memoryview(bytearray(self.table_bytes(1)))).cast("q")
        self.counts = {kind: counts[at :: len(_KINDS)] for at, kind in enumerate(_KINDS)}
        self.seat = seat
        self.lock = threading.RLock()  # a finalizer may end a ticket

    @classmethod
    def of(
        cls,
        engine: EngineSettings,
        service: ServiceSettings,
        table: memoryview | None = None,
        seat: int = 0,
    ) -> Self:
        limits = service.max_requests_in_flight, service.max_bytes_in_flight
        return cls(engine.max_pixels_in_flight, *limits, table, seat)

    @staticmethod
    def table_bytes(seats: int) -> int:
        return 8 * len(_KINDS) * seats

    def vacate(self, seat: int) -> None:
        """For a process that has ended."""
        for counts in self.counts.values():
            counts[seat] = 0

    def stats(self) -> dict[str, int]:
        return {f"{kind}_in_flight": sum(counts) for kind, counts in self.counts.items()}


class Ticket:
    """One request's share of the load, until its scope ends. Any thread may add to it.

    While the others hold no more than an eighth of a limit, a request may pass it. Otherwise one
    that the other limits allow could never be served beside steady traffic.
    """

    __slots__ = ("_held", "_load")

    def __init__(self, load: Load) -> None:
        self._load = load
        self._held: dict[str, int] | None = {}

    def _take(self, kind: str, amount: int, keep: bool = True) -> None:
        load, kept = self._load, amount if keep else 0
        counts, limit = load.counts[kind], load.limits[kind]
        with load.lock:
            if self._held is None:
                raise OverloadedError("the request was given up")
            counts[load.seat] += kept  # first, so that of two processes at least one sees both
            held, own = sum(counts) - kept, self._held.get(kind, 0)
            if amount and held + amount > limit and held - own > limit // 8:
                counts[load.seat] -= kept
                raise OverloadedError(
                    f"the service is full: max_{kind}_in_flight is {limit:,}; try again shortly"
                )
            self._held[kind] = own + kept

    def take_body(self, size: int, keep: bool = True) -> None:
        self._take("bytes", size, keep)

    def take_answer(self, size: int) -> None:
        """Three bytes count as a pixel, whatever their type."""
        self._take("pixels", -(-size // 3))

    def end(self) -> None:
        load = self._load
        with load.lock:
            for kind, amount in (self._held or {}).items():
                load.counts[kind][load.seat] -= amount
            self._held = None

    def __enter__(self) -> Self:
        self._take("requests", 1)
        return self

    def __exit__(self, *error: object) -> None:
        self.end()
