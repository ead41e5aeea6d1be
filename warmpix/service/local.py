"""The back end over an engine in this process."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Response
from prometheus_client import Metric

from warmpix.api.interrupts import stopping_when
from warmpix.api.keys import Key, Options
from warmpix.api.results import EntryInfo, Result
from warmpix.api.tensors import Lease, Tensor
from warmpix.engine import selftest
from warmpix.engine.answers import Payload, Want
from warmpix.engine.batching import BatchSpec
from warmpix.engine.engine import Engine
from warmpix.errors import (
    DeviceError,
    NotReadyError,
    ResourceError,
    WarmpixError,
    detached,
    own_trouble,
)
from warmpix.service.backend import Backend
from warmpix.service.batcher import UNBOUNDED, Batcher
from warmpix.service.formats import Delivery, deliver, deliver_batch, describe, image_headers, wrap
from warmpix.service.metrics import families_of, timed
from warmpix.service.schemas import BatchBody, Health
from warmpix.sources.kinds import Source
from warmpix.transform.items import Items
from warmpix.transform.spec import Transform

T = TypeVar("T")

log = logging.getLogger("warmpix")


def _raise_own_trouble(result: Result) -> None:
    """It is no fault of an image's, and so fails the whole request."""
    error = result.error
    if error is not None and error.__cause__ is not None:
        error = own_trouble(error.__cause__) or error
    if isinstance(error, ResourceError):
        raise detached(error)


class LocalBackend(Backend):
    def __init__(self, engine: Engine) -> None:
        self.engine, self.settings = engine, engine.settings
        self.unfit = ""  # why the test decode failed
        try:
            selftest.check(engine)
        except WarmpixError as error:
            self.unfit = str(error)
            log.error("not ready: %s", error)
        self._batcher = Batcher(engine)
        self._threads = ThreadPoolExecutor(8, "responder")
        # One for each batch, as it may wait for Pillow, and one of hits must not wait behind it.
        self._batch_threads = ThreadPoolExecutor(UNBOUNDED, "batch")
        self._closing = False

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    async def decode(
        self, data: bytes, options: Options, spec: Transform | None, delivery: Delivery
    ) -> Response:
        """Hits go through the batcher as well: together they are hashed and fetched faster."""
        plain = Payload.NOTHING if delivery.format == "json" else Payload.PIXELS
        is_plain = spec is None and delivery.format in ("npy", "raw", "json")
        want = Want(plain if is_plain else Payload.LEASE, delivery.admit)
        ((result, payload),) = await self._batcher.submit([data], options, want)
        if result.error is not None:
            _raise_own_trouble(result)
            raise detached(result.error) from result.error.__cause__
        if isinstance(payload, Lease):
            return await self._call(self._respond, payload, spec, delivery)
        return describe(result) if payload is None else wrap(payload, result, delivery.format)

    async def fetch(self, key: Key, spec: Transform | None, delivery: Delivery) -> Response:
        def run() -> Response:
            with self.engine.get(key) as lease:
                if spec is None and delivery.format != "json":
                    delivery.admit(lease.nbytes)
                return self._respond(lease, spec, delivery)

        return await self._call(run)

    def _respond(self, lease: Lease, spec: Transform | None, delivery: Delivery) -> Response:
        with lease, timed("render"):
            image: Tensor = self.engine._transform(lease, spec, delivery.admit) if spec else lease
            height, width, _ = image.shape
            stored = lease.key in self.engine
            result = Result(lease.key, (height, width, 3), lease.cached, lease.decoder, stored)
            if delivery.format == "json":
                return describe(result)
            return deliver(image, [result], delivery, image_headers(result))

    async def add(self, sources: Sequence[Source], options: Options) -> list[Result]:
        outcomes = await self._batcher.submit(sources, options, Want(Payload.NOTHING))
        if self.engine.fault:  # no fault of the images'
            raise detached(self.engine.fault)
        for result, _ in outcomes:
            _raise_own_trouble(result)
        return [result for result, _ in outcomes]

    async def batch(
        self, sources: Sequence[Source], body: BatchBody, options: Options, delivery: Delivery
    ) -> Response:
        given_up = threading.Event()

        def run() -> Response:
            items = Items(len(sources), body.boxes, body.flips)
            spec = BatchSpec(body.transform, items, admit=delivery.admit, share=body._share)
            with timed("batch"), stopping_when(lambda: given_up.is_set() or self._closing):
                batch = self.engine._batch(
                    self.engine._table(sources, options), spec, body.on_error
                )
            with timed("render"):
                return deliver_batch(batch, batch.results, delivery)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._batch_threads, run)
        finally:
            given_up.set()

    async def missing(self, keys: Sequence[Key]) -> list[Key]:
        return self.engine.missing(keys)

    async def info(self, key: Key) -> EntryInfo:
        return self.engine.info(key)

    async def keys(self) -> list[Key]:
        return await self._call(self.engine.keys)

    async def set_pinned(self, key: Key, pinned: bool) -> None:
        await self._call(self.engine.pin if pinned else self.engine.unpin, key)

    async def remove(self, key: Key) -> bool:
        return await self._call(self.engine.remove, key)

    async def clear(self) -> None:
        await self._call(self.engine.clear)

    async def stats(self) -> dict[str, Any]:
        """On a thread of the loop's, so that a scrape does not queue behind answers."""
        return await asyncio.to_thread(self.engine.stats) | self._batcher.stats()

    async def metrics(self, own: list[Metric]) -> list[Metric]:
        try:
            return own + families_of(await self.stats() | {"up": 1})
        except DeviceError:
            return own + families_of({"up": 0})

    async def health(self) -> Health:
        if self.engine.fault:
            raise detached(self.engine.fault)
        return Health(status="ok", device=self.engine.device, decoder=self.engine.decoder)

    async def readiness(self) -> Health:
        health = await self.health()
        if self.unfit:
            raise NotReadyError(self.unfit)
        return health

    def close(self) -> None:
        """Nobody waits for answers any more."""
        self._closing = True
        self._batcher.close()
        self._threads.shutdown(cancel_futures=True)
        self._batch_threads.shutdown(cancel_futures=True)
