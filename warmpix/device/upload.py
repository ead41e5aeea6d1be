"""A copy to the device whose host side runs in the background."""

import bisect
from collections import deque

from warmpix.device.base import Stream
from warmpix.device.files import Statuses
from warmpix.device.packing import Packing, Part, threads_for
from warmpix.device.staging import Slot, StagingPool

# Of the slots. One group's files are gathered while the last one's wait to be sent, and a piece
# that starts late is packed behind all of the next group's.
_SHARE = 0.75


class Upload:
    """Fills `size` bytes with parts at rising offsets. Gaps are undefined.

    After `finish` the data is valid on `stream`, and the parts may be reused. One that is given
    up must be closed. `statuses` is as for Packing.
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
        statuses: Statuses | None = None,
    ) -> None:
        self._threads, self._statuses = threads_for(size, statuses, threads), statuses
        self._pool, self._target, self._stream = pool, target, stream
        self._size, self._offsets, self._parts = size, offsets, parts
        self._started = 0
        self._packing: deque[tuple[Packing, Slot, int]] = deque()
        self._sent: list[Slot] = []
        self._left = size

    def begin(self) -> None:
        """Starts to pack as many pieces as the pool can spare slots for. Does not block."""
        self._pool.reclaim()
        while self._started < self._size and (slot := self._pool.spare(self._next_size(), _SHARE)):
            self._pack(slot)

    def _next_size(self) -> int:
        return min(self._pool.slot_size, self._size - self._started)

    def _pack(self, slot: Slot) -> None:
        start, end, offsets = self._started, self._started + slot.size, self._offsets
        inside = slice(max(bisect.bisect(offsets, start) - 1, 0), bisect.bisect(offsets, end))
        self._sent.append(slot)  # for `close`, should this fail
        statuses = None if self._statuses is None else self._statuses[inside]
        parts = offsets[inside], self._parts[inside]
        job = Packing(slot.memory, start, *parts, self._threads, True, statuses)
        self._packing.append((job, self._sent.pop(), start))
        self._started = end

    def finish(self) -> None:
        """Queues all copies. Blocks until each piece is packed, and while there is no slot."""
        try:
            while self._left:
                self._step()
        finally:
            self.close()

    def _step(self) -> None:
        if not self._packing:
            self._release()
            self._pack(self._pool.acquire(self._next_size()))
        if self._started < self._size:
            self.begin()
        job, slot, start = self._packing[0]
        job.synchronize()
        self._sent.append(self._packing.popleft()[1])
        self._pool.device.copy(self._target + start, slot.address, slot.size, self._stream)
        self._left -= slot.size
        if self._started < self._size or not self._left:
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
