"""The engine as the event loop sees it: nothing here blocks on the GPU or on Pillow."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from warmpix.engine.arrays import Lease
from warmpix.engine.engine import Engine
from warmpix.engine.sources import Hashed, Source
from warmpix.keys import Key, Options, digest_of
from warmpix.results import Result
from warmpix.service.batcher import Batcher
from warmpix.service.formats import Format, encode

T = TypeVar("T")

_HASH_INLINE_BYTES = 256 << 10  # up to here, hashing is quicker than changing threads


class Backend:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._batcher = Batcher(engine)
        self._threads = ThreadPoolExecutor(8, "responder")

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    async def decode(
        self, data: bytes, options: Options, format: Format
    ) -> tuple[Result, memoryview]:
        """Hits do not queue behind misses."""
        small = len(data) <= _HASH_INLINE_BYTES
        source = Hashed(data, digest_of(data) if small else await self.call(digest_of, data))
        if options.key(source.digest) in self.engine:
            return await self.call(self._fetch, source, options, format)
        ((result, lease),) = await self._batcher.submit([source], options, format != "json")
        if result.error is not None:
            raise type(result.error)(*result.error.args) from result.error.__cause__
        return result, await self.call(_encode, lease, format) if lease else memoryview(b"")

    async def fetch(self, key: Key, format: Format) -> tuple[Result, memoryview]:
        return await self.call(self._fetch, key, Options(), format)

    def _fetch(self, source: Source, options: Options, format: Format) -> tuple[Result, memoryview]:
        lease = self.engine.get(source, exif=options.exif)
        height, width, _ = lease.shape
        stored = lease.key in self.engine
        result = Result(lease.key, (height, width, 3), lease.cached, lease.decoder, stored)
        return result, _encode(lease, format)

    async def add(self, sources: Sequence[Source], options: Options) -> list[Result]:
        return [result for result, _ in await self._batcher.submit(sources, options, False)]

    async def stats(self) -> dict[str, Any]:
        return await self.call(self.engine.stats) | self._batcher.stats()

    def close(self) -> None:
        self._batcher.close()
        self._threads.shutdown()


def _encode(lease: Lease, format: Format) -> memoryview:
    with lease:
        return memoryview(b"") if format == "json" else encode(lease, format)
