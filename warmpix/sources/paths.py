"""What is kept from one call's paths for the next: their keys, and buffers to read them into."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from warmpix.cache.columns import KEY_WORDS
from warmpix.cache.memo import Memo
from warmpix.device import HostBuffer, Sizing
from warmpix.device.base import Ints

_REMEMBERED = 1 << 21  # paths, at least; enough for ImageNet
_IDLE_BUFFERS = 4
_LARGEST_IDLE_BUFFER = 16 << 20


class Paths:
    """Any thread may use it. `threads` is how many may stamp or read one call's files."""

    def __init__(self, sizing: Sizing, threads: int) -> None:
        self.threads, self._sizing = threads, sizing
        self._keys = Memo(KEY_WORDS, _REMEMBERED)  # by stamp, so a changed file is simply unknown
        self._lock = threading.Lock()
        self._idle: list[HostBuffer] = []

    @property
    def buffer_bytes(self) -> int:
        return sum(buffer.capacity for buffer in list(self._idle))

    @property
    def memo_bytes(self) -> int:
        return self._keys.nbytes

    def recall(self, stamps: Ints) -> tuple[Ints, Ints]:
        """The places of the stamps that are known, and their keys."""
        with self._lock:
            return self._keys.get(stamps)

    def remember(self, stamps: Ints, keys: Ints) -> None:
        with self._lock:
            self._keys.put(stamps, keys, len(keys))

    @contextmanager
    def buffer(self, size: int) -> Iterator[memoryview]:
        with self._lock:
            buffer = self._idle.pop() if self._idle else HostBuffer(self._sizing)
        yield buffer.resize(size).data
        if len(self._idle) < _IDLE_BUFFERS and buffer.capacity <= _LARGEST_IDLE_BUFFER:
            self._idle.append(buffer)
