"""A worker's proxy for the store. calls.py and rows.py have the other ends."""

import asyncio
import itertools
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import Metric

from warmpix.api.results import Result
from warmpix.api.store import HEADROOM, Answer, BatchRequest, Delivery, HostArray, Store, Want
from warmpix.device.base import Bytes
from warmpix.device.dtypes import dtype_named
from warmpix.errors import ServerError, without_traceback
from warmpix.frontends.transform import Transform
from warmpix.service.metrics import collect_own, note_stages
from warmpix.service.workers import packed
from warmpix.service.workers.arena import Arena
from warmpix.service.workers.channel import Loan, LoopChannel
from warmpix.settings import EngineSettings
from warmpix.sources.keys import Key, Options, digests_of
from warmpix.sources.kinds import Source

_QUICK_BYTES = 1 << 20  # hashing more would hold the event loop up

# An answer, the memory that came with it, and when its batch started.
_Received = tuple[Any, memoryview | None, float]


def _engine_is_gone() -> ServerError:
    return ServerError("the engine's process has ended")


class WorkerChannel(LoopChannel):
    """A worker's end of a channel, which sends calls or rows and awaits their answers."""

    def __init__(self, side: socket.socket, answers: Bytes, uploads: Arena) -> None:
        super().__init__(side, answers)
        self._uploads, self._numbers = uploads, itertools.count()
        self._waiting: dict[int, asyncio.Future[_Received]] = {}

    def lend_files(self, sources: Sequence[Source]) -> tuple[list[Any], Loan | None]:
        """Packs sources for the next `ask`."""
        if self._transport.is_closing():
            raise _engine_is_gone()
        files, shared = packed.pack_sources(sources, self._uploads)
        return files, self.lend(shared) if shared else None

    async def ask(self, name: str, *arguments: Any) -> _Received:
        """Sends a message with a new number, and awaits the answer to that."""
        if self._transport.is_closing():
            raise _engine_is_gone()
        number = next(self._numbers)
        self.send(name, number, *arguments)
        self._waiting[number] = self._loop.create_future()
        try:
            received = await self._waiting[number]
        except asyncio.CancelledError:
            self.send("on_cancel", number)
            raise
        finally:
            del self._waiting[number]
        if isinstance(received[0], Exception):
            raise without_traceback(received[0])
        return received

    def on_answers(self, answers: list[tuple[int, Any, Loan | None]], started: float = 0) -> None:
        for number, answer, loan in answers:
            try:
                received = answer, loan and self.borrow(*loan), started
            except OSError as error:
                received = packed.pack_error(error), None, started
            if (answered := self._waiting.get(number)) and not answered.done():
                answered.set_result(received)

    def report(self) -> None:
        """Sends this process's metrics, as a pickle that is loaded only for a scrape.

        It waits its turn, behind the counting of requests that have just been answered.
        """
        self._loop.call_soon(lambda: self.send("on_report", pickle.dumps(collect_own())))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.on_answers([(number, _engine_is_gone(), None) for number in self._waiting])


def _forwarded(method: str) -> Callable[..., Any]:
    """Makes a method of RemoteStore whose arguments and answer cross the channel as they are."""
    return lambda self, *arguments: self._ask(method, *arguments)


def _plain(delivery: Delivery) -> tuple[Any, ...]:
    """The arguments from which the other end makes the delivery again, but for its `jpeg`."""
    return delivery.pixels, delivery.session, delivery.returned


def _unpacked(answer: Any, memory: memoryview | None, delivery: Delivery) -> Answer:
    """Undoes `pack_answer`, and admits the array: the engine's admission ends with its answer."""
    results, array, table = answer
    if memory is not None:
        array = HostArray(memory, HEADROOM, array[0], dtype_named(array[1]))
        delivery.admit(array.nbytes)
    return Answer(packed.unpack_results(results), array, table)


class RemoteStore(Store):
    """Sends single images as `rows`, straight to the batcher, and all else as `calls`."""

    def __init__(self, calls: WorkerChannel, rows: WorkerChannel, settings: EngineSettings) -> None:
        self._calls, self._rows, self.settings = calls, rows, settings

    async def _ask(self, method: str, *arguments: Any) -> Any:
        return (await self._calls.ask("on_call", method, None, None, arguments))[0]

    async def image(
        self, source: Source, options: Options, spec: Transform | None, delivery: Delivery
    ) -> Answer:
        """Hashes a small file here, so that the engine finds a hit without a look at it."""
        key, steps = None, packed.pack_steps(options, Want.of(spec, delivery))
        if isinstance(source, bytes) and len(source) <= _QUICK_BYTES:
            key = options.keys(digests_of([source])).tobytes()
        sharing, arrived = _plain(delivery), time.perf_counter()
        (file,), loan = self._rows.lend_files([source])
        answer, memory, started = await self._rows.ask("on_row", steps, file, loan, key, sharing)
        note_stages(arrived, started)
        (result,), array, _ = _unpacked(answer, memory, delivery)
        return Answer.of_image(result, array)

    async def add(self, sources: Sequence[Source], options: Options) -> list[Result]:
        files = self._calls.lend_files(sources)
        results, _, _ = await self._calls.ask("on_call", "add", *files, (options,))
        return packed.unpack_results(results)

    async def _many(
        self,
        method: str,
        sources: Sequence[Source],
        options: Options,
        request: BatchRequest,
        delivery: Delivery,
    ) -> Answer:
        steps = packed.pack_steps(options, Want.of(request.transform, delivery))
        asked = steps, request[1:], _plain(delivery)
        files = self._calls.lend_files(sources)
        answer, memory, _ = await self._calls.ask("on_call", method, *files, asked)
        return _unpacked(answer, memory, delivery)

    async def batch(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer:
        return await self._many("batch", sources, options, request, delivery)

    async def encode(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer:
        return await self._many("encode", sources, options, request, delivery)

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
