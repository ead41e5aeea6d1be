"""What the ends of the channels between a worker and the engine's process have in common.

A message is a method's name and its arguments. Those that are ready together travel as one
pickle. Files and pixels stay in the sender's arena: it lends the slice, and hears in a later pickle
that the receiver's last view of it is gone.
"""

import asyncio
import errno
import os
import pickle
import socket
import weakref
from collections import deque
from typing import Any, TypeAlias, cast

from warmpix.core.segments import receive_segment, send_segment
from warmpix.device.base import Bytes
from warmpix.errors import OverloadedError
from warmpix.service.workers.arena import OWN_SEGMENT, SegmentSlice

_LENGTH_BYTES = 8

Loan: TypeAlias = tuple[int, int]  # a slice's start and size


class _Borrowed(weakref.ref[Bytes]):
    """Watches the array behind a loan's views. A finalizer would take longer."""

    __slots__ = ("start",)
    start: int


class Channel:
    """Frames messages, and calls the methods that those it receives name, on one thread at a time.

    `theirs` is the other end's arena. Slices with a segment of their own send that by `side`, ahead
    of their messages.
    """

    def __init__(self, side: socket.socket, theirs: Bytes) -> None:
        self._side, self._theirs = side, theirs
        side.setblocking(False)
        self._received = bytearray()
        self._lent: dict[int, SegmentSlice] = {}
        self._borrowed: dict[int, _Borrowed] = {}
        self._returned: deque[_Borrowed] = deque()  # they append themselves, on any thread

    def connection_lost(self, exc: Exception | None) -> None:
        self._lent.clear()
        self._side.close()

    def frame(self, messages: list[tuple[Any, ...]]) -> bytes:
        """Packs messages, with the loans that have ended."""
        returned = [self._returned.popleft().start for _ in range(len(self._returned))]
        for start in returned:
            del self._borrowed[start]
        packed = pickle.dumps((returned, messages), pickle.HIGHEST_PROTOCOL)
        return len(packed).to_bytes(_LENGTH_BYTES) + packed

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])):
            returned, messages = pickle.loads(received[_LENGTH_BYTES:end])
            del received[:end]
            for start in returned:
                del self._lent[start]
            for name, *arguments in messages:
                getattr(self, name)(*arguments)

    def lend(self, shared: SegmentSlice) -> Loan:
        """Lends a slice to the other end. The next message must bring the loan, to be borrowed."""
        if shared.start != OWN_SEGMENT:
            self._lent[shared.start] = shared
        else:
            try:
                send_segment(self._side, b"s", shared.segment)
            except BlockingIOError:
                raise OverloadedError("the service's processes have fallen behind") from None
        return shared.start, len(shared.memory)

    def borrow(self, start: int, size: int) -> memoryview:
        """Views a loan's memory. It is returned when the last view is gone."""
        if start != OWN_SEGMENT:
            array = self._theirs[start : start + size]
            borrowed = self._borrowed[start] = _Borrowed(array, self._returned.append)
            borrowed.start = start
            return array.data
        _, segment = receive_segment(self._side, 1)
        if segment is None:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return segment.map().data


class LoopChannel(Channel, asyncio.Protocol):
    """A channel on an event loop, which sends the messages of each turn together."""

    def __init__(self, side: socket.socket, theirs: Bytes) -> None:
        super().__init__(side, theirs)
        self._loop, self.lost = asyncio.get_running_loop(), asyncio.Event()
        self._outgoing: list[tuple[Any, ...]] = []

    async def open(self, line: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=line)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost.set()

    def send(self, *message: Any) -> None:
        if not self._outgoing:
            self._loop.call_soon(self.flush)
        self._outgoing.append(message)

    def flush(self) -> None:
        messages, self._outgoing = self._outgoing, []
        if (messages or self._returned) and not self._transport.is_closing():
            self._transport.write(self.frame(messages))
