"""Decoders that give host pixels, on a pool of threads, with their results uploaded."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from PIL import Image

from warmpix.decoder import pillow
from warmpix.decoder.limits import Limits
from warmpix.decoder.pynvjpeg import PynvjpegDecoder
from warmpix.device.packing import Part
from warmpix.engine.flights import Flights
from warmpix.engine.requests import Context, Request
from warmpix.errors import ClosedError
from warmpix.keys import Key, Options
from warmpix.settings import EngineSettings
from warmpix.transform.host import apply_plan
from warmpix.transform.plan import REDUCTION, reduction_plan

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


@dataclass(frozen=True)
class _Turn(Limits):
    """One decode's limits. Passing an image's size, before its memory is taken, waits for room."""

    room: _Room
    taken: list[int]

    def check_pixels(self, width: int, height: int) -> None:
        super().check_pixels(width, height)
        if width * height > sum(self.taken):
            self.end()
            self.room.take(width * height)
            self.taken.append(width * height)

    def end(self) -> None:
        if self.taken:
            self.room.give(self.taken.pop())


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

    def decode(self, data: bytes, exif: bool, limits: Limits) -> tuple[Image.Image, str]:
        """On this thread. Also names the decoder."""
        if self._first_choice:
            if image := self._first_choice.decode(data, exif, limits):
                return image, self._first_choice.name
            self._flights.count_fallback("pynvjpeg_declined")
        return pillow.decode(data, exif, limits), "pillow"

    def _run(self, request: Request, index: int, key: Key, data: bytes, options: Options) -> None:
        cache, transfers = self._context[:2]
        stream, turn = self.stream, _Turn(**vars(self._limits), room=self._pixels, taken=[])
        try:
            if self._refusing:
                raise ClosedError.of_service()
            with cache.device.active():
                image, decoder = self.decode(data, options.exif, turn)
                if options.store_size:
                    plan = reduction_plan([(image.height, image.width)], options.store_size)
                    image = apply_plan(image, plan, 0, REDUCTION)
                shape, pixels = (image.height, image.width, 3), image.tobytes()
                del image
                entries = cache.reserve([key], [shape], decoder, stream)
                try:
                    transfers.upload(entries[0].address, len(pixels), [0], [pixels], stream)
                    cache.publish(entries, stream.record())
                except BaseException:
                    cache.abandon(entries, [stream.record()])
                    raise
        except BaseException as error:
            self._flights.crash(request, index, key, error)
        else:
            self._flights.land(request, [index], entries)
        finally:
            turn.end()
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
