"""Gathers files into a staging buffer: the largest cost of a miss on the host."""

from typing import TypeAlias

from warmpix.device.native import helper

Part: TypeAlias = bytes | memoryview

WORTH_THREADS = 3 << 20  # bytes of a whole transfer


class PackingInPython:
    """Each part lies at its offset in some larger whole, in rising order. Copies what falls in
    the `len(target)` bytes from `start`, at the latest when `synchronize` is called."""

    def __init__(
        self,
        target: memoryview,
        start: int,
        offsets: list[int],
        parts: list[Part],
        threads: int,
        for_device: bool,
    ) -> None:
        size = len(target)
        for offset, part in zip(offsets, parts, strict=True):
            offset -= start
            first, stop = max(offset, 0), min(offset + len(part), size)
            if first < stop:
                target[first:stop] = memoryview(part)[first - offset : stop - offset]

    def done(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


Packing: type[PackingInPython] = helper.Packing if helper else PackingInPython


def rouse(threads: int) -> None:
    """Says that a large Packing is about to be made. Its threads take some time to wake."""
    if helper:
        helper.rouse(threads)
