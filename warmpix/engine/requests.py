"""What each kind of call does with its images as they become available."""

import functools
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from warmpix import interrupts
from warmpix.arrays import UINT8, Claim, Lease, Port, Tensor
from warmpix.cache import Cache, Entry
from warmpix.device import Scratch, Stream, Transfers
from warmpix.errors import SourceError, detached
from warmpix.keys import Key
from warmpix.results import Result
from warmpix.transform.cuda import CudaResampler
from warmpix.transform.host import HostResampler

# Asked before memory is taken for a result of so many bytes. It refuses by raising a WarmpixError.
Admit: TypeAlias = Callable[[int], None]


def admit_all(size: int) -> None:
    pass


class AdmitPeak:
    """An Admit for sizes that replace one another: only each rise is asked for."""

    def __init__(self, admit: Admit) -> None:
        self._admit, self._peak = admit, 0

    def __call__(self, size: int) -> None:
        self._admit(max(size - self._peak, 0))
        self._peak = max(size, self._peak)


class Context(NamedTuple):
    """The parts of an engine that requests and their results use."""

    cache: Cache
    transfers: Transfers
    resampler: CudaResampler | HostResampler
    port: Port

    def lease(self, entry: Entry, cached: bool, stream: Stream) -> Lease:
        """Takes over one hold on `entry`."""
        claim = Claim(self.port, stream, entry, functools.partial(self.cache.release, (entry,)))
        self.cache.order_reads((entry,), stream)
        claim.written = entry.ready
        return Lease(claim, entry.address, result_of(entry, cached))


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

    def expect(self, indices: Sequence[int], entries: Sequence[Entry]) -> None:
        """These are likely to be delivered as misses, and the caller has time to spare."""
        return

    def deliver(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        """Never raises an Exception: the thread may be at work for another request."""
        try:
            with self._context.cache.device.active():
                self._use(indices, entries, cached)
        except Exception as error:
            for index, entry in zip(indices, entries, strict=True):
                self._refuse(index, Key(entry.key), detached(error))
        finally:
            self._heard(len(indices))

    def fail(self, index: int, key: Key | None, error: BaseException) -> None:
        self._refuse(index, key, detached(error))
        self._heard(1)

    def _heard(self, count: int) -> None:
        with self._lock:
            self._unheard -= count
            if count and not self._unheard:
                self._finished.release()

    def wait(self) -> None:
        """Blocks until every source is accounted for. Raises what is not one source's fault."""
        while not self._finished.acquire(timeout=0.1):
            interrupts.allow()
        for error in self.errors.values():
            if not isinstance(error, SourceError):
                raise detached(error)

    def raise_first(self, name_index: bool = True) -> None:
        """Raises the error of the first bad source, if any."""
        if self.errors:
            index = min(self.errors)
            error = self.errors[index]
            assert isinstance(error, SourceError)
            raise error.at(index) if name_index else detached(error)


def result_of(entry: Entry, cached: bool) -> Result:
    return Result(cast(Key, entry.key), entry.shape, cached, entry.decoder, entry.resident)


_Delivery: TypeAlias = tuple[Sequence[int], Sequence[Entry], bool]


def _results_of(
    results: list[Any], deliveries: list[_Delivery], failures: dict[int, Result]
) -> list[Result]:
    """Completes and corrects `results`."""
    new = tuple.__new__  # a third of the cost of calling the class
    for indices, entries, cached in deliveries:
        for index, e in zip(indices, entries, strict=True):
            known = results[index]
            if known is None or known[1] is not e.shape or not e.resident:
                results[index] = new(Result, (e.key, e.shape, cached, e.decoder, e.resident, None))
    for index, failure in failures.items():
        results[index] = failure
    return results


class Reporting(Request):
    """Keeps what is needed to give a Result for each source."""

    def __init__(self, context: Context, count: int) -> None:
        super().__init__(context, count)
        self._count = count
        self._results: list[Any] = [None] * count
        self._deliveries: list[_Delivery] = []
        self._failures: dict[int, Result] = {}

    def _note(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        self._deliveries.append((indices, entries, cached))

    def _refuse(self, index: int, key: Any, error: Any) -> None:
        super()._refuse(index, key, error)
        self._failures[index] = Result.failure(key, error)

    def reporter(self) -> Callable[[], list[Result]]:
        """Results are made when asked for, so `stored` allows for what the call itself evicted."""
        return functools.partial(_results_of, self._results, self._deliveries, self._failures)


class Add(Reporting):
    def expect(self, indices: Sequence[int], entries: Sequence[Entry]) -> None:
        results, new = self._results, tuple.__new__
        for index, e in zip(indices, entries, strict=True):
            results[index] = new(Result, (e.key, e.shape, False, e.decoder, True, None))

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        self._context.cache.release(entries, ())
        self._note(indices, entries, cached)


class Get(Request):
    def __init__(self, context: Context, stream: Stream) -> None:
        super().__init__(context, 1)
        self._stream = stream
        self.leases: list[Lease] = []  # popped by the caller: a worker may outlive the call

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        self.leases.append(self._context.lease(entries[0], cached, self._stream))


class Read(Request):
    def __init__(self, context: Context, count: int, stream: Stream) -> None:
        super().__init__(context, count)
        self._stream = stream
        self.tensors: list[Any] = [None] * count

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        (cache, transfers, _, port), stream = self._context, self._stream
        try:
            sizes = [entry.size for entry in entries]
            memory = Scratch(cache.device, [sum(sizes)], stream)
            claim = Claim(port, stream, release=memory.free)
            bounds = list(itertools.accumulate(sizes, initial=memory.addresses[0]))
            cache.order_reads(entries, stream)
            transfers.gather(bounds, [entry.address for entry in entries], stream)
        finally:
            copied = stream.record()
            cache.release(entries, [copied])
        claim.written = copied
        tensors = self.tensors
        for index, target, entry in zip(indices, bounds, entries, strict=False):
            tensors[index] = Tensor(claim, target, entry.shape, UINT8)
