"""Short-lived device memory, and safe ways to use it on another stream."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from warmpix.device.base import Device, Fence, Stream, aligned


@contextmanager
def switch_stream(home: Stream, other: Stream) -> Iterator[None]:
    """Lets `other` use state that belongs to `home`, without blocking the host.

    Work queued on `other` in the scope follows what `home` held on entry, and `home` goes on only
    after it, also when an exception ends the scope. If the two are one stream, nothing is done.
    """
    other.follow(home)  # guard: switch-enter
    try:
        yield
    finally:
        home.follow(other)  # guard: switch-leave


@functools.lru_cache(64)
def _lay_out(*sizes: int) -> tuple[int, list[int]]:
    *offsets, total = itertools.accumulate(map(aligned, sizes), initial=0)
    return total, offsets


class Scratch:
    """Arrays of the given sizes from the device's stream-ordered pool, valid on `stream`.

    Neither making nor freeing them blocks the host. `stream` must outlive them.
    """

    __slots__ = ("_allocations", "_device", "addresses", "stream")

    def __init__(self, device: Device, sizes: Sequence[int], stream: Stream) -> None:
        self._device = device
        self.stream = stream
        if device.separate_scratch:
            self.addresses = self._allocations = [device.allocate(size, stream) for size in sizes]
            return
        total, offsets = _lay_out(*sizes)
        base = device.allocate(total, stream)
        self._allocations = [base]
        self.addresses = [base + offset for offset in offsets]

    def free(self, users: Iterable[Fence] = ()) -> None:
        """The memory is reused after the work queued on its own stream and after `users`."""
        stream = self.stream
        if others := users and [f for f in users if f.stream_id != stream.id and not f.done()]:
            # A stream kept for the purpose does the waiting, so the owner's work is not held up.
            stream = self._device.free_stream
            stream.follow(self.stream)  # guard: free-after-owner
            for fence in others:
                stream.wait(fence)  # guard: free-after-users
        allocations, self._allocations = self._allocations, []
        for address in allocations:
            self._device.free(address, stream)

    def __enter__(self) -> list[int]:
        return self.addresses

    def __exit__(self, *error: object) -> None:
        self.free()
