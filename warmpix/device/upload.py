"""A copy to the device whose host side runs in the background."""

import bisect
from collections import deque

from warmpix.device.base import Stream
from warmpix.device.packing import WORTH_THREADS, Packing, PackingInPython, Part
from warmpix.device.staging import Slot, StagingPool


class Upload:
    """Fills `size` bytes with parts at rising offsets, the first 0. Gaps are undefined.

    Call `step` until nothing is `left`, and `close` in any case. The data is then valid on
    `stream`, and the parts may be reused.
    """

    def __init__(
        self,
        pool: StagingPool,
        target: int,
        size: int,
        offsets: list[int],
        parts: list[Part],
        stream: Stream,
        threads: int,
    ) -> None:
        self._threads = threads if size >= WORTH_THREADS else 1
        self._pool, self._target, self._stream = pool, target, stream
        self._size, self._offsets, self._parts = size, offsets, parts
        self._started = 0
        self._packing: deque[tuple[PackingInPython, Slot, int]] = deque()
        self._sent: list[Slot] = []
        self.left = size

    def begin(self) -> None:
        """Starts to pack as many pieces as the pool can spare slots for. Does not block."""
        self._pool.reclaim()
        while self._started < self._size and (slot := self._pool.spare(self._next_size())):
            self._pack(slot)

    def _next_size(self) -> int:
        return min(self._pool.slot_size, self._size - self._started)

    def _pack(self, slot: Slot) -> None:
        start, end, offsets = self._started, self._started + slot.size, self._offsets
        inside = slice(bisect.bisect(offsets, start) - 1, bisect.bisect(offsets, end))
        self._sent.append(slot)  # for `close`, should this fail
        job = Packing(slot.memory, start, offsets[inside], self._parts[inside], self._threads, True)
        self._packing.append((job, self._sent.pop(), start))
        self._started = end

    def done(self) -> bool:
        """Whether `step` would find its piece packed."""
        return bool(self._packing) and self._packing[0][0].done()

    def step(self) -> None:
        """Queues the copy of one piece. Blocks until it is packed, or while there is no slot."""
        if not self._packing:
            self._release()
            self._pack(self._pool.acquire(self._next_size()))
        if self._started < self._size:
            self.begin()
        job, slot, start = self._packing[0]
        job.synchronize()
        self._sent.append(self._packing.popleft()[1])
        self._pool.device.copy(self._target + start, slot.address, slot.size, self._stream)
        self.left -= slot.size
        if self._started < self._size or not self.left:
            self._release()

    def _release(self) -> None:
        if self._sent:
            slots, self._sent = self._sent, []
            self._pool.release_after(slots, self._stream)

    def close(self) -> None:
        while self._packing:
            job, slot, _ = self._packing.popleft()
            job.synchronize()
            self._sent.append(slot)
        self._release()
