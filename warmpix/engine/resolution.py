"""One call's rows on their way to referenced slots of the cache, and the task that takes them."""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmpix.api.results import Result
from warmpix.cache.cache import CLAIMED, HIT, JOINED, Cache
from warmpix.cache.columns import DECODING, EVICTION_DEFERRED, FAILED
from warmpix.codecs.ingest import MAX_FILES
from warmpix.device import Fence, Stream
from warmpix.device.base import Ints
from warmpix.device.packing import wake_workers
from warmpix.engine.group import BackgroundDecode
from warmpix.engine.outcomes import Outcomes
from warmpix.engine.runtime import Runtime
from warmpix.errors import NotCachedError, without_traceback
from warmpix.sources.files import Files, split
from warmpix.sources.keys import Options
from warmpix.sources.kinds import as_list
from warmpix.sources.table import SourceTable

T = TypeVar("T")

# Files go to the GPU in groups, so that it decodes one while the host prepares the next. Each costs
# the host time, which only a call of large files has to spare.
_GROUP_BYTES = 32 << 20
_SMALL_GROUP_BYTES = 10 << 20
_LARGE_FILE = 512 << 10
_SCRATCH_FOR_A_BYTE = 16  # of a usual file; a group should be one round, as only those overlap
_WORTH_WAKING = 64  # files


class Claims(NamedTuple):
    """Rows that have a reference to a slot, which may still be being decoded."""

    rows: Ints
    slots: Ints
    statuses: Ints | int

    def part(self, which: NDArray[np.bool_] | Ints) -> "Claims":
        statuses = self.statuses if isinstance(self.statuses, int) else self.statuses[which]
        return Claims(self.rows[which], self.slots[which], statuses)

    def each_status(self) -> Ints:
        return np.broadcast_to(self.statuses, len(self.rows))

    def joined_with(self, more: "Claims") -> "Claims":
        statuses = self.statuses
        if statuses is not more.statuses:
            statuses = np.append(self.each_status(), more.each_status())
        both = Claims(np.append(self.rows, more.rows), np.append(self.slots, more.slots), statuses)
        return both.part(both.rows.argsort(kind="stable"))


class Chunk:
    """Rows whose images can be read, in rising order, with a reference to each slot."""

    __slots__ = ("_cache", "_referenced", "layouts", "rows", "slots", "statuses")

    def __init__(self, cache: Cache, rows: Ints, slots: Ints, statuses: Ints | int) -> None:
        self._cache, self.rows, self.slots, self.statuses = cache, rows, slots, statuses
        self.layouts = cache.columns.layouts.take(slots, 0)
        self._referenced = True

    def was_cached(self, at: int) -> bool:
        return (
            self.statuses if isinstance(self.statuses, int) else self.statuses.item(at)
        ) != CLAIMED

    def order_reads(self, stream: Stream) -> Fence | None:
        """Makes the images valid on `stream`. Call `release` with a fence after the reads."""
        return self._cache.order_reads(self.slots, stream)

    def keep(self) -> None:
        """Leaves the references to the caller."""
        self._referenced = False

    def release(self, *fences: Fence) -> None:
        if self._referenced:
            self._referenced = False
            self._cache.release(self.slots, fences)


class Task(Generic[T]):
    """Sources, and what is to be made of their images. `Engine.run` carries one out, once.

    The methods are called in this order, one at a time, with the engine's device active. Rows that
    fail go to `outcomes`, and to no chunk.
    """

    knows_keys = False  # `open` puts those of some files into `outcomes`, so hits need no hashing

    def __init__(self, sources: Any, options: Options, stream: object = None) -> None:
        self.sources = sources if isinstance(sources, list) else as_list(sources)
        self.options = options
        self.stream: Any = stream  # as the caller gave it, until it is adopted

    def adopt_stream(self, runtime: Runtime) -> None:
        """Makes a Stream of `stream`, if the task has a use for one. It may be called again."""

    def open(self, runtime: Runtime, outcomes: Outcomes) -> None:
        self.adopt_stream(runtime)
        self.runtime, self.outcomes = runtime, outcomes

    def take(self, chunk: Chunk) -> None:
        """Uses some of the images. Their references end on return, unless it keeps them."""

    def note_failures(self) -> None:
        """Acts on the failures in `outcomes`. It is called now and then while there are any."""

    def finish(self) -> T:
        raise NotImplementedError

    def close(self) -> None:
        """Frees what the task has taken. It is called in any case, even without `open`."""


