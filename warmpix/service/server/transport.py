"""Writes large answers without holding the GIL."""

import asyncio
import contextlib
import os

_LARGE = 64 << 10


class DirectTransport:
    """Stands in for a plain socket's transport, as far as one answer uses it.

    uvloop keeps the GIL while the kernel copies, which is most of a busy event loop's time. The
    thread that feeds the GPU would then get on only when the loop is idle.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._descriptor = transport.get_extra_info("socket").fileno()
        self.is_closing, self.close = transport.is_closing, transport.close

    def __getattr__(self, name: str) -> object:
        return getattr(self._transport, name)

    def write(self, data: bytes | memoryview) -> None:
        transport = self._transport
        if transport.is_closing():  # the descriptor may be another connection's by now
            return
        if len(data) > _LARGE and not transport.get_write_buffer_size():
            with contextlib.suppress(OSError):  # the transport will meet it too, and knows its ways
                data = memoryview(data)[os.write(self._descriptor, data) :]
        if data:
            transport.write(data)
