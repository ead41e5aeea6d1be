"""The store's methods as calls to an engine, each on a thread that may block."""

import functools
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
from prometheus_client import Metric

from warmpix.api.results import EntryInfo, Result
from warmpix.api.store import (
    HEADROOM,
    Answer,
    Backing,
    BatchRequest,
    Delivery,
    HostArray,
    Payload,
    SharedArray,
    Store,
    Want,
)
from warmpix.api.tensors import Lease, Tensor
from warmpix.core.admit import check_bytes
from warmpix.core.threads import ThreadPool
from warmpix.engine import selftest
from warmpix.engine.batch_writer import BatchSpec
from warmpix.engine.engine import Engine
from warmpix.engine.given_images import TransformTask
from warmpix.engine.tasks import BatchTask, EncodeTask
from warmpix.errors import (
    DeviceError,
    NotReadyError,
    ResourceError,
    WarmpixError,
    as_resource_error,
    without_traceback,
)
from warmpix.frontends.items import Items
from warmpix.frontends.transform import Transform
from warmpix.service.local.batcher import Batcher
from warmpix.service.local.sharing import Sharing
from warmpix.service.metrics import families_of, timed
from warmpix.settings import ServiceSettings
from warmpix.sources.keys import Key, Options
from warmpix.sources.kinds import SharedFile, Source
from warmpix.sources.table import Unchanging

log = logging.getLogger("warmpix")


def error_of(result: Result) -> Exception:
    """A failed result's error, or else the ResourceError behind it, which is no image's fault."""
    assert result.error is not None
    cause = result.error.__cause__
    return (as_resource_error(cause) if cause else None) or result.error


def _copied(sharing: Sharing | None, threads: int, sources: Sequence[Source]) -> Unchanging:
    """Replaces each SharedFile by a copy of its bytes. All are in one segment. Blocks."""
    shared = [source for source in sources if isinstance(source, SharedFile)]
    if not (shared and sharing):
        return Unchanging(sources)
    session, segment, start, size = shared[-1]
    copy = sharing.session(session).uploads.copy(segment, start + size, threads)
    return Unchanging(
        copy[s.start : s.start + s.size] if isinstance(s, SharedFile) else s for s in sources
    )


