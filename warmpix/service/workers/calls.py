"""Serves one worker's calls from the store in the engine's process. rows.py has single images."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from warmpix.api.store import BatchRequest, Delivery
from warmpix.device.base import Bytes
from warmpix.errors import as_resource_error
from warmpix.service.load import Load, Ticket
from warmpix.service.local.store import LocalStore
from warmpix.service.workers import packed
from warmpix.service.workers.arena import Arena, SegmentSlice
from warmpix.service.workers.channel import Loan, LoopChannel
from warmpix.sources.kinds import Source

_NO_FILES = memoryview(b"")


class CallTarget(NamedTuple):
    """What all workers' calls go to."""

    store: LocalStore
    load: Load
    answers: Arena
    overrides: Mapping[str, Callable[[], Awaitable[Any]]]  # methods that concern the workers too


class Reply:
    """Admits one call's array, and places it in the arena.

    Whatever may still write that array refers to this, and so keeps the slice from reuse.
    """

    __slots__ = ("_answers", "shared", "ticket")

    def __init__(self, backend: CallTarget) -> None:
        self._answers = backend.answers
        self.ticket = Ticket(backend.load)
        self.shared: SegmentSlice | None = None

    def _place(self, size: int) -> tuple[memoryview, int]:
        try:
            shared = self.shared = self._answers.take(size)
        except OSError as error:
            raise as_resource_error(error) or error from None
        return shared.memory, shared.address

    def delivery(self, pixels: bool, session: str | None, returned: tuple[int, ...]) -> Delivery:
        return Delivery(pixels, self.ticket.take_answer, session, returned, self._place)


class EngineChannel(LoopChannel):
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
            self.send("on_answers", [(number, packed.pack_error(error), None)])
            return
        sources = None if files is None else packed.unpack_sources(files, memory)
        self._tasks[number] = self._loop.create_task(
            self._serve(number, method, sources, arguments)
        )

    async def _serve(
        self, number: int, method: str, sources: list[Source] | None, arguments: tuple[Any, ...]
    ) -> None:
        backend, loan = self._backend, None
        reply = Reply(backend)
        try:
            if sources is None:
                function = backend.overrides.get(method) or getattr(backend.store, method)
                answer = await function(*arguments)
            elif method == "add":
                answer = packed.pack_results(await backend.store.add(sources, *arguments))
            else:
                steps, rest, sharing = arguments
                options, (_, spec, jpeg) = packed.unpack_steps(steps)
                assert spec is not None
                delivery = reply.delivery(*sharing)._replace(jpeg=jpeg)
                asked = sources, options, BatchRequest(spec, *rest), delivery
                answer = packed.pack_answer(await getattr(backend.store, method)(*asked))
                loan = reply.shared and self.lend(reply.shared)
        except Exception as error:
            answer = packed.pack_error(error)
        finally:
            reply.ticket.end()
            self._tasks.pop(number, None)
        self.send("on_answers", [(number, answer, loan)])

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
