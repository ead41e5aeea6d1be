"""The request behind the service, which reports by callback because its callers cannot wait."""

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

from warmpix.arrays import Lease
from warmpix.cache import Entry
from warmpix.device import Stream
from warmpix.engine.requests import Context, Request, result_of
from warmpix.errors import WarmpixError
from warmpix.keys import Key
from warmpix.results import Result

HEADROOM = 128  # bytes before downloaded pixels, for a header


class Want(enum.Enum):
    NOTHING = enum.auto()
    LEASE = enum.auto()
    # In host memory, after HEADROOM. Many images share one wait for the device, which would
    # otherwise cost each a change of thread. A large one comes as a lease, not to hold them up.
    PIXELS = enum.auto()


Outcome: TypeAlias = tuple[Result, Lease | memoryview | None]


class Notify(Request):
    def __init__(
        self,
        context: Context,
        wants: Sequence[Want],
        stream: Stream,
        callback: Callable[[int, Outcome], None],
    ) -> None:
        super().__init__(context, len(wants))
        self._wants, self._stream, self._callback = wants, stream, callback

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        (cache, transfers, _, _), stream = self._context, self._stream
        leased, wanted, others = {}, {}, []
        for index, entry in zip(indices, entries, strict=True):
            want = self._wants[index]
            if want is Want.PIXELS and HEADROOM + entry.size <= transfers.largest_piece:
                wanted[index] = entry
            elif want is Want.NOTHING:
                others.append(entry)
            else:
                leased[index] = self._context.lease(entry, cached, stream)
        payloads: dict[int, Lease | memoryview] = {**leased}
        try:
            cache.order_reads(wanted.values(), stream)  # guard: download-after-ready
            parts = [(entry.address, entry.nbytes) for entry in wanted.values()]
            payloads.update(
                zip(wanted, transfers.download_many(parts, HEADROOM, stream), strict=True)
            )
        finally:  # with no fence: the copies are done, or nobody will see them
            cache.release([*others, *wanted.values()], ())
        for index, entry in zip(indices, entries, strict=True):
            self._callback(index, (result_of(entry, cached), payloads.get(index)))

    def _refuse(self, index: int, key: Key | None, error: BaseException) -> None:
        if not isinstance(error, WarmpixError):
            cause, error = error, WarmpixError(f"internal error: {error!r}")
            error.__cause__ = cause
        self._callback(index, (Result.failure(key, error), None))
