"""The engine as the event loop sees it: nothing here blocks on the GPU or on Pillow."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Response

from warmpix.arrays import Lease, Tensor
from warmpix.engine.engine import Engine
from warmpix.engine.notifying import Want
from warmpix.keys import Key, Options
from warmpix.results import Result
from warmpix.service.batcher import Batcher
from warmpix.service.formats import Delivery, deliver, describe, image_headers, wrap
from warmpix.service.schemas import BatchBody
from warmpix.sources import Source
from warmpix.transform.spec import Transform

T = TypeVar("T")


class Backend:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._batcher = Batcher(engine)
        self._threads = ThreadPoolExecutor(8, "responder")
        self._batch_threads = ThreadPoolExecutor(8, "batch")  # apart, as they may wait for Pillow

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    async def decode(
        self, data: bytes, options: Options, spec: Transform | None, delivery: Delivery
    ) -> Response:
        """Hits go through the batcher as well: together they are hashed and fetched faster."""
        plain = Want.NOTHING if delivery.format == "json" else Want.PIXELS
        want = plain if spec is None and delivery.format in ("npy", "raw", "json") else Want.LEASE
        ((result, payload),) = await self._batcher.submit([data], options, want)
        if result.error is not None:
            raise type(result.error)(*result.error.args) from result.error.__cause__
        if isinstance(payload, Lease):
            return await self.call(self._respond, payload, spec, delivery)
        return describe(result) if payload is None else wrap(payload, result, delivery.format)

    async def fetch(self, key: Key, spec: Transform | None, delivery: Delivery) -> Response:
        return await self.call(lambda: self._respond(self.engine.get(key), spec, delivery))

    def _respond(self, lease: Lease, spec: Transform | None, delivery: Delivery) -> Response:
        with lease:
            image: Tensor = self.engine._transform(lease, spec) if spec else lease
            height, width, _ = image.shape
            stored = lease.key in self.engine
            result = Result(lease.key, (height, width, 3), lease.cached, lease.decoder, stored)
            if delivery.format == "json":
                return describe(result)
            return deliver(image, [result], delivery, image_headers(result))

    async def add(self, sources: Sequence[Source], options: Options) -> list[Result]:
        return [result for result, _ in await self._batcher.submit(sources, options, Want.NOTHING)]

    async def batch(
        self, sources: Sequence[Source], body: BatchBody, options: Options, delivery: Delivery
    ) -> Response:
        def run() -> Response:
            batch = self.engine.batch(
                sources,
                body.transform,
                boxes=body.boxes,
                flips=body.flips,
                on_error=body.on_error,
                exif=options.exif,
                store_size=options.store_size,
            )
            headers = {"X-Batch-Shape": ",".join(map(str, batch.shape))}
            if batch.shape[0] < len(sources) and delivery.format != "frame":
                headers["X-Skipped"] = ",".join(map(str, batch.errors))
            return deliver(batch, batch.results, delivery, headers)

        return await asyncio.get_running_loop().run_in_executor(self._batch_threads, run)

    async def stats(self) -> dict[str, Any]:
        return await self.call(self.engine.stats) | self._batcher.stats()

    def close(self) -> None:
        self._batcher.close()
        self._threads.shutdown()
        self._batch_threads.shutdown()
