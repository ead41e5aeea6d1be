"""A worker's proxy for the store. calls.py has the other end."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import Metric

from warmpix.api.results import Result
from warmpix.api.store import HEADROOM, Answer, BatchRequest, Delivery, HostArray, Store
from warmpix.device.base import Bytes
from warmpix.device.dtypes import dtype_named
from warmpix.errors import ServerError, without_traceback
from warmpix.frontends.transform import Transform
from warmpix.service.metrics import collect_own
from warmpix.service.workers import packed
from warmpix.service.workers.arena import Arena
from warmpix.service.workers.channel import Channel, Loan
from warmpix.settings import EngineSettings
from warmpix.sources.keys import Key, Options
from warmpix.sources.kinds import Source


def _engine_is_gone() -> ServerError:
    return ServerError("the engine's process has ended")


class WorkerChannel(Channel):
    """A worker's end of its channel, which sends calls and awaits their answers."""

    def __init__(self, side: socket.socket, answers: Bytes, uploads: Arena) -> None:
        super().__init__(side, answers)
        self._uploads, self._numbers = uploads, itertools.count()
        self._waiting: dict[int, asyncio.Future[tuple[Any, memoryview | None]]] = {}

    async def call(
        self, method: str, sources: Sequence[Source] | None, *arguments: Any
    ) -> tuple[Any, memoryview | None]:
        """Calls a method of the store. Returns the answer, and the memory that came with it."""
        if self._transport.is_closing():
            raise _engine_is_gone()
        number, answered = next(self._numbers), self._loop.create_future()
        files, shared = (
            (None, None) if sources is None else packed.pack_sources(sources, self._uploads)
        )
        self.send("on_call", number, method, files, shared and self.lend(shared), arguments)
        self._waiting[number], shared = answered, None
        try:
            answer, memory = await answered
        except asyncio.CancelledError:
            self.send("on_cancel", number)
            raise
        finally:
            del self._waiting[number]
        if isinstance(answer, Exception):
            raise without_traceback(answer)
        return answer, memory

    def on_answer(self, number: int, answer: Any, loan: Loan | None) -> None:
        try:
            memory = loan and self.borrow(*loan)
        except OSError as error:
            answer, memory = packed.pack_error(error), None
        if (answered := self._waiting.get(number)) and not answered.done():
            answered.set_result((answer, memory))

    def report(self) -> None:
        """Sends this process's metrics, as a pickle that is loaded only for a scrape."""
        self.send("on_report", pickle.dumps(collect_own()))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for number in self._waiting:
            self.on_answer(number, _engine_is_gone(), None)


def _forwarded(method: str) -> Callable[..., Any]:
    """Makes a method of RemoteStore whose arguments and answer cross the channel as they are."""
    return lambda self, *arguments: self._ask(method, *arguments)


class RemoteStore(Store):
    def __init__(self, channel: WorkerChannel, settings: EngineSettings) -> None:
        self._channel, self.settings = channel, settings

    async def _ask(self, method: str, *arguments: Any) -> Any:
        return (await self._channel.call(method, None, *arguments))[0]

    async def _deliver(
        self, method: str, sources: Sequence[Source], delivery: Delivery, *arguments: Any
    ) -> Answer:
        """Asks for an array, and admits it here: the engine's admission ends with its answer."""
        wanted = delivery.pixels, delivery.session, delivery.returned, delivery.jpeg
        (results, array, table), memory = await self._channel.call(
            method, sources, wanted, *arguments
        )
        if memory is not None:
            array = HostArray(memory, HEADROOM, array[0], dtype_named(array[1]))
            delivery.admit(array.nbytes)
        return Answer(packed.unpack_results(results), array, table)

    async def image(
        self, source: Source, options: Options, spec: Transform | None, delivery: Delivery
    ) -> Answer:
        return await self._deliver("image", [source], delivery, packed.pack_steps(options, spec))

    async def add(self, sources: Sequence[Source], options: Options) -> list[Result]:
        return packed.unpack_results((await self._channel.call("add", sources, options))[0])

    async def batch(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer:
        steps = packed.pack_steps(options, request.transform)
        return await self._deliver("batch", sources, delivery, steps, request[1:])

    async def encode(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer:
        steps = packed.pack_steps(options, request.transform)
        return await self._deliver("encode", sources, delivery, steps, request[1:])

    async def missing(self, keys: Sequence[Key]) -> list[Key]:
        return list(map(Key, await self._ask("missing", list(map(str, keys)))))

    async def keys(self) -> list[Key]:
        return list(map(Key, await self._ask("keys")))

    async def metrics(self, own: list[Metric]) -> list[Metric]:
        """Asks the engine's process, which adds up those of all workers, `own` among them."""
        return list(await self._ask("metrics"))

    info = _forwarded("info")
    set_pinned = _forwarded("set_pinned")
    remove = _forwarded("remove")
    clear = _forwarded("clear")
    sharing_socket = _forwarded("sharing_socket")
    prove_session = _forwarded("prove_session")
    stats = _forwarded("stats")
    health = _forwarded("health")
    readiness = _forwarded("readiness")

    def close(self) -> None:
        """Does nothing, as its calls end with this process."""
