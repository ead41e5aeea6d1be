"""Hands results to processes on this machine in memory that they map. The blob is never exposed.

A client connects to a Unix socket and is given a session. Its HTTP requests name the session, and
their results are copied into buffers of that session's own. The socket carries only the buffers'
descriptors, and by closing tells that the client is gone.
"""

import contextlib
import itertools
import json
import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterable
from typing import Any

from warmpix.api.tensors import Tensor
from warmpix.device import Device
from warmpix.device.shared import GRANULE, SharedMemory, shared_memory
from warmpix.errors import OutOfMemoryError, SessionExpiredError, WarmpixError
from warmpix.service.sockets import listen_on_path

_MAX_SESSIONS = 256

log = logging.getLogger("warmpix")


def _expired() -> SessionExpiredError:
    return SessionExpiredError("the sharing session has ended; connect to the socket again")


class Session:
    """A buffer is lent from the moment it is filled until the client returns the loan.

    Loans have numbers of their own, so that returning one twice does no harm.
    """

    def __init__(self, device: Device, limit: int) -> None:
        self._device, self._limit = device, limit
        self._lock = threading.Lock()
        self._buffers: dict[int, SharedMemory] = {}
        self._loans: dict[int, int] = {}
        self._idle: set[int] = set()
        self._dropped: list[int] = []  # which the client has yet to hear of
        self._numbers = itertools.count()
        self._closed = False

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in list(self._buffers.values()))

    def lend(self, tensor: Tensor, returned: Iterable[int]) -> dict[str, Any]:
        """Copies `tensor` into a buffer. Blocks until it is there, so the client need not wait."""
        stream = tensor._live().stream
        with self._lock, self._device.active():
            if self._closed:
                raise _expired()
            self._idle.update(self._loans.pop(loan) for loan in self._loans.keys() & returned)
            number = self._buffer_for(tensor.nbytes)
            buffer = self._buffers[number]
            if tensor.nbytes:
                self._device.copy(buffer.address, tensor._address, tensor.nbytes, stream)
            stream.record().synchronize()
            dropped, self._dropped = self._dropped, []
            loan = next(self._numbers)
            self._loans[loan] = number
            return {"loan": loan, "number": number, "size": buffer.size, "dropped": dropped}

    def _buffer_for(self, size: int) -> int:
        fitting = [number for number in self._idle if self._buffers[number].size >= size]
        if fitting:
            number = min(fitting, key=lambda number: self._buffers[number].size)
            self._idle.remove(number)
            return number
        size = max(-(-size // GRANULE), 1) * GRANULE
        while self.size + size > self._limit:
            if not self._idle:
                raise OutOfMemoryError(
                    f"{size:,} more bytes would take this client past max_shared_size, "
                    f"{self._limit:,}; drop tensors that it holds, or raise the setting"
                )
            self._dropped.append(self._idle.pop())
            self._buffers.pop(self._dropped[-1]).close()
        number = next(self._numbers)
        self._buffers[number] = shared_memory(self._device, size)
        return number

    def export(self, number: int) -> int:
        with self._lock, self._device.active():
            return self._buffers[number].export()

    def close(self) -> None:
        with self._lock, self._device.active():
            self._closed = True
            self._idle.clear()
            while self._buffers:
                self._buffers.popitem()[1].close()


class Sharing:
    def __init__(self, device: Device, path: str, limit: int) -> None:
        self.path = os.path.abspath(path)
        self._device, self._limit = device, limit
        self._sessions: dict[str, Session] = {}
        self._peers: dict[socket.socket, threading.Thread] = {}
        self._closing = threading.Event()
        self._cleanup = contextlib.ExitStack()
        self._listener = self._cleanup.enter_context(listen_on_path(path, socket.SOCK_SEQPACKET))
        os.chmod(path, 0o666)  # a session is of no use without access to the routes
        self._acceptor = threading.Thread(target=self._accept, name="sharing", daemon=True)
        self._acceptor.start()

    def session(self, token: str) -> Session:
        session = self._sessions.get(token)
        if session is None:
            raise _expired()
        return session

    def stats(self) -> dict[str, int]:
        sessions = list(self._sessions.values())
        return {"sharing_clients": len(sessions), "shared_bytes": sum(s.size for s in sessions)}

    def _accept(self) -> None:
        while True:
            try:
                peer, _ = self._listener.accept()
            except OSError:  # closing, or out of descriptors for the moment
                if self._closing.wait(0.1):
                    return
                continue
            if len(self._peers) >= _MAX_SESSIONS:
                peer.close()
                continue
            thread = self._peers[peer] = threading.Thread(
                target=self._serve, args=[peer], daemon=True
            )
            thread.start()

    def _serve(self, peer: socket.socket) -> None:
        token = secrets.token_hex(16)
        session = self._sessions[token] = Session(self._device, self._limit)
        try:
            peer.send(json.dumps({"session": token, "device": self._device.bus_id}).encode())
            while asked := peer.recv(8):
                descriptor = session.export(int.from_bytes(asked))
                try:
                    socket.send_fds(peer, [asked], [descriptor])
                finally:
                    os.close(descriptor)
        except (OSError, KeyError, WarmpixError) as error:
            log.info("a sharing client was dropped: %r", error)
        finally:
            peer.close()
            with contextlib.suppress(WarmpixError):  # after a fault there is nothing left to free
                session.close()
            del self._sessions[token], self._peers[peer]

    def close(self) -> None:
        self._closing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        for peer, thread in list(self._peers.items()):
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
            thread.join()
        self._cleanup.close()
