"""Gathers buffers and files into a staging buffer: the largest cost of a miss on the host."""

from typing import TypeAlias

from warmpix.device.files import ERROR, SIZE, Statuses, read_file
from warmpix.native import has_native

Part: TypeAlias = bytes | memoryview | str  # a str is the path of a file

_BYTES_FOR_A_THREAD = 512 << 10  # of a whole transfer
_FILES_WORTH_THREADS = 16


@has_native
class Packing:
    """Copies parts, which lie at rising offsets in some larger whole, as far as they fall in the
    `len(target)` bytes from `start`. It is done at the latest after `synchronize`.

    If there are paths, `statuses` has a row for each part. One that cannot be read gets its ERROR.
    """

    def __init__(
        self,
        target: memoryview,
        start: int,
        offsets: list[int],
        parts: list[Part],
        threads: int,
        for_device: bool,
        statuses: Statuses | None = None,
    ) -> None:
        for row, (offset, part) in enumerate(zip(offsets, parts, strict=True)):
            offset -= start
            size = len(part) if statuses is None or type(part) is not str else statuses[row, SIZE]
            first, stop = max(offset, 0), min(offset + size, len(target))
            if first >= stop:
                continue
            if not isinstance(part, str):
                target[first:stop] = memoryview(part)[first - offset : stop - offset]
                continue
            assert statuses is not None
            if error := read_file(part, statuses[row], target[first:stop], first - offset):
                statuses[row, ERROR] = error

    def synchronize(self) -> None:
        pass


def threads_for(size: int, statuses: Statuses | None, threads: int) -> int:
    """How many of `threads` a whole transfer is worth."""
    if statuses is not None and len(statuses) >= _FILES_WORTH_THREADS:
        return threads
    return min(max(size // _BYTES_FOR_A_THREAD, 1), threads)


@has_native
def wake_workers(threads: int) -> None:
    """Says that a large Packing is about to be made. Its threads take some time to wake."""
