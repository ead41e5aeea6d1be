"""The request behind the service, which reports by callback because its callers cannot wait."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from warmpix.arrays import Lease
from warmpix.cache import Entry
from warmpix.device import Stream
from warmpix.engine.requests import Admit, Context, Request, admit_all, result_of
from warmpix.errors import WarmpixError, detached
from warmpix.keys import Key
from warmpix.results import Result

HEADROOM = 128  # bytes before downloaded pixels, for a header


class Payload(enum.Enum):
    NOTHING = enum.auto()
    LEASE = enum.auto()
    # In host memory, after HEADROOM. Many images share one wait for the device, which would
    # otherwise cost each a change of thread. A large one comes as a lease, not to hold them up.
    PIXELS = enum.auto()


class Want(NamedTuple):
    payload: Payload
    admit: Admit = admit_all


Outcome: TypeAlias = tuple[Result, Lease | memoryview | None]
Report: TypeAlias = Callable[[dict[int, Outcome]], None]  # by the sources' places


class Notify(Request):
    def __init__(
        self, context: Context, wants: Sequence[Want], stream: Stream, report: Report
    ) -> None:
        super().__init__(context, len(wants))
        self._wants, self._stream, self._report = wants, stream, report

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        (cache, transfers, _, _), stream = self._context, self._stream
        outcomes: dict[int, Outcome] = {}
        held, wanted = dict(zip(indices, entries, strict=True)), {}
        try:
            for index, entry in zip(indices, entries, strict=True):
                payload, admit = self._wants[index]
                result = result_of(entry, cached)
                outcomes[index] = result, None
                if payload is Payload.NOTHING:
                    continue
                try:
                    admit(entry.nbytes)
                except WarmpixError as error:
                    outcomes[index] = Result.failure(result.key, detached(error)), None
                    continue
                if payload is Payload.PIXELS and HEADROOM + entry.size <= transfers.largest_piece:
                    wanted[index] = entry
                else:
                    home = cache.device.stream(None)  # its copy would hold the others up
                    outcomes[index] = result, self._context.lease(held.pop(index), cached, home)
            cache.order_reads(wanted.values(), stream)  # guard: download-after-ready
            parts = [(entry.address, entry.nbytes) for entry in wanted.values()]
            copies = transfers.download_many(parts, HEADROOM, stream)
            for index, pixels in zip(wanted, copies, strict=True):
                outcomes[index] = outcomes[index][0], pixels
        finally:  # with no fence: the copies are done, or nobody will see them
            cache.release(list(held.values()), ())
        self._report(outcomes)

    def _refuse(self, index: int, key: Key | None, error: BaseException) -> None:
        if not isinstance(error, WarmpixError):
            cause, error = error, WarmpixError(f"internal error: {error!r}")
            error.__cause__ = cause
        self._report({index: (Result.failure(key, error), None)})
