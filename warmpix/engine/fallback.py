"""Pillow on a pool of threads, with its results uploaded into the cache."""

import threading
from concurrent.futures import ThreadPoolExecutor

from warmpix.decoder import pillow
from warmpix.decoder.limits import Limits
from warmpix.engine.flights import Flights
from warmpix.engine.requests import Context, Request
from warmpix.errors import SourceError
from warmpix.keys import Options
from warmpix.sources import Item
from warmpix.transform.host import apply_plan
from warmpix.transform.plan import REDUCTION, reduction_plan

_QUEUED_BYTES = 256 << 20


class PillowPool:
    def __init__(self, context: Context, flights: Flights, limits: Limits, threads: int) -> None:
        self._context, self._flights, self._limits = context, flights, limits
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

    def _run(self, request: Request, item: Item, data: bytes, options: Options) -> None:
        cache, transfers = self._context[:2]
        stream = self.stream
        try:
            with cache.device.active():
                image = pillow.decode(data, options.exif, self._limits)
                if options.store_size:
                    plan = reduction_plan([(image.height, image.width)], options.store_size)
                    image = apply_plan(image, plan, 0, REDUCTION)
                shape, pixels = (image.height, image.width, 3), image.tobytes()
                del image
                entries = cache.reserve([item.key], [shape], "pillow", stream)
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
