"""Gathers files into a staging buffer: the largest cost of a miss on the host."""

import importlib
from collections.abc import Callable
from typing import TypeAlias

from warmpix.settings import usable_cores

Part: TypeAlias = bytes | memoryview

THREADS = usable_cores() // 2


def pack_in_python(
    target: memoryview, start: int, offsets: list[int], parts: list[Part], threads: int
) -> None:
    """Each part lies at its offset in some larger whole, in rising order. Copies what falls in
    the `len(target)` bytes from `start`."""
    size = len(target)
    for offset, part in zip(offsets, parts, strict=True):
        offset -= start
        first, stop = max(offset, 0), min(offset + len(part), size)
        if first < stop:
            target[first:stop] = memoryview(part)[first - offset : stop - offset]


pack: Callable[[memoryview, int, list[int], list[Part], int], None]
try:
    pack = importlib.import_module("warmpix.device._pack").pack
except ImportError:  # installed without a C compiler
    pack = pack_in_python
