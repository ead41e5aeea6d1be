"""An engine's Pillow workers, and the bound on the pixels that they decode at once."""

import math
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from warmpix.codecs.limits import Limits
from warmpix.codecs.pillow.worker import Decoded, PillowJob, Worker
from warmpix.core.segments import Segment
from warmpix.core.semaphore import WeightedSemaphore
from warmpix.errors import ResourceError, SourceError
from warmpix.sources.keys import Options


def _ask(
    worker: Worker, job: PillowJob, data: bytes, segment: Segment, admit: Callable[[int], None]
) -> tuple[Any, ...]:
    """Runs a job on a worker, and once more on a new one if the first was killed or stood still."""
    try:
        return worker.ask(job, segment, admit)
    except ResourceError:
        segment.write([data])
        return worker.ask(job, segment, admit)


class PillowPool:
    """Decodes files in `size` worker processes, for any number of threads."""

    def __init__(self, limits: Limits, size: int, timeout: float, pixels_at_once: int) -> None:
        # An eighth of the pixels is shared out beforehand, so that usual images need not ask.
        self._limits, self._unasked = limits, pixels_at_once // (8 * size)
        self._pixels = WeightedSemaphore(pixels_at_once - size * self._unasked)
        self._workers = [Worker(timeout) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # those that run come first
        for worker in self._workers:
            self._idle.put(worker)
        # One more, so that a file for the GPU never waits behind Pillow's own.
        self._adviser, self._asking = Worker(timeout), threading.Lock()

    @contextmanager
    def decode(self, data: bytes, options: Options) -> Iterator[Decoded]:
        """Decodes a file on a worker, and blocks. The pixels are valid in the scope.

        Bad input raises a SourceError.
        """
        job, taken = PillowJob(len(data), options, self._limits, self._unasked), 0

        def admit(pixels: int) -> None:
            nonlocal taken
            self._pixels.release(taken)
            self._pixels.acquire(taken := pixels)

        try:
            with ExitStack() as scope:
                worker = self._idle.get()
                try:
                    segment = scope.enter_context(worker.segment_with(data))
                    shape, start, *facts = _ask(worker, job, data, segment, admit)
                finally:
                    self._idle.put(worker)
                yield Decoded(shape, segment.view(start, start + math.prod(shape)), *facts)
        finally:
            if taken:
                self._pixels.release(taken)

    def jpeg_orientation(self, data: bytes) -> int:
        """Reads the EXIF orientation: 1 to 8, or 0 if Pillow refuses the file. Blocks."""
        try:
            with self._asking, self._adviser.segment_with(data) as segment:
                job = PillowJob(len(data))
                return int(_ask(self._adviser, job, data, segment, lambda pixels: None)[0])
        except SourceError:
            return 0

    def interrupt(self) -> None:
        """Makes the decodes that are running fail, and all later ones."""
        for worker in self._workers:
            worker.retire()

    def close(self) -> None:
        """Ends the workers. No decode may be running."""
        for worker in (*self._workers, self._adviser):
            worker.close()
