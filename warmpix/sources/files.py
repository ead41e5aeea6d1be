"""The files of some rows of a source table, as a codec is given them."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from warmpix.device.files import Statuses
from warmpix.device.packing import Packing, Part, threads_for
from warmpix.sources.paths import Paths


def files_between(memory: memoryview, bounds: Sequence[int]) -> Iterator[memoryview]:
    """Views the files that lie back to back in `memory`, each from its bound to the next."""
    return map(memory.__getitem__, map(slice, bounds, bounds[1:]))


class Files(NamedTuple):
    """Files, each known by its place here. A path that cannot be read gets its status's ERROR."""

    parts: list[Part]  # buffers, and paths
    sizes: list[int]
    statuses: Statuses | None  # if any is a path
    paths: Paths

    def in_memory(self, scope: ExitStack) -> list[bytes | memoryview]:
        """Each file's bytes, valid until `scope` ends. Blocks while paths are read."""
        if self.statuses is None:
            return self.parts  # type: ignore[return-value]
        bounds = list(itertools.accumulate(self.sizes, initial=0))
        buffer = scope.enter_context(self.paths.buffers.borrow(bounds[-1]))
        threads = threads_for(bounds[-1], self.statuses, self.paths.threads)
        Packing(buffer, 0, bounds[:-1], self.parts, threads, False, self.statuses).synchronize()
        return list(files_between(buffer, bounds))

    def part(self, places: slice) -> "Files":
        """A slice of the files, which shares their statuses."""
        statuses = None if self.statuses is None else self.statuses[places]
        return Files(self.parts[places], self.sizes[places], statuses, self.paths)

    def bytes_of(self, place: int) -> bytes:
        """Reads one file into bytes of its own."""
        one, data = self.part(slice(place, place + 1)), bytearray(self.sizes[place])
        Packing(memoryview(data), 0, [0], one.parts, 1, False, one.statuses).synchronize()
        return bytes(data)


def split(sizes: list[int], meant: int, most_files: int) -> Iterator[slice]:
    """Groups of about equal size, up to `meant` bytes. Only a single file makes one much larger."""
    if 0 < len(sizes) <= most_files and sum(sizes) <= meant:
        yield slice(None)
        return
    ends = list(itertools.accumulate(sizes, initial=0))
    first, share = 0, -(-ends[-1] // (-(-ends[-1] // meant) or 1))
    while first < len(sizes):
        last = min(bisect.bisect_left(ends, ends[first] + share, first + 1), len(sizes))
        last -= last > first + 1 and ends[last] - ends[first] > meant * 3 // 2
        last = min(last, first + most_files)
        yield slice(first, last)
        first = last
