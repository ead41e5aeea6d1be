"""A bounded pool of host buffers that queued copies read and write."""

import threading

from warmpix.core import signals
from warmpix.device.base import Device, Stream
from warmpix.device.completions import Completions
from warmpix.device.host_buffer import HostBuffer, Sizing
from warmpix.errors import ClosedError, WarmpixError, without_traceback

_POLL_SECONDS = 0.001  # of a wait for a slot


class Slot:
    """One loan of a buffer. A new object each time, so a stale one cannot release a later loan."""

    __slots__ = ("address", "memory", "size")

    def __init__(self, buffer: HostBuffer, size: int) -> None:
        self.memory, self.size = buffer.resize(size).data, size
        self.address = buffer.address


class StagingPool:
    """Lends staging slots. Whoever waits for one must have none from `acquire`, or may deadlock."""

    def __init__(
        self, device: Device, completions: Completions, sizing: Sizing, budget: int, slot_size: int
    ) -> None:
        """Sizes the pool. `slot_size`, a power of two, is lowered until four fit the budget."""
        self.slot_size = min(slot_size, 1 << (budget // 8).bit_length() - 1)
        # Pinned blocks come in powers of two, so all that a slot outgrows is less than its size.
        self.slot_count = budget // (2 * self.slot_size)
        self.device, self.waits = device, 0
        pin = device.host_memory if device.pins_memory else None
        self._idle = [HostBuffer(sizing, pin, self.slot_size) for _ in range(self.slot_count)]
        self._lent: dict[Slot, HostBuffer] = {}
        self._completions = completions
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._failure: WarmpixError | None = None
        completions.on_fault.append(self.fail)

    @property
    def in_use(self) -> int:
        return len(self._lent)

    @property
    def capacity(self) -> int:
        with self._changed:
            return sum(buffer.capacity for buffer in (*self._idle, *self._lent.values()))

    def reclaim(self) -> None:
        """Takes back what has just fallen due: a warm buffer is better than a new one."""
        if self._lent:
            self._completions.poll()

    def acquire(self, size: int) -> Slot:
        """A slot of `size` bytes, at most `slot_size`. Blocks while every slot is in use."""
        self.reclaim()
        self.waits += not self._idle
        while True:
            with self._lock:
                if self._idle or self._failure:
                    return self._lend(size)
                self._changed.wait(_POLL_SECONDS)
            signals.deliver()  # without the lock, as a handler may wait for other threads
            self.reclaim()

    def spare(self, size: int, share: float) -> Slot | None:
        """A slot that may be kept while its holder waits, unless that share of all is in use.

        Never blocks.
        """
        with self._lock:
            return self._lend(size) if len(self._lent) < int(self.slot_count * share) else None

    def _lend(self, size: int) -> Slot:
        if self._failure:
            raise without_traceback(self._failure)
        buffer = self._idle.pop()  # first: a finalizer may release another at any moment
        try:
            slot = Slot(buffer, size)
        except BaseException:
            self._idle.append(buffer)
            raise
        self._lent[slot] = buffer
        return slot

    def release(self, *slots: Slot | None) -> None:
        """Makes slots' buffers available at once. Does nothing for a slot that is not lent."""
        with self._lock:
            for slot in slots:
                if slot in self._lent:
                    self._idle.append(self._lent.pop(slot))
            self._changed.notify(len(slots))

    def release_after(self, slots: list[Slot], stream: Stream) -> None:
        """Releases slots once `stream` has passed what is queued on it. Does not block."""
        fence = stream.record()
        self._completions.watch(fence, lambda: self.release(*slots))  # guard: staging-release

    def fail(self, error: WarmpixError) -> None:
        """Makes every waiting and later `acquire` raise `error`."""
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def close(self) -> None:
        """Wakes all waiters. Slots that are lent stay valid."""
        with self._changed:
            self.fail(ClosedError("the engine was closed during a transfer"))
            self._idle.clear()
