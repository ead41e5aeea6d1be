"""Decoders that give host pixels, each driven by a thread, with their results uploaded."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from warmpix.decoder.limits import Limits
from warmpix.decoder.pillow.worker import Decoded, Worker
from warmpix.decoder.pynvjpeg import PynvjpegDecoder
from warmpix.device.packing import Part
from warmpix.engine.flights import Flights
from warmpix.engine.requests import Context, Request
from warmpix.errors import ClosedError, own_trouble
from warmpix.keys import Key, Options
from warmpix.settings import EngineSettings
from warmpix.transform.host import reduced

_QUEUED_BYTES = 256 << 20


class _Room:
    """Lets amounts in up to a total, in turn. One alone may be of any size."""

    def __init__(self, total: int) -> None:
        self._total, self._taken = total, 0
        self._turn = threading.Lock()  # or small ones could keep a large one out for ever
        self._changed = threading.Condition()

    def take(self, amount: int) -> None:
        with self._turn, self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + amount <= self._total)
            self._taken += amount

    def give(self, amount: int) -> None:
        with self._changed:
            self._taken -= amount
            self._changed.notify_all()

    def await_empty(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken)


class _Turn:
    """One decode's share of a room."""

    def __init__(self, room: _Room) -> None:
        self._room, self._taken = room, 0

    def grow_to(self, amount: int) -> None:
        if amount > self._taken:
            self.end()
            self._room.take(amount)
            self._taken = amount

    def end(self) -> None:
        self._room.give(self._taken)
        self._taken = 0


class PillowPool:
    def __init__(
        self,
        context: Context,
        flights: Flights,
        limits: Limits,
        settings: EngineSettings,
        first_choice: PynvjpegDecoder | None = None,
    ) -> None:
        self._context, self._flights, self._limits = context, flights, limits
        self._first_choice = first_choice
        self._refusing = False
        self._threads = ThreadPoolExecutor(settings.pillow_threads, "warmpix-pillow")
        self._workers: queue.LifoQueue[Worker] = queue.LifoQueue()  # those that run come first
        for _ in range(settings.pillow_threads):
            self._workers.put(Worker(settings.pillow_timeout))
        self.stream = context.cache.device.new_stream()
        self._queued_bytes, self._pixels = (
            _Room(_QUEUED_BYTES),
            _Room(settings.max_pixels_in_flight),
        )

    def submit(self, request: Request, index: int, key: Key, file: Part, options: Options) -> None:
        """Takes over a claimed key. Blocks while too many files wait already."""
        data = bytes(file)  # a path's data lies in a buffer that is about to be reused
        self._queued_bytes.take(len(data))
        self._threads.submit(self._run, request, index, key, data, options)

    @contextmanager
    def decode(self, data: bytes, options: Options) -> Iterator[tuple[Decoded, str]]:
        """Blocks. The pixels are valid in the scope. Also names the decoder."""
        if self._first_choice:
            if image := self._first_choice.decode(data, options.exif, self._limits):
                image = reduced(image, options.store_size) if options.store_size else image
                shape = image.height, image.width, 3
                yield Decoded(shape, memoryview(image.tobytes()), ()), self._first_choice.name
                return
            self._flights.count_fallback("pynvjpeg_declined")
        worker, turn = self._workers.get(), _Turn(self._pixels)
        try:
            yield worker.decode(data, options, self._limits, turn.grow_to), "pillow"
        finally:
            turn.end()
            worker.rest()
            self._workers.put(worker)

    def _run(self, request: Request, index: int, key: Key, data: bytes, options: Options) -> None:
        (cache, transfers, _, _), stream = self._context, self.stream
        try:
            if self._refusing:
                raise ClosedError.of_service()
            with cache.device.active(), self.decode(data, options) as (decoded, decoder):
                shape, pixels, losses = decoded
                entries = cache.reserve([key], [shape], decoder, stream)
                try:
                    transfers.upload(entries[0].address, len(pixels), [0], [pixels], stream)
                    cache.publish(entries, stream.record())
                except BaseException:
                    cache.abandon(entries, [stream.record()])
                    raise
        except BaseException as error:
            self._flights.crash(request, index, key, own_trouble(error) or error)
        else:
            self._flights.count_losses(losses)
            self._flights.land(request, [index], entries)
        finally:
            self._queued_bytes.give(len(data))

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Files that wait, or come in this scope, fail instead of being decoded."""
        self._refusing = True
        try:
            yield
            self._queued_bytes.await_empty()
        finally:
            self._refusing = False

    def close(self) -> None:
        """Waits for the files that were submitted."""
        self._threads.shutdown()
        while not self._workers.empty():
            self._workers.get().close()
