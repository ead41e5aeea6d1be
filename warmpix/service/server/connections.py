"""Ends requests whose client has left, and connections that would hold memory for ever."""

import asyncio
import contextlib
import fcntl
import logging
import re
import sys
import termios
from collections.abc import Awaitable
from typing import Any, NamedTuple, cast

from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from warmpix.errors import StalledError
from warmpix.service.load import Load
from warmpix.service.middleware.admission import PROGRESS_BYTES
from warmpix.service.middleware.scope import CANCELLED_FOR

_LONGEST_HEAD = 64 << 10
_MOST_PIPELINED = 64
_MOST_TIMEOUTS = 8  # that the rest of a transfer may take, while the service is full
# The parser would take the body of such a request for HTTP/2. Declining the offer is allowed.
_OFFER_OF_HTTP2 = re.compile(rb"\r\nupgrade: *h2c *(?=\r\n)", re.IGNORECASE)

log = logging.getLogger("warmpix")


class _Snapshot(NamedTuple):
    """A connection at one moment."""

    state: object  # changes with each request, and each of its stages
    received: int
    to_receive: int  # of a body that the service waits for
    to_send: int  # of an answer that waits for its client
    refusals: int  # by the whole service

    def has_stalled_since(self, former: "_Snapshot") -> bool:
        return (
            self.received // PROGRESS_BYTES == former.received // PROGRESS_BYTES
            and self.to_send // PROGRESS_BYTES == former.to_send // PROGRESS_BYTES
        )

    def is_in_the_way_since(self, former: "_Snapshot") -> bool:
        """Whether requests were refused, while this transfer came hardly nearer to its end."""
        if self.refusals == former.refusals:
            return False
        if self.to_send and former.to_send:
            return self.to_send > _MOST_TIMEOUTS * (former.to_send - self.to_send)
        moved = self.received - former.received
        return former.to_receive > 0 and self.to_receive > _MOST_TIMEOUTS * moved


class _Transport:
    """Sends an answer's head with its body, which saves a system call and a client's waking.

    It drops writes once closed, as uvloop would raise before uvicorn knew of that.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self.awaits_head = False  # of an answer that has a body if it succeeds
        self._head = b""

    def __getattr__(self, name: str) -> object:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        head, self._head = self._head, b""
        is_first, self.awaits_head = self.awaits_head, False
        if is_first and data.startswith(b"HTTP/1.1 200"):
            self._head = data
        elif not self.is_closing():
            self._transport.writelines((head, data) if head else (data,))


class _WatchedConnection(HttpToolsProtocol):
    """Closes when a head is too long or never ends, when too many requests wait their turn, or
    when an answer is not being read, or when a slow transfer keeps others out.

    Closing cancels the request that is being served.
    """

    patience: float
    load: Load
    _received = 0
    _body = 0  # bytes of the latest request's
    _head = 0  # bytes since the last that belonged to a body: a head, or trailers
    _in_body = False
    _served: RequestResponseCycle  # `cycle` may be a later one, which waits its turn
    _task: asyncio.Task[Any] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._writer = _Transport(transport)
        super().connection_made(cast(asyncio.Transport, self._writer))
        self.app = self._serve
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)
        self._cancel(ClientDisconnect())
        del self.app  # which closes a cycle

    def _serve(self, scope: Any, receive: Any, send: Any) -> Awaitable[None]:
        """Notes the request's task. A task that watched for its client would slow every request."""
        self._served, self._task = send.__self__, asyncio.current_task()
        self._writer.awaits_head = scope["method"] != "HEAD"
        return cast(Awaitable[None], self.config.loaded_app(scope, receive, send))

    def _cancel(self, cause: Exception) -> None:
        if self._task and self._task.cancel():
            cast(dict[str, Any], self._served.scope).setdefault(CANCELLED_FOR, cause)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self._head += len(data)
        if not self._in_body:
            offer = _OFFER_OF_HTTP2.search(data, 0, data.find(b"\r\n\r\n") + 2)
            data = data[: offer.start()] + data[offer.end() :] if offer else data
        super().data_received(data)
        if self._head > _LONGEST_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The request's head is longer than {_LONGEST_HEAD:,} bytes.")

    def on_headers_complete(self) -> None:
        self._head, self._body, self._in_body = 0, 0, True
        if len(self.pipeline) < _MOST_PIPELINED and not self.transport.is_closing():
            super().on_headers_complete()
        else:
            self.pipeline.clear()
            self.transport.abort()

    def on_body(self, body: bytes) -> None:
        self._head = 0
        self._body += len(body)
        cycle: Any = self.cycle
        if not cycle.body:
            cycle.body = b""  # a first piece then reaches the application without two copies
        elif type(cycle.body) is bytes:
            cycle.body = bytearray(cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body = False
        super().on_message_complete()
        self.flow.resume_reading()  # or the client could leave unnoticed

    def _to_send(self) -> int:
        """Counts unsent bytes, the kernel's too: our buffer moves only when that one has room."""
        size = self.transport.get_write_buffer_size()
        if size:
            size += self._served.expected_content_length if self._task else 0
            with contextlib.suppress(OSError):
                descriptor = self.transport.get_extra_info("socket").fileno()
                queued = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
                size += int.from_bytes(queued, sys.byteorder)
        return size

    def _to_receive(self) -> int:
        """Counts the body's bytes to come. One of unknown length is taken to be half done."""
        if not self._in_body or self.pipeline or self.flow.read_paused:
            return 0
        declared = dict(self.headers).get(b"content-length")
        return int(declared) - self._body if declared else self._body

    def _watch(self, former: _Snapshot | None) -> None:
        working = self.cycle is not None and not self.cycle.response_complete
        idle = self.timeout_keep_alive_task is not None
        left = self._to_receive() if working else 0, self._to_send()
        now = _Snapshot((self._task, working, idle), self._received, *left, sum(self.load.refusals))
        self._timer: asyncio.TimerHandle = self.loop.call_later(self.patience, self._watch, now)
        if former is None or now.state != former.state:
            return
        if now.has_stalled_since(former) and (now.to_send or not (working or idle)):
            self.transport.abort()
        elif now.is_in_the_way_since(former):
            reason = (
                f"the service is full, and at its pace this transfer would take more than "
                f"{_MOST_TIMEOUTS} times stall_timeout, which is {self.patience:g} seconds"
            )
            log.warning("dropped a slow client: %s", reason)
            if now.to_send:
                self.transport.abort()
            else:
                self._cancel(StalledError(reason))


def watched_connections(stall_timeout: float, load: Load) -> type[asyncio.Protocol]:
    return type("Watched", (_WatchedConnection,), {"patience": stall_timeout, "load": load})
