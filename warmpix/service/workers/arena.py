"""Shared memory that one process hands out in blocks, and others read."""

import os
import threading

from warmpix.device.base import address_of
from warmpix.device.memory_files import mapped, sized_memory_file

_PAGE = 16 << 10
_LARGEST_SHARE = 8  # of the front; a larger block would leave too little for the many small ones

OWN_FILE = -1


class Block:
    """At `start` in an arena, or else in a file of its own. It is given back when it is dropped."""

    __slots__ = ("_arena", "address", "descriptor", "memory", "start")

    def __init__(
        self, arena: "Arena", start: int, memory: memoryview, address: int, descriptor: int
    ) -> None:
        self._arena, self.start, self.descriptor = arena, start, descriptor
        self.memory, self.address = memory, address

    def __del__(self) -> None:
        if self.start == OWN_FILE:
            os.close(self.descriptor)
        else:
            self._arena.mark(self.start // _PAGE, -(-len(self.memory) // _PAGE), b"\0")


class Arena:
    """Any thread may take blocks. The lowest free pages go first, as they are likeliest warm.

    Its first `front` bytes are for small blocks. The rest is for large ones, and for those that
    find the front full.
    """

    def __init__(self, descriptor: int, front: int) -> None:
        self.descriptor, array = descriptor, mapped(descriptor)
        self._taken = bytearray(array.size // _PAGE)  # a flag for each page
        self._front = front // _PAGE
        self._lock = threading.Lock()
        self._memory, self._address = array.data, address_of(array)
        self.front = array[: self._front * _PAGE]

    def mark(self, first: int, count: int, flag: bytes) -> None:
        self._taken[first : first + count] = flag * count

    def _find(self, count: int) -> int:
        gap, is_small = bytes(count), count <= self._front // _LARGEST_SHARE
        first = self._taken.find(gap, 0, self._front) if is_small else -1
        return first if first >= 0 else self._taken.find(gap, self._front)

    def take(self, size: int) -> Block:
        """Never waits: what the arena has no room for gets a file of its own."""
        count = -(-size // _PAGE)
        with self._lock:
            if (first := self._find(count)) >= 0:
                self.mark(first, count, b"\1")
                start = first * _PAGE
                memory = self._memory[start : start + size]
                return Block(self, start, memory, self._address + start, self.descriptor)
        descriptor = sized_memory_file(size)
        try:
            array = mapped(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return Block(self, OWN_FILE, array.data, address_of(array), descriptor)
