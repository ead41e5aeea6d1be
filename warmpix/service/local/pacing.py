"""The thread that reads rows and runs them in batches.

No timer collects rows. A lone one starts at once, on the thread that its arrival woke, and those
that arrive during a batch form the next. Batches run one at a time: two would be half the size, and
fight for the GIL. Other threads are there only to pass a batch that has become slow.
"""

import math
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

from warmpix.core.threads import ThreadPool

Row = TypeVar("Row")

_SLOW_SECONDS = 0.03


class Pacer(Generic[Row]):
    """Gathers rows for `run`, which must not raise. Any thread may call its methods."""

    def __init__(self, run: Callable[[list[Row]], None]) -> None:
        self._run = run
        self._waiting: deque[Row] = deque()
        self._poll, self._reading = select.epoll(), threading.Lock()
        self._readers: dict[int, Callable[[], Sequence[Row]]] = {}
        self._bell, self._clapper = socket.socketpair()
        self._bell.setblocking(False)
        self._clapper.setblocking(False)
        self.watch(self._bell, self._silence)
        self._slow_at = math.inf  # of the batch that runs
        self._has_begun, self.closed = threading.Event(), threading.Event()
        self._passing = ThreadPool("batcher", most=1)
        self._threads = ThreadPool("batcher", most=2)
        self._threads.submit(self._serve)
        self._threads.submit(self._pass_slow_batches)

    def add(self, rows: Sequence[Row]) -> None:
        self._waiting.extend(rows)
        with suppress(OSError):  # it has rung already, or is closed
            self._clapper.send(b"!")
        if self.closed.is_set():
            self._run_waiting()

    def watch(self, peer: socket.socket, read: Callable[[], Sequence[Row]]) -> None:
        """Has `read` called for rows whenever the socket is ready. It must not block or raise."""
        self._readers[peer.fileno()] = read
        self._poll.register(peer, select.EPOLLIN)

    def watch_for_room(self, peer: socket.socket, wanted: bool) -> None:
        """Says whether a socket is ready also when it can be written to."""
        self._poll.modify(peer, select.EPOLLIN | select.EPOLLOUT * wanted)

    def forget(self, peer: socket.socket) -> None:
        self._poll.unregister(peer)
        del self._readers[peer.fileno()]

    def _silence(self) -> Sequence[Row]:
        with suppress(BlockingIOError):
            self._bell.recv(4096)
        return ()

    def _read(self, timeout: float | None) -> None:
        ready = self._poll.poll(timeout)
        with self._reading:
            for descriptor, _ in ready:
                if read := self._readers.get(descriptor):
                    self._waiting.extend(read())

    def _run_waiting(self) -> None:
        with self._reading:
            rows = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if rows:
            self._run(rows)

    def _serve(self) -> None:
        while not self.closed.is_set():
            self._read(0 if self._waiting else None)
            if self._waiting:
                self._slow_at = time.monotonic() + _SLOW_SECONDS
                if not self._has_begun.is_set():
                    self._has_begun.set()
                self._run_waiting()
                self._slow_at = math.inf
        self._run_waiting()
        with self._reading:
            self._readers.clear()
            self._bell.close()

    def _is_held_up(self) -> bool:
        return self._slow_at < time.monotonic() and not self.closed.is_set()

    def _pass_slow_batches(self) -> None:
        """Looks now and then, which costs a batch nothing, and reads in a slow one's place."""
        passing: Future[None] | None = None
        while self._has_begun.wait() and not self.closed.wait(_SLOW_SECONDS / 2):
            self._has_begun.clear()
            while self._is_held_up():
                if self._waiting and (passing is None or passing.done()):
                    passing = self._passing.submit(self._pass)
                self._read(_SLOW_SECONDS / 2)
            if self._waiting:
                self.add(())
            if self._slow_at < math.inf or self.closed.is_set():
                self._has_begun.set()

    def _pass(self) -> None:
        while self._waiting and self._is_held_up():
            self._run_waiting()

    def stop(self) -> None:
        """Has the threads end once they have run what is waiting."""
        self.closed.set()
        self._has_begun.set()
        self._clapper.close()  # which leaves the bell ringing
        for threads in (self._threads, self._passing):
            threads.shutdown(wait=False)

    def close(self) -> None:
        """Stops, and blocks until all batches have ended."""
        self.stop()
        for threads in (self._threads, self._passing):
            threads.shutdown()
