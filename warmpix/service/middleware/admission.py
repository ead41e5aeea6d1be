"""Refuses a request at once while the service is full."""

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmpix.errors import OverloadedError
from warmpix.service.load import Load, Ticket
from warmpix.service.metrics import timed
from warmpix.service.middleware.scope import route_path
from warmpix.service.problems import Problem

PROGRESS_BYTES = 64 << 10  # what a client must move in each stall_timeout

_LONGEST_WRITE = 64 << 20  # uvloop gives up on one of 2 GiB
_TICKET = "warmpix.ticket"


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
