"""Bounds on what all requests together may hold. Past one, a request is refused at once."""

import threading
from typing import Self

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmpix.errors import OverloadedError
from warmpix.service.access import route_path
from warmpix.service.metrics import timed
from warmpix.service.problems import Problem
from warmpix.settings import EngineSettings, ServiceSettings

PROGRESS_BYTES = 64 << 10  # what a client must move in each stall_timeout
BODY_IS_HERE = "warmpix.body_is_here"  # in a scope: its server holds all the rest of the body

_LONGEST_WRITE = 64 << 20  # uvloop gives up on one of 2 GiB
_TICKET = "warmpix.ticket"


class Load:
    def __init__(self, settings: ServiceSettings, engine_settings: EngineSettings) -> None:
        self.stall_timeout = settings.stall_timeout
        self.limits = {
            "requests": settings.max_requests_in_flight,
            "bytes": settings.max_bytes_in_flight,
            "pixels": engine_settings.max_pixels_in_flight,
        }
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
        self.load = load
        self._held: dict[str, int] | None = dict.fromkeys(load.limits, 0)

    def _take(self, kind: str, amount: int, keep: bool = True) -> None:
        load = self.load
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
        with self.load.lock:
            for kind, amount in (self._held or {}).items():
                self.load.held[kind] -= amount
            self._held = None


def ticket_of(request: Request) -> Ticket:
    ticket: Ticket = request.scope[_TICKET]
    return ticket


class Admission:
    """Gives each request a ticket, which lasts until its answer has left this process."""

    def __init__(self, app: ASGIApp, load: Load, exempt: frozenset[str]) -> None:
        self._app, self._load, self._exempt = app, load, exempt

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in self._exempt:
            await self._app(scope, receive, send)
            return

        async def send_and_wait(message: Message) -> None:
            body = message.get("body", b"")
            if len(body) > PROGRESS_BYTES and not message.get("more_body"):
                with timed("send"):  # a server waits for its buffer only before the next message
                    for start in range(0, len(body), _LONGEST_WRITE):
                        piece = body[start : start + _LONGEST_WRITE]
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
                    await send({"type": "http.response.body"})
            else:
                await send(message)

        try:
            with Ticket(self._load) as scope[_TICKET]:
                await self._app(scope, receive, send_and_wait)
        except OverloadedError as error:
            await Problem.of(error).send(scope, receive, send)
