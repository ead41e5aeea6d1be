"""Host memory through which one sharing client sends its files."""

import os
import weakref
from collections import deque

import numpy as np

from warmpix.api.wire import INBOXES
from warmpix.device.base import Bytes
from warmpix.device.memory_files import mapped, sized_memory_file
from warmpix.device.packing import Packing, threads_for
from warmpix.errors import InvalidArgumentError

_SPARE_COPIES = 2
_LARGEST_SPARE = 128 << 20


class Inboxes:
    """One thread replaces them, and any may read them."""

    def __init__(self, largest: int, total: int) -> None:
        self._largest, self._total = largest, total
        self._inboxes: dict[int, Bytes] = {}
        self._spare: deque[memoryview] = deque(maxlen=_SPARE_COPIES)  # fresh pages cost faults

    def replace(self, number: int, size: int) -> int | None:
        """A descriptor for the caller to close, or None if the limits do not allow one."""
        self._inboxes.pop(number, None)
        room = self._total - sum(inbox.size for inbox in self._inboxes.values())
        if number >= INBOXES or not 0 < size <= min(self._largest, room):
            return None
        descriptor = sized_memory_file(size)
        try:
            self._inboxes[number] = mapped(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def copy(self, number: int, size: int, threads: int) -> memoryview:
        """Of an inbox's first bytes. Blocks.

        The client can still write to the inbox, and a file that changed between hashing and
        decoding would give other clients wrong pixels under its key.
        """
        inbox = self._inboxes.get(number)
        if inbox is None or size > inbox.size:
            raise InvalidArgumentError(f"the session has no inbox {number} of {size:,} bytes")
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = memoryview(b"")
        if len(memory) < size:
            memory = np.empty(inbox.size, np.uint8).data
        copy = np.frombuffer(memory, np.uint8, size)
        if len(memory) <= _LARGEST_SPARE:
            weakref.finalize(copy, self._spare.append, memory)
        threads = threads_for(size, None, threads)
        Packing(copy.data, 0, [0], [inbox.data[:size]], threads, False).synchronize()
        return copy.data