class LocalStore(Store):
    """A store over one engine. Closing it closes `sharing`, but not the engine."""

    def __init__(self, engine: Engine, sharing: Sharing | None = None) -> None:
        self.engine, self.settings, self._sharing = engine, engine.settings, sharing
        self.unfit = ""  # why the test decode failed
        try:
            selftest.check(engine)
        except WarmpixError as error:
            self.unfit = str(error)
            log.error("not ready: %s", error)
        self._copied = functools.partial(_copied, sharing, self.settings.copy_threads)
        self._batcher = Batcher(engine, self._copied)
        self.pacer = self._batcher.pacer
        self.threads = ThreadPool("store")

    @classmethod
    def serving(cls, engine: Engine, settings: ServiceSettings) -> Self:
        path = settings.share
        return cls(engine, Sharing(engine.backend, path, settings) if path else None)

    async def image(
        self, source: Source, options: Options, spec: Transform | None, delivery: Delivery
    ) -> Answer:
        """Gets one image through the batcher, where even hits are hashed and fetched faster."""
        want = Want.of(spec, delivery)
        ((result, made),) = await self._batcher.submit([source], options, want, delivery.admit)
        if result.error is not None:
            error = error_of(result)
            raise without_traceback(error) from error.__cause__
        if isinstance(made, Tensor):
            return await self.threads.run(self.finish, result, made, spec, delivery)
        return Answer.of_image(result, made)

    def finish(
        self, result: Result, image: Tensor, spec: Transform | None, delivery: Delivery
    ) -> Answer:
        """Transforms and delivers an image, where the batcher has left that undone. Blocks."""
        with ExitStack() as scope, timed("render"):
            if isinstance(image, Lease):
                scope.enter_context(image)
                if spec:
                    one = BatchSpec(spec, Items(1), admit=delivery.admit)
                    batch = self.engine.run(TransformTask(image, lambda count: one, "skip"))
                    for error in batch.errors.values():
                        raise without_traceback(error)
                    image = batch.split()[0].as_stored()
            array = self._deliver(image, delivery) if delivery.pixels else None
            return Answer([Result._make((result.key, image.shape, *result[2:]))], array)

    def _deliver(self, tensor: Tensor, delivery: Delivery) -> HostArray | SharedArray:
        """Copies a tensor into shared or host memory, and blocks until it is there."""
        if self._sharing and delivery.session is not None:
            loan = self._sharing.session(delivery.session).lend(tensor, delivery.returned)
            return SharedArray(loan, tensor.shape, tensor.dtype)
        if delivery.place:
            memory, _ = delivery.place(HEADROOM + tensor.nbytes)
            array = HostArray(memory, HEADROOM, tensor.shape, tensor.dtype)
        else:
            array = HostArray.empty(tensor.shape, tensor.dtype, HEADROOM)
        tensor.numpy(array.numpy())
        return array

    async def add(self, sources: Sequence[Source], options: Options) -> list[Result]:
        if SharedFile in map(type, sources):
            sources = await self.threads.run(self._copied, sources)
        outcomes = await self._batcher.submit(sources, options, Want(Payload.NOTHING))
        if self.engine.fault:  # no fault of the images'
            raise without_traceback(self.engine.fault)
        for result, _ in outcomes:
            if result.error and isinstance(error := error_of(result), ResourceError):
                raise without_traceback(error)
        return [result for result, _ in outcomes]

    async def batch(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer:
        def run() -> Answer:
            items = request.items(len(sources))
            spec = BatchSpec(request.transform, items, admit=delivery.admit, share=request.share)
            with timed("batch"):
                task = BatchTask(self._copied(sources), options, [spec], request.on_error)
                (batch,) = self.engine.run(task)
            with timed("render"):
                array = self._deliver(batch.as_stored(), delivery)
                return Answer(batch.results, array, batch.geometry_table())

        return await self.threads.run(run)

    async def encode(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer:
        format, total = delivery.jpeg, 0
        assert format is not None

        def admit(size: int) -> None:
            nonlocal total
            check_bytes(total := total + size, self.settings.max_output_size)
            delivery.admit(size)

        def run() -> Answer:
            items = request.items(len(sources))
            spec = BatchSpec(request.transform, items, admit=delivery.admit, share=request.share)
            with timed("batch"):
                asked = self._copied(sources), options, spec, format, request.on_error
                files = self.engine.run(EncodeTask(*asked, admit))
            with timed("render"):
                sizes = np.array(list(map(len, files)), np.int64)
                return Answer(files.results, HostArray.of_files(files, delivery.place), sizes)

        return await self.threads.run(run)

    async def missing(self, keys: Sequence[Key]) -> list[Key]:
        return self.engine.missing(keys)

    async def info(self, key: Key) -> EntryInfo:
        return self.engine.info(key)

    async def keys(self) -> list[Key]:
        return await self.threads.run(self.engine.keys)

    async def set_pinned(self, key: Key, pinned: bool) -> None:
        await self.threads.run(self.engine.pin if pinned else self.engine.unpin, key)

    async def remove(self, key: Key) -> bool:
        return await self.threads.run(self.engine.remove, key)

    async def clear(self) -> None:
        await self.threads.run(self.engine.clear)

    async def sharing_socket(self) -> str:
        return self._sharing.path if self._sharing else await super().sharing_socket()

    async def prove_session(self, session: str) -> None:
        if self._sharing:
            self._sharing.session(session)
        else:
            await super().prove_session(session)

    async def stats(self) -> dict[str, Any]:
        stats = await self.threads.run(self.engine.stats) | self._batcher.stats()
        return stats | (self._sharing.stats() if self._sharing else {})

    async def metrics(self, own: list[Metric]) -> list[Metric]:
        try:
            return own + families_of(await self.stats() | {"up": 1})
        except DeviceError:
            return own + families_of({"up": 0})

    async def health(self) -> Backing:
        if self.engine.fault:
            raise without_traceback(self.engine.fault)
        return Backing(self.engine.device, self.engine.decoder)

    async def readiness(self) -> Backing:
        backing = await self.health()
        if self.unfit:
            raise NotReadyError(self.unfit)
        return backing

    def close(self) -> None:
        self._batcher.close()
        self.threads.shutdown()
        if self._sharing:
            self._sharing.close()
