"""Drops the connections that would hold memory for ever, in ways that no route can see."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from warmpix.service.load import PROGRESS_BYTES

_LONGEST_HEAD = 64 << 10


class _Watched(HttpToolsProtocol):
    """Closes when a head is too long or never ends, or when an answer is not being read."""

    patience: float
    _received = 0
    _head = 0  # bytes since the last that belonged to a body: a head, or trailers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self._head += len(data)
        super().data_received(data)
        if self._head > _LONGEST_HEAD:
            self.send_400_response(f"The request's head is longer than {_LONGEST_HEAD:,} bytes.")

    def on_headers_complete(self) -> None:
        self._head = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head = 0
        super().on_body(body)

    def _watch(self, former: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        working = self.cycle is not None and not self.cycle.response_complete
        idle = self.timeout_keep_alive_task is not None
        progress = (
            self.cycle,
            working,
            idle,
            self._received // PROGRESS_BYTES,
            unsent // PROGRESS_BYTES,
        )
        if progress == former and (unsent or not (working or idle)):
            self.transport.abort()
        else:
            self._timer: asyncio.TimerHandle = self.loop.call_later(
                self.patience, self._watch, progress
            )


def watched_connections(stall_timeout: float) -> type[asyncio.Protocol]:
    return type("Watched", (_Watched,), {"patience": stall_timeout})