class Resolution(Generic[T]):
    """The state of a task's rows. A Resolver moves them on, and `close` is due in any case.

    A row is first looked up, then `unread`, then in `claims`, and ends in a chunk or as a failure.
    With `paced`, Pillow's workers wait whenever the task falls behind, so it must not be paused.
    """

    result: T  # once `advance` has returned True

    def __init__(self, runtime: Runtime, task: Task[T], paced: bool = True) -> None:
        """Reads sources that are open files, so it belongs outside `Runtime.call` if it can."""
        self._runtime, self._cache, self._task, self.paced = runtime, runtime.cache, task, paced
        self.table = SourceTable(task.sources, task.options, runtime.paths)
        self.outcomes = Outcomes(runtime.cache, self.table.keys)
        self._sets_pace = paced and len(task.sources) > 1  # one file cannot fall behind
        self.is_new = True  # until it is looked up
        self.unread: deque[tuple[Ints, Files]] = deque()  # each is to be a group
        self.groups = 0  # that are open
        self.claims: Claims | None = None
        self.background: list[BackgroundDecode] = []
        self.own_decode: BackgroundDecode | None = None  # to be run in place of waiting
        self._end_stat: Callable[[], Ints] | None = None
        self._to_retry: list[int] = []
        self._is_adopted = False

    def open(self) -> None:
        """Opens the task, and starts to stat its paths, which other work may overlap."""
        if self.is_new and self.table.has_paths:
            self._end_stat = self.table.begin_stat(self.table.unnamed)
        self._task.open(self._runtime, self.outcomes)

    def adopt_claims(self, keys: Ints, claims: Claims) -> None:
        """Takes over all its rows from another call, in place of looking them up."""
        self.table.keys[:], self.claims = keys, claims
        self.is_new, self._is_adopted = False, True

    def adopt_failure(self, failure: Result) -> None:
        """Takes over how its only row ended in another call."""
        self.outcomes.failures[0], self.is_new = failure, False

    def give_up_claims(self) -> Claims | None:
        """Leaves the rows that are still being decoded to the caller, with their references."""
        claims, self.claims, self.background = self.claims, None, []
        return claims

    def look_up(self, few_hits_wait: bool) -> None:
        """References the hits, before any miss can evict them, and queues the other files.

        The task gets the hits at once. With `few_hits_wait`, a minority of paths comes with the
        first misses instead, which saves a chunk.
        """
        table, rows, self.is_new = self.table, self.table.unnamed, False
        if len(table.named):
            for row in self._give_hits(table.named).tolist():
                self._runtime.counters.add("misses", 1)
                self.outcomes.fail(row, NotCachedError.of(table.sources[row]))
        if table.has_paths:
            end_stat, self._end_stat = self._end_stat or table.begin_stat(rows), None
            rows = self._give_hits(end_stat(), few_hits_wait)
        elif self._task.knows_keys and len(rows):
            rows = self._give_hits(rows)
        if len(rows):
            self._queue(rows)

    def _give_hits(self, rows: Ints, few_hits_wait: bool = False) -> Ints:
        """Gives the task those of the rows whose keys are cached, and returns the others."""
        keys = self.table.keys
        slots, count = self._cache.acquire(keys if len(rows) == len(keys) else keys.take(rows, 0))
        if not count:
            return rows
        if count == len(rows):
            self._give(rows, slots, HIT)
            return rows[:0]
        found = slots >= 0
        if few_hits_wait and 2 * count < len(rows):
            self.add_claims(Claims(rows[found], slots[found], HIT))
        else:
            self._give(rows[found], slots[found], HIT)
        return rows[~found]

    def _give(self, rows: Ints, slots: Ints, statuses: Ints | int) -> None:
        chunk = Chunk(self._cache, rows, slots, statuses)
        try:
            self.outcomes.succeed(rows, chunk.layouts, statuses)
            self._task.take(chunk)
        finally:
            chunk.release()

    def _queue(self, rows: Ints) -> None:
        """Splits rows into groups, without those whose files are empty or too large."""
        runtime, limits, files = self._runtime, self._runtime.limits, self.table.files(rows)
        if len(rows) > _WORTH_WAKING and runtime.device.has_kernels:
            wake_workers(runtime.transfers.threads)
        if min(files.sizes) <= 0 or max(files.sizes) > limits.file_size:
            refusals = list(map(limits.refusal_of_size, files.sizes))
            self.table.errors |= {r: e for r, e in zip(rows.tolist(), refusals, strict=True) if e}
            files = self.table.files(rows := rows[[refusal is None for refusal in refusals]])
        large = sum(files.sizes) > len(rows) * _LARGE_FILE
        fitting = 0 if large else runtime.round_budget // _SCRATCH_FOR_A_BYTE
        most = min(max(fitting, _SMALL_GROUP_BYTES), _GROUP_BYTES)
        for part in split(files.sizes, most, MAX_FILES):
            self.unread.append((rows[part], files.part(part)))

    def has_room(self) -> bool:
        """Tells whether its background decodes have all started. Each that has not keeps its
        group's upload in device memory, so reading on would grow that without bound."""
        return not self.background or all(decode.started for decode in self.background)

    def add_claims(self, claims: Claims) -> None:
        self.claims = self.claims.joined_with(claims) if self.claims else claims

    def collect(self) -> None:
        """Gives the task the claimed rows that have been committed, and ends those that failed."""
        claims = self.claims
        if claims is None:
            return
        if self._sets_pace:
            self._runtime.fallback.pace(self.table)
        states = self._cache.states_of(claims.slots)
        if DECODING in (found := states.tobytes()) or FAILED in found:
            if found.count(DECODING) == len(found):
                return
            self.claims = claims.part(states == DECODING) if DECODING in found else None
            if FAILED in found:
                self._note_failed(claims.part(states == FAILED))
            claims, states = claims.part(states > FAILED), states[states > FAILED]
        else:
            self.claims = None
        rows, slots, statuses = claims
        if not isinstance(statuses, int) and np.count_nonzero(joined := statuses == JOINED):
            self._cache.count_hits(slots[joined])
            not_stored = joined & (states < EVICTION_DEFERRED)
            statuses = np.where(not_stored, CLAIMED, statuses)
        if len(rows):
            self._give(rows, slots, statuses)

    def _note_failed(self, failed: Claims) -> None:
        columns = failed.rows.tolist(), failed.slots.tolist(), failed.each_status().tolist()
        for row, slot, status in zip(*columns, strict=True):
            if (error := self._cache.error_of(slot)) is None:
                self._to_retry.append(row)
                continue
            self._runtime.counters.add("misses", status == JOINED)
            self._runtime.counters.add("failures", 1)
            self.outcomes.fail(row, without_traceback(error))
        self._cache.release(failed.slots, ())

    def _note_unreadable(self) -> None:
        """Fails the rows that never got as far as a key, but for those that get another try."""
        self._to_retry += self.table.stat_changed().tolist()
        while self.table.errors:
            self._runtime.counters.add("failures", 1)
            self.outcomes.fail(*self.table.errors.popitem(), has_key=False)

    def advance(self) -> bool:
        """Takes in what other threads have decoded, and queues the rows that get another try.
        Once no row is left, it finishes the task and returns True. No group may be open."""
        self.collect()
        if self._to_retry and self._is_adopted:  # its table knows nothing of its files yet
            self.table.keys[:], self._to_retry = 0, []
            self.is_new, self._is_adopted = True, False
            return False
        while self.table.errors or self._to_retry:
            self._note_unreadable()
            if self._to_retry:
                rows, self._to_retry = np.sort(self._to_retry), []
                self._queue(rows)
        if self.outcomes.failures:
            self._task.note_failures()
        if self.unread or self.claims:
            return False
        self.result = self._task.finish()
        return True

    def close(self) -> None:
        claims, self.claims = self.claims, None
        try:
            try:
                if decode := self.own_decode:
                    self.own_decode = None
                    decode.run_on_thread()
            finally:
                self._task.close()
        finally:
            if self._sets_pace:
                self._runtime.fallback.stop_pacing(self.table)
            if claims:
                self._cache.release(claims.slots, ())
            else:  # they have committed, and only give their references and scratch back
                while self.background:
                    self.background.pop().join()
