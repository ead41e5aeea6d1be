"""An engine's Pillow workers, and the bound on the pixels that they decode at once."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from warmpix.api.keys import Options
from warmpix.decoder.limits import Limits
from warmpix.decoder.pillow.worker import Decoded, Worker
from warmpix.errors import SourceError


class _Allowance:
    """Lets amounts in up to a total, in turn. One alone may be of any size."""

    def __init__(self, total: int) -> None:
        self._total, self._taken = total, 0
        self._turn = threading.Lock()  # or small ones could keep a large one out for ever
        self._changed = threading.Condition()

    def take(self, amount: int) -> None:
        with self._turn, self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + amount <= self._total)
            self._taken += amount

    def give(self, amount: int) -> None:
        with self._changed:
            self._taken -= amount
            self._changed.notify_all()


class PillowPool:
    def __init__(self, limits: Limits, size: int, timeout: float, pixels_at_once: int) -> None:
        self._limits, self._pixels = limits, _Allowance(pixels_at_once)
        self._workers = [Worker(timeout) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # those that run come first
        for worker in self._workers:
            self._idle.put(worker)
        # One more, so that a file for the GPU never waits behind Pillow's own.
        self._adviser, self._asking = Worker(timeout), threading.Lock()

    @contextmanager
    def decode(self, data: bytes, options: Options) -> Iterator[Decoded]:
        """Blocks. The pixels are valid in the scope. Bad input raises a SourceError."""
        worker, taken = self._idle.get(), 0

        def admit(pixels: int) -> None:
            nonlocal taken
            if pixels > taken:
                self._pixels.give(taken)
                self._pixels.take(taken := pixels)

        try:
            yield worker.decode(data, options, self._limits, admit)
        finally:
            self._pixels.give(taken)
            worker.rest()
            self._idle.put(worker)

    def jpeg_orientation(self, data: bytes) -> int:
        """1 to 8, or 0 if Pillow refuses the file. Blocks."""
        try:
            with self._asking:
                return self._adviser.jpeg_orientation(data)
        except SourceError:
            return 0

    def interrupt(self) -> None:
        """Makes the decodes that are running fail."""
        for worker in self._workers:
            worker.kill()

    def close(self) -> None:
        """No decode may be running."""
        for worker in (*self._workers, self._adviser):
            worker.close()
