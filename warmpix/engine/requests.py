"""What each kind of call does with its images as they become available."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from warmpix.cache import Cache, Entry
from warmpix.device import Scratch, Stream, Transfers
from warmpix.engine.arrays import UINT8, Claim, Lease, Tensor
from warmpix.engine.gate import Gate
from warmpix.errors import SourceError, WarmpixError
from warmpix.keys import Key
from warmpix.results import Result


class Context(NamedTuple):
    """The parts of an engine that requests and their results use."""

    cache: Cache
    transfers: Transfers
    gate: Gate

    def own(self, memory: Scratch) -> Claim:
        """Hands pooled memory over to a caller."""
        home = memory.stream
        return Claim(self.transfers, self.gate, home, lambda other: other.follow(home), memory.free)


class Request(ABC):
    """Hears of each source exactly once, in any order and on any thread."""

    def __init__(self, context: Context, count: int) -> None:
        self._context = context
        self.errors: dict[int, BaseException] = {}
        self._unheard = count
        self._lock = threading.Lock()
        self._finished = threading.Lock()  # cheaper than an Event, and there is one waiter
        if count:
            self._finished.acquire()

    @abstractmethod
    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        """Takes over one hold on each entry, also if it raises."""

    def _refuse(self, index: int, key: Key | None, error: BaseException) -> None:
        self.errors[index] = error

    def deliver(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        """Never raises an Exception: the thread may be at work for another request."""
        try:
            with self._context.cache.device.active():
                self._use(indices, entries, cached)
        except Exception as error:
            for index, entry in zip(indices, entries, strict=True):
                self._refuse(index, Key(entry.key), error)
        finally:
            self._heard(len(indices))

    def fail(self, index: int, key: Key | None, error: BaseException) -> None:
        self._refuse(index, key, error)
        self._heard(1)

    def _heard(self, count: int) -> None:
        with self._lock:
            self._unheard -= count
            if count and not self._unheard:
                self._finished.release()

    def wait(self) -> None:
        """Blocks until every source is accounted for. Raises what is not one source's fault."""
        self._finished.acquire()
        for error in self.errors.values():
            if not isinstance(error, SourceError):
                raise error

    def raise_first(self, name_index: bool = True) -> None:
        """Raises the error of the first bad source, if any."""
        if self.errors:
            index = min(self.errors)
            error = self.errors[index]
            raise type(error)(f"source {index}: {error}" if name_index else str(error))


def _result_of(entry: Entry, cached: bool) -> Result:
    fields = entry.key, entry.shape, cached, entry.decoder, entry.resident, None
    return tuple.__new__(Result, fields)  # a third of the cost of calling the class


class Add(Request):
    def __init__(self, context: Context, count: int) -> None:
        super().__init__(context, count)
        self._outcomes: list[Any] = [None] * count

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        self._context.cache.release(entries, ())
        for index, entry in zip(indices, entries, strict=True):
            self._outcomes[index] = entry, cached

    def _refuse(self, index: int, key: Key | None, error: BaseException) -> None:
        super()._refuse(index, key, error)
        self._outcomes[index] = None, key

    def results(self) -> list[Result]:
        """Made last, so that `stored` allows for what the call itself evicted."""
        errors: dict[int, Any] = self.errors
        return [
            _result_of(entry, detail) if entry else Result.failure(detail, errors[i])
            for i, (entry, detail) in enumerate(self._outcomes)
        ]


class Get(Request):
    def __init__(self, context: Context, stream: Stream) -> None:
        super().__init__(context, 1)
        self._stream = stream
        self.leases: list[Lease] = []  # popped by the caller: a worker may outlive the call

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        self.leases.append(Lease(*self._context, entries[0], cached, self._stream))


class Read(Request):
    def __init__(self, context: Context, count: int, stream: Stream) -> None:
        super().__init__(context, count)
        self._stream = stream
        self.tensors: list[Any] = [None] * count

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        (cache, transfers, _), stream = self._context, self._stream
        try:
            sizes = [entry.size for entry in entries]
            memory = Scratch(cache.device, [sum(sizes)], stream)
            claim = self._context.own(memory)
            targets = list(itertools.accumulate(sizes[:-1], initial=memory.addresses[0]))
            cache.order_reads(entries, stream)
            transfers.gather(targets, [entry.address for entry in entries], sizes, stream)
        finally:
            cache.release(entries, [stream.record()])
        for index, target, entry in zip(indices, targets, entries, strict=True):
            self.tensors[index] = Tensor(claim, target, entry.shape, UINT8)


class Notify(Request):
    """Reports each source by a callback as soon as it is known; for callers that cannot wait."""

    def __init__(
        self,
        context: Context,
        leases: Sequence[bool],
        stream: Stream,
        callback: Callable[[int, Result, Lease | None], None],
    ) -> None:
        super().__init__(context, len(leases))
        self._leases, self._stream, self._callback = leases, stream, callback

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        pairs = list(zip(indices, entries, strict=True))
        self._context.cache.release([entry for i, entry in pairs if not self._leases[i]], ())
        for index, entry in pairs:
            lease = (
                Lease(*self._context, entry, cached, self._stream) if self._leases[index] else None
            )
            self._callback(index, _result_of(entry, cached), lease)

    def _refuse(self, index: int, key: Key | None, error: BaseException) -> None:
        if not isinstance(error, WarmpixError):
            cause, error = error, WarmpixError(f"internal error: {error!r}")
            error.__cause__ = cause
        self._callback(index, Result.failure(key, error), None)
