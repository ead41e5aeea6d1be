"""Decodes on the host what the codec leaves, and commits it."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from warmpix.cache.cache import Cache
from warmpix.cache.columns import PILLOW_HIGH_BYTE
from warmpix.codecs.nvjpeg.pynvjpeg import PynvjpegDecoder
from warmpix.codecs.pillow.pool import PillowPool
from warmpix.codecs.pillow.worker import HIGH_BYTE_ONLY, Decoded
from warmpix.core.images import MODES
from warmpix.device import Transfers
from warmpix.device.base import Ints, address_of
from warmpix.device.host import HostDevice
from warmpix.engine.counters import Counters
from warmpix.errors import ClosedError, SourceError, as_resource_error, without_traceback
from warmpix.sources.keys import Options, digests_of
from warmpix.sources.table import SourceTable

_MOST_UNTAKEN = 64 << 20  # bytes of pixels


class _CallFiles(NamedTuple):
    table: SourceTable
    left: deque[tuple[int, int]]  # rows, and their slots


class Fallback:
    """Queues the files of all calls for threads of its own. Calls take turns, a file at a time.

    A file that nobody waits for any more is dropped. A path waits as its row, and is read again
    when its turn comes, so no queue holds any bytes. ThreadPool would not do: it serves in order of
    arrival, and cannot hold one call's files back.
    """

    def __init__(
        self,
        cache: Cache,
        transfers: Transfers,
        counters: Counters,
        pillow: PillowPool,
        workers: int,
        first_choice: PynvjpegDecoder | None,
    ) -> None:
        self._cache, self._transfers, self._counters = cache, transfers, counters
        self._pillow, self._first_choice = pillow, first_choice
        self.stream = cache.device.new_stream()
        self._most_threads = workers + workers // 2  # some upload while others keep workers busy
        self._threads: list[threading.Thread] = []
        self._jobs: deque[_CallFiles] = deque()
        self._changed = threading.Condition()
        self._unfinished = 0
        self._untaken: dict[SourceTable, int] = {}  # of the calls that set the pace
        self._closing = False

    def submit(self, table: SourceTable, rows: Ints, slots: Ints) -> None:
        """Queues rows without blocking. Takes over the claims on `slots`, unless it raises."""
        with self._changed:
            while len(self._threads) < min(self._unfinished + len(rows), self._most_threads):
                thread = threading.Thread(target=self._work, name="warmpix-pillow", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._cache.share(slots)
            files = deque(zip(rows.tolist(), slots.tolist(), strict=True))
            self._jobs.append(_CallFiles(table, files))
            self._unfinished += len(rows)
            self._changed.notify(len(rows))

    def pace(self, table: SourceTable) -> None:
        """Tells that a call is about to take all that has been committed for it.

        From then on, its files wait whenever it falls behind, as in resizing on the host.
        """
        with self._changed:
            if self._untaken.get(table, 0) >= _MOST_UNTAKEN:
                self._changed.notify_all()
            self._untaken[table] = 0

    def stop_pacing(self, table: SourceTable) -> None:
        if table in self._untaken:
            with self._changed:
                self.pace(table)
                del self._untaken[table]

    def _is_due(self, job: _CallFiles) -> bool:
        return self._closing or self._untaken.get(job.table, 0) < _MOST_UNTAKEN

    def _work(self) -> None:
        while self._work_on_next():
            with self._changed:
                self._unfinished -= 1

    def _work_on_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: any(map(self._is_due, self._jobs)) or self._closing)
            if not self._jobs:
                return False
            while not self._is_due(self._jobs[0]):
                self._jobs.rotate(-1)
            job = self._jobs.popleft()
            row, slot = job.left.popleft()
            if job.left:
                self._jobs.append(job)
        slots = np.array([slot])
        try:
            with self._cache.device.active():
                if self._closing:
                    raise ClosedError("the engine is closed")
                if not self._cache.fail_unwanted(slots):
                    self._decode_into_cache(job.table, row, slots)
        except Exception as error:
            failure = (
                ClosedError("the engine is closed") if self._closing else without_traceback(error)
            )
            self._cache.fail(slots, as_resource_error(failure) or failure, release=True)
        return True

    def _decode_into_cache(self, table: SourceTable, row: int, slots: Ints) -> None:
        try:
            data, stream = table.read(row), self.stream
            # A key must never name other bytes' pixels, whatever a file's stat signature says.
            if data is not table.sources[row]:
                table.check_key(row, table.options.keys(digests_of([data])))
        except SourceError:  # it is this path's: each who waits tries again with their own source
            self._cache.fail(slots, None, release=True)
            return
        with self.decode(data, table.options) as (decoded, decoder):
            shape, pixels, losses, original, mode = decoded
            sides, originals = np.array([shape[:2]]), np.array([original])
            modes = np.array([MODES.index(mode)])
            with self._cache.writing(slots, sides, decoder, stream, originals, modes) as (target,):
                self._copy(int(target), pixels)
            self._counters.add_decodes(decoder, 1)
            self._counters.add_labels("lossy_conversions", losses)
        with self._changed:
            if table in self._untaken:
                self._untaken[table] += math.prod(shape)
        self._cache.commit(slots, stream.record(), release=True)

    def _copy(self, target: int, pixels: memoryview) -> None:
        """Copies a worker's pixels once on the host: into the cache, or else into pinned memory."""
        device, size = self._cache.device, len(pixels)
        if type(device) is HostDevice:
            device.copy(target, address_of(np.asarray(pixels)), size, self.stream)
        else:  # on this thread alone: the cores are the workers'
            self._transfers.upload(target, size, [0], [pixels], self.stream, alone=True)

    @contextmanager
    def decode(self, data: bytes, options: Options) -> Iterator[tuple[Decoded, str]]:
        """Decodes a file, and blocks. Yields pixels, valid in the scope, and the decoder's name."""
        if self._first_choice:
            if decoded := self._first_choice.decode(data, options):
                yield decoded, "pynvjpeg"
                return
            self._counters.add_labels("fallbacks", ["pynvjpeg_declined"])
        with self._pillow.decode(data, options) as decoded:
            yield decoded, PILLOW_HIGH_BYTE if HIGH_BYTE_ONLY in decoded.losses else "pillow"

    def close(self) -> None:
        """Fails the files that wait, and those that are being decoded."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._pillow.interrupt()
        for thread in self._threads:
            thread.join()
