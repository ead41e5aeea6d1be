"""Serves one worker's calls from the store in the engine's process."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from warmpix.api.store import Answer, BatchRequest, Delivery, HostArray, Store
from warmpix.codecs.jpeg.format import JpegFormat
from warmpix.device.base import Bytes
from warmpix.device.dtypes import name_of
from warmpix.errors import as_resource_error
from warmpix.service.load import Load, Ticket
from warmpix.service.workers import packed
from warmpix.service.workers.arena import Arena, SegmentSlice
from warmpix.service.workers.channel import Channel, Loan
from warmpix.sources.keys import Options
from warmpix.sources.kinds import Source

_NO_FILES = memoryview(b"")


class CallTarget(NamedTuple):
    """What all workers' calls go to."""

    store: Store
    load: Load
    answers: Arena
    overrides: Mapping[str, Callable[[], Awaitable[Any]]]  # methods that concern the workers too


class _Call:
    """Unpacks a call with sources, and places its answer in the arena.

    Whatever may still write that answer refers to this, and so keeps the slice from reuse.
    """

    __slots__ = ("_answers", "_store", "shared", "ticket")

    def __init__(self, backend: CallTarget) -> None:
        self._store, self._answers = backend.store, backend.answers
        self.ticket = Ticket(backend.load)
        self.shared: SegmentSlice | None = None

    def _place(self, size: int) -> tuple[memoryview, int]:
        try:
            shared = self.shared = self._answers.take(size)
        except OSError as error:
            raise as_resource_error(error) or error from None
        return shared.memory, shared.address

    def _delivery(
        self, pixels: bool, session: str | None, returned: tuple[int, ...], jpeg: JpegFormat | None
    ) -> Delivery:
        return Delivery(pixels, self.ticket.take_answer, session, returned, self._place, jpeg)

    async def image(self, sources: list[Source], wanted: Any, steps: bytes) -> Any:
        options, spec = packed.unpack_steps(steps)
        return _pack(await self._store.image(sources[0], options, spec, self._delivery(*wanted)))

    def _many(self, wanted: Any, steps: bytes, rest: Any) -> tuple[Options, BatchRequest, Delivery]:
        options, spec = packed.unpack_steps(steps)
        assert spec is not None
        return options, BatchRequest(spec, *rest), self._delivery(*wanted)

    async def batch(self, sources: list[Source], *asked: Any) -> Any:
        return _pack(await self._store.batch(sources, *self._many(*asked)))

    async def encode(self, sources: list[Source], *asked: Any) -> Any:
        return _pack(await self._store.encode(sources, *self._many(*asked)))

    async def add(self, sources: list[Source], options: Options) -> Any:
        return packed.pack_results(await self._store.add(sources, options))


def _pack(answer: Answer) -> tuple[Any, ...]:
    results, array, table = answer
    described = (array.shape, name_of(array.dtype)) if isinstance(array, HostArray) else array
    return packed.pack_results(results), described, table


class EngineChannel(Channel):
    """The engine's end of a channel. Each of the worker's calls is a task."""

    def __init__(self, side: socket.socket, uploads: Bytes, backend: CallTarget) -> None:
        super().__init__(side, uploads)
        self._backend = backend
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self.report: bytes | None = None  # the worker's latest metrics; its first says it is ready
        self.reports, self.reported = 0, asyncio.Event()

    def on_call(
        self, number: int, method: str, files: Any, loan: Loan | None, arguments: tuple[Any, ...]
    ) -> None:
        try:
            memory = self.borrow(*loan) if loan else _NO_FILES
        except OSError as error:
            self.send("on_answer", number, packed.pack_error(error), None)
            return
        sources = None if files is None else packed.unpack_sources(files, memory)
        self._tasks[number] = self._loop.create_task(
            self._serve(number, method, sources, arguments)
        )

    async def _serve(
        self, number: int, method: str, sources: list[Source] | None, arguments: tuple[Any, ...]
    ) -> None:
        backend, loan = self._backend, None
        call = _Call(backend)
        try:
            if sources is None:
                function = backend.overrides.get(method) or getattr(backend.store, method)
                answer = await function(*arguments)
            else:
                answer = await getattr(call, method)(sources, *arguments)
                loan = call.shared and self.lend(call.shared)
                call.shared = None  # a slow file in its batch keeps the call
        except Exception as error:
            answer = packed.pack_error(error)
        finally:
            call.ticket.end()
            self._tasks.pop(number, None)
        self.send("on_answer", number, answer, loan)

    def on_cancel(self, number: int) -> None:
        if task := self._tasks.pop(number, None):
            task.cancel()

    def on_report(self, report: bytes) -> None:
        self.report = report
        self.reports += 1
        self.reported.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.reported.set()  # or someone would wait for it
        for number in list(self._tasks):
            self.on_cancel(number)
