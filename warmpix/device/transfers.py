"""Copies to, from and within a device. Host data goes through staging slots, piece by piece,
so a transfer of any size takes a bounded amount of pinned memory."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmpix.device.base import Device, Stream, address_of
from warmpix.device.completions import Completions
from warmpix.device.host_buffer import Sizing
from warmpix.device.program import Program
from warmpix.device.scratch import Scratch
from warmpix.device.staging import StagingPool

GATHER = Program(Path(__file__).parent / "kernels", ("gather.cu",))

_GATHER_VECTORS = 2048  # as in gather.cu


class Transfers:
    def __init__(
        self, device: Device, completions: Completions, sizing: Sizing, pinned_budget: int
    ) -> None:
        self.device = device
        self.staging = StagingPool(device, completions, sizing, pinned_budget)
        self._gather = device.load(GATHER)["gather"] if device.has_kernels else None

    def upload(
        self,
        target: int,
        size: int,
        parts: Iterable[tuple[int, bytes | memoryview]],
        stream: Stream,
    ) -> None:
        """Fills `size` bytes from (offset, bytes) parts in rising order; gaps are undefined.

        The data is valid on `stream`. The parts may be reused on return. The host blocks only
        while every staging slot is in use.
        """
        staging = self.staging
        remaining = iter(parts)
        offset, data = next(remaining, (size, b""))
        for start in range(0, size, staging.slot_size):
            end = min(start + staging.slot_size, size)
            slot = staging.acquire(end - start)
            try:
                view = slot.memory.data
                while (stop := offset + len(data)) <= end and offset < end:
                    view[offset - start : stop - start] = data
                    offset, data = next(remaining, (size, b""))
                if offset < end:
                    whole = memoryview(data)
                    view[offset - start :] = whole[: end - offset]
                    offset, data = end, whole[end - offset :]
                self.device.copy(target + start, address_of(slot.memory), end - start, stream)
            finally:
                staging.release_after(slot, stream)

    def upload_array(self, target: int, array: NDArray[Any], stream: Stream) -> None:
        """`upload` for one C-ordered array."""
        self.upload(target, array.nbytes, [(0, array.reshape(-1).view(np.uint8).data)], stream)

    def download(self, target: NDArray[Any], source: int, stream: Stream) -> None:
        """Fills a C-ordered array from memory that is valid on `stream`. Blocks until it has."""
        staging = self.staging
        flat = target.reshape(-1).view(np.uint8)
        for start in range(0, flat.size, staging.slot_size):
            piece = flat[start : start + staging.slot_size]
            slot = staging.acquire(piece.size)
            try:
                self.device.copy(address_of(slot.memory), source + start, piece.size, stream)
                stream.record().synchronize()  # guard: download-wait
                piece[:] = slot.memory
            except BaseException:
                staging.release_after(slot, stream)  # the copy may still be queued
                raise
            staging.release(slot)

    def gather(
        self, targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int], stream: Stream
    ) -> None:
        """Queues device-to-device copies in one launch. All numbers are multiples of 16."""
        if self._gather is None or len(sizes) == 1:
            for target, source, size in zip(targets, sources, sizes, strict=True):
                self.device.copy(target, source, size, stream)
            return
        copies = np.empty((len(sizes), 4), np.int64)
        copies[:, 0], copies[:, 1], copies[:, 2] = sources, targets, sizes
        copies[:, 2] //= 16
        blocks = -(-copies[:, 2] // _GATHER_VECTORS)
        ends = blocks.cumsum()
        copies[:, 3] = ends - blocks
        with Scratch(self.device, [copies.nbytes], stream) as (table,):
            self.upload_array(table, copies, stream)
            self._gather(stream, int(ends[-1]), table, len(sizes))
