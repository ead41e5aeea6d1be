"""Copies to, from and within a device. Host data goes through staging slots, piece by piece,
so a transfer of any size takes a bounded amount of pinned memory."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmpix.core.finalizers import finalize
from warmpix.device.base import Bytes, Device, Stream, address_of, aligned
from warmpix.device.completions import Completions
from warmpix.device.files import Statuses
from warmpix.device.host_buffer import BufferPool, Sizing
from warmpix.device.kernel_source import KernelSource
from warmpix.device.packing import Packing, Part, threads_for
from warmpix.device.scratch import Scratch
from warmpix.device.staging import Slot, StagingPool
from warmpix.device.upload import Upload

GATHER = KernelSource(Path(__file__).parent / "kernels", ("gather.cu",))

_SMALL_SLOT = 128 << 10
_LARGE_SLOT = 4 << 20  # the bus carries one piece while the host fills the next
_LENT_SHARE = 0.375  # of the slots; a slow reader keeps one, and uploads want some to spare too
_SPARE_DOWNLOADS = 8
_GATHER_BYTES = GATHER.constant("GATHER_BYTES")


class Transfers:
    def __init__(
        self,
        device: Device,
        completions: Completions,
        sizing: Sizing,
        pinned_budget: int,
        threads: int = 1,
    ) -> None:
        self.device, self.threads = device, threads
        # Apart, so that the tables which hits upload never wait behind files and pixels.
        share = pinned_budget // 8
        self.pools = (
            StagingPool(device, completions, sizing, share, _SMALL_SLOT),
            StagingPool(device, completions, sizing, pinned_budget - 2 * share, _LARGE_SLOT),
        )
        self.largest_piece = self.pools[1].slot_size
        self._downloads = BufferPool(_SPARE_DOWNLOADS, self.largest_piece)
        self._gather = device.load(GATHER)["gather"] if device.has_kernels else None

    def _pool_for(self, size: int) -> StagingPool:
        return self.pools[size > self.pools[0].slot_size]

    def new_upload(
        self,
        target: int,
        size: int,
        offsets: list[int],
        parts: list[Part],
        stream: Stream,
        statuses: Statuses | None = None,
    ) -> Upload:
        pool = self._pool_for(size)
        return Upload(pool, target, size, offsets, parts, stream, self.threads, statuses)

    def upload(
        self,
        target: int,
        size: int,
        offsets: list[int],
        parts: list[Part],
        stream: Stream,
        alone: bool = False,
    ) -> None:
        """Uploads parts, with no helper threads if `alone`. Blocks while every slot is in use."""
        staging, threads = self._pool_for(size), 1 if alone else self.threads
        if not 0 < size <= staging.slot_size:
            Upload(staging, target, size, offsets, parts, stream, threads).finish()
            return
        slot = staging.acquire(size)
        try:
            threads = threads_for(size, None, threads)
            Packing(slot.memory, 0, offsets, parts, threads, True).synchronize()
            self.device.copy(target, slot.address, size, stream)
        finally:
            staging.release_after([slot], stream)

    def upload_array(self, target: int, array: NDArray[Any], stream: Stream) -> None:
        """`upload` for one C-ordered array."""
        self.upload(target, array.nbytes, [0], [array.reshape(-1).view(np.uint8).data], stream)

    def download(self, target: NDArray[Any], source: int, stream: Stream) -> None:
        """Fills a C-ordered array from memory that is valid on `stream`. Blocks until it has."""
        if self.device.is_page_locked(target):
            self.download_to([(address_of(target), source, target.nbytes)], stream)
            return
        size = self._pool_for(target.nbytes).slot_size
        threads = threads_for(target.nbytes, None, self.threads)
        flat = target.reshape(-1).view(np.uint8)
        for start in range(0, flat.size, size):
            piece = flat[start : start + size]
            self._download_piece(piece, [(0, source + start, piece.size)], stream, threads)

    def download_many(
        self, parts: Sequence[tuple[int, int]], headroom: int, stream: Stream
    ) -> list[memoryview]:
        """Copies (address, size) parts to the host, each after `headroom` undefined bytes and with
        them no larger than `largest_piece`. Blocks, but only once for as many as the slots hold.

        While slots can be spared, the copies are left in them, and each returns with its last view.
        """
        pieces: list[list[tuple[int, int, int]]] = []
        end = self.largest_piece
        for source, size in parts:
            if end + headroom + size > self.largest_piece:
                pieces.append([])
                end = 0
            pieces[-1].append((end + headroom, source, size))
            end = aligned(end + headroom + size)
        views, lent = [], []
        self.pools[1].reclaim()
        try:
            for copies in pieces:
                size = copies[-1][0] + copies[-1][2]
                staging = self._pool_for(size)
                if staging is self.pools[1] and (slot := staging.spare(size, _LENT_SHARE)):
                    piece = np.frombuffer(slot.memory, np.uint8)
                    lent.append((slot, piece))
                    self._queue_copies(slot, copies, stream)
                else:
                    if size < self.largest_piece // 16:  # too small to keep a whole buffer
                        piece = np.empty(size, np.uint8)
                    else:
                        piece = self._downloads.take(size, self.largest_piece)
                    self._download_piece(piece, copies, stream)
                views += [piece.data[at - headroom : at + size] for at, _, size in copies]
            if lent:
                stream.record().synchronize()  # guard: lent-wait
        except BaseException:
            self.pools[1].release_after([slot for slot, _ in lent], stream)
            raise
        for slot, piece in lent:
            finalize(piece, self.pools[1].release, slot)
        return views

    def download_to(self, copies: Sequence[tuple[int, int, int]], stream: Stream) -> None:
        """Copies (target, source, size) parts into the caller's host memory. Blocks, but only once
        if that is page-locked."""
        try:
            for target, source, size in copies:
                self.device.copy(target, source, size, stream)
        finally:
            stream.record().synchronize()  # guard: placed-wait

    def _queue_copies(self, slot: Slot, copies: list[tuple[int, int, int]], stream: Stream) -> None:
        """Queues copies into `slot`, each given as (offset in the slot, source, size)."""
        for offset, source, size in copies:
            self.device.copy(slot.address + offset, source, size, stream)

    def _download_piece(
        self, piece: Bytes, copies: list[tuple[int, int, int]], stream: Stream, threads: int = 1
    ) -> None:
        staging = self._pool_for(piece.size)
        slot = staging.acquire(piece.size)
        try:
            self._queue_copies(slot, copies, stream)
            stream.record().synchronize()  # guard: download-wait
            Packing(piece.data, 0, [0], [slot.memory], threads, False).synchronize()
        except BaseException:
            staging.release_after([slot], stream)  # a copy may still be queued
            raise
        staging.release(slot)

    def gather(self, bounds: Sequence[int], sources: Sequence[int], stream: Stream) -> None:
        """Queues device-to-device copies in one launch: each source fills the bytes from its bound
        to the next. All are multiples of 16."""
        count = len(sources)
        if self._gather is None or count == 1:
            for source, start, end in zip(sources, bounds, bounds[1:], strict=False):
                self.device.copy(start, source, end - start, stream)
            return
        words = struct.pack(f"{2 * count + 1}Q", *bounds, *sources)
        blocks = -((bounds[0] - bounds[-1]) // _GATHER_BYTES)
        with Scratch(self.device, [len(words)], stream) as (table,):
            self.upload(table, len(words), [0], [words], stream)
            self._gather(stream, blocks, table, table + 8 * len(bounds), count)

    def stats(self) -> dict[str, int]:
        return {
            "staging_bytes": sum(pool.capacity for pool in self.pools),
            "staging_slots_in_use": sum(pool.in_use for pool in self.pools),
            "staging_waits": sum(pool.waits for pool in self.pools),
        }

    def close(self) -> None:
        """Closes the staging pools, and wakes all who wait for a slot."""
        for pool in self.pools:
            pool.close()
