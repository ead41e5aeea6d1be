"""Decoders that give host pixels, on a pool of threads, with their results uploaded."""

import threading
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from warmpix.decoder import pillow
from warmpix.decoder.limits import Limits
from warmpix.decoder.pynvjpeg import PynvjpegDecoder
from warmpix.engine.flights import Flights
from warmpix.engine.requests import Context, Request
from warmpix.errors import SourceError
from warmpix.keys import Options
from warmpix.sources import Item
from warmpix.transform.host import apply_plan
from warmpix.transform.plan import REDUCTION, reduction_plan

_QUEUED_BYTES = 256 << 20


class PillowPool:
    def __init__(
        self,
        context: Context,
        flights: Flights,
        limits: Limits,
        threads: int,
        first_choice: PynvjpegDecoder | None = None,
    ) -> None:
        self._context, self._flights, self._limits = context, flights, limits
        self._first_choice = first_choice
        self._threads = ThreadPoolExecutor(threads, "warmpix-pillow")
        self.stream = context.cache.device.new_stream()
        self._queued = 0
        self._room = threading.Condition()

    def submit(self, request: Request, item: Item, options: Options) -> None:
        """Takes over a claimed item. Blocks while too many files wait already."""
        data = bytes(item.data)  # a path's data lies in a buffer that is about to be reused
        with self._room:
            self._room.wait_for(lambda: self._queued < _QUEUED_BYTES)
            self._threads.submit(self._run, request, item, data, options)
            self._queued += len(data)

    def _decode(self, data: bytes, exif: bool) -> tuple[Image.Image, str]:
        if self._first_choice:
            if image := self._first_choice.decode(data, exif, self._limits):
                return image, self._first_choice.name
            self._flights.count_fallback("pynvjpeg_declined")
        return pillow.decode(data, exif, self._limits), "pillow"

    def _run(self, request: Request, item: Item, data: bytes, options: Options) -> None:
        cache, transfers = self._context[:2]
        stream = self.stream
        try:
            with cache.device.active():
                image, decoder = self._decode(data, options.exif)
                if options.store_size:
                    plan = reduction_plan([(image.height, image.width)], options.store_size)
                    image = apply_plan(image, plan, 0, REDUCTION)
                shape, pixels = (image.height, image.width, 3), image.tobytes()
                del image
                entries = cache.reserve([item.key], [shape], decoder, stream)
                try:
                    transfers.upload(entries[0].address, len(pixels), [0], [pixels], stream)
                    cache.publish(entries, stream.record())
                except BaseException:
                    cache.abandon(entries, [stream.record()])
                    raise
        except SourceError as error:  # a fresh one, without the frames that hold the file
            self._flights.crash(request, item, type(error)(*error.args))
        except BaseException as error:
            self._flights.crash(request, item, error)
        else:
            self._flights.land(request, [item.index], entries)
        finally:
            with self._room:
                self._queued -= len(data)
                self._room.notify_all()

    def close(self) -> None:
        """Waits for the files that were submitted."""
        self._threads.shutdown()
