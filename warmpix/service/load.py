"""Bounds on what all requests together may hold. Past one, a request is refused at once."""

import sys
import threading
from typing import Self

from warmpix.errors import OverloadedError


class Load:
    def __init__(
        self, pixels: int, requests: int = sys.maxsize, body_bytes: int = sys.maxsize
    ) -> None:
        self.limits = {"requests": requests, "bytes": body_bytes, "pixels": pixels}
        self.held = dict.fromkeys(self.limits, 0)
        self.lock = threading.RLock()  # a finalizer may end a ticket

    def stats(self) -> dict[str, int]:
        return {f"{kind}_in_flight": amount for kind, amount in self.held.items()}


class Ticket:
    """One request's share of the load, until its scope ends. Any thread may add to it.

    While the others hold no more than an eighth of a limit, a request may pass it. Otherwise one
    that the other limits allow could never be served beside steady traffic.
    """

    def __init__(self, load: Load) -> None:
        self._load = load
        self._held: dict[str, int] | None = dict.fromkeys(load.limits, 0)

    def _take(self, kind: str, amount: int, keep: bool = True) -> None:
        load = self._load
        with load.lock:
            if self._held is None:
                raise OverloadedError("the request was given up")
            held, limit = load.held[kind], load.limits[kind]
            if amount and held + amount > limit and held - self._held[kind] > limit // 8:
                raise OverloadedError(
                    f"the service is full: max_{kind}_in_flight is {limit:,}; try again shortly"
                )
            if keep:
                load.held[kind] += amount
                self._held[kind] += amount

    def take_body(self, size: int, keep: bool = True) -> None:
        self._take("bytes", size, keep)

    def take_answer(self, size: int) -> None:
        """Three bytes count as a pixel, whatever their type."""
        self._take("pixels", -(-size // 3))

    def __enter__(self) -> Self:
        self._take("requests", 1)
        return self

    def __exit__(self, *error: object) -> None:
        with self._load.lock:
            for kind, amount in (self._held or {}).items():
                self._load.held[kind] -= amount
            self._held = None
