"""Decodes, transforms and fetches the images of concurrent requests together.

Each image is a row, whether an event loop of this process or a worker's channel brings it.
"""

import asyncio
import contextlib
import functools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from warmpix.api.store import Want
from warmpix.core.admit import Admit, admit_all
from warmpix.core.finalizers import finalize
from warmpix.core.interrupts import stopping_when
from warmpix.core.threads import ThreadPool
from warmpix.engine.answers import AnswersTask, Outcome, Recipient
from warmpix.engine.engine import Engine
from warmpix.errors import without_traceback
from warmpix.service.local.pacing import Pacer
from warmpix.service.metrics import BATCH_SIZES, note_stages
from warmpix.sources.keys import Options
from warmpix.sources.kinds import SharedFile, Source
from warmpix.sources.table import Unchanging

# A request of more images is a batch by itself, on a thread of its own. Then no hit waits for it,
# and it can be given up, which a batch can only be as a whole.
_MOST_SHARED = 8
_NO_KEY = bytes(32)

# The kind of its Batch, its Options, Want and source, its key's bytes if the caller has hashed it,
# its caller, and its number, which is in the caller's `waiting` until it is answered or given up.
Row: TypeAlias = tuple[type["Batch"], Options, Want, Source, bytes | None, Any, int]
Copy: TypeAlias = Callable[[Sequence[Source]], Unchanging]  # replaces SharedFiles by their bytes


class Batch(Recipient):
    """Rows of one kind of caller, with the same options. A subclass gives callers the outcomes."""

    def __init__(self, rows: list[Row]) -> None:
        super().__init__()
        self.started = time.perf_counter()
        _, _, self.wants, self.sources, self.keys, self.callers, self.numbers = zip(
            *rows, strict=True
        )

    def is_wanted(self) -> bool:
        for caller, number in zip(self.callers, self.numbers, strict=True):
            if number in caller.waiting:
                return True
        return False

    def fail(self, error: Exception) -> None:
        """Ends all rows that are still waiting."""
        raise NotImplementedError


class _Request:
    """A coroutine's rows. Only its event loop changes it."""

    def __init__(self, count: int, admit: Admit) -> None:
        self.waiting, self.admit = set(range(count)), admit
        self.future: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self.outcomes: dict[int, Outcome] = {}


class _LocalBatch(Batch):
    """Rows of coroutines in this process."""

    def admit_row(self, row: int, size: int) -> None:
        self.callers[row].admit(size)

    def report(self, outcomes: dict[int, Any]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[Any]] = {}
        while outcomes:
            row, outcome = outcomes.popitem()
            request = self.callers[row]
            answer = request, self.numbers[row], outcome
            by_loop.setdefault(request.future.get_loop(), []).append(answer)
        for loop, answers in by_loop.items():
            with contextlib.suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(_settle, answers, self.started)

    def fail(self, error: Exception) -> None:
        self.report(dict.fromkeys(range(len(self.callers)), error))


def _settle(answers: list[tuple[_Request, int, Outcome | Exception]], started: float) -> None:
    while answers:
        request, number, outcome = answers.pop()
        if request.future.done() or number not in request.waiting:
            continue
        if isinstance(outcome, Exception):
            request.future.set_exception(without_traceback(outcome))
            continue
        request.outcomes[number] = outcome
        request.waiting.remove(number)
        if not request.waiting:
            request.future.set_result(started)


def _run_if_alive(reference: "weakref.ref[Batcher]", rows: list[Row]) -> None:
    if batcher := reference():
        batcher.run(rows)


class Batcher:
    """Runs the rows that `pacer` gathers. Its threads keep neither it nor the engine alive."""

    def __init__(self, engine: Engine, copy: Copy = Unchanging) -> None:
        self._engine, self._copy = engine, copy
        self._lock = threading.Lock()
        self._counts = Counter(batches=0, batched_images=0)
        self._unsent: dict[asyncio.AbstractEventLoop, list[Row]] = {}  # in each one's present turn
        self._waiters = ThreadPool("waiter")  # for what would hold a batch up
        self.pacer: Pacer[Row] = Pacer(functools.partial(_run_if_alive, weakref.ref(self)))
        finalize(self, self.pacer.stop)

    async def submit(
        self, sources: Sequence[Source], options: Options, want: Want, admit: Admit = admit_all
    ) -> list[Outcome]:
        if not sources:
            return []
        request, arrived = _Request(len(sources), admit), time.perf_counter()
        rows: list[Row] = [
            (_LocalBatch, options, want, source, None, request, number)
            for number, source in enumerate(sources)
        ]
        try:
            if len(rows) > _MOST_SHARED:
                self._waiters.submit(self.run, rows)
            elif (loop := request.future.get_loop()) in self._unsent:
                self._unsent[loop] += rows
            else:
                self._unsent[loop] = rows
                loop.call_soon(lambda: self.pacer.add(self._unsent.pop(loop)))
            del rows  # which others' are added to
            note_stages(arrived, await request.future)
            return [request.outcomes[number] for number in range(len(sources))]
        finally:  # its rows may outlive this call, beside a slow one in their batch
            request.future.cancel()
            request.waiting.clear()
            request.outcomes.clear()

    def stats(self) -> dict[str, Any]:
        return dict(self._counts)

    def run(self, rows: list[Row]) -> None:
        """Runs the rows that are still wanted, in as few batches as their options allow."""
        try:
            for (kind, options), group in self._grouped(rows).items():
                batch = kind(group)
                self._attempt(batch, functools.partial(self._start, batch, options))
        except Exception as error:
            for row in rows:
                row[0]([row]).fail(without_traceback(error))

    def _grouped(self, rows: list[Row]) -> dict[tuple[type[Batch], Options], list[Row]]:
        alike: dict[tuple[type[Batch], Options], list[Row]] = {}
        group: list[Row] = []
        for row in rows:
            kind, options, want, source, key, caller, number = row
            if number not in caller.waiting:
                continue
            if type(source) is SharedFile:
                try:
                    row = kind, options, want, self._copy([source])[0], key, caller, number
                except Exception as error:
                    kind([row]).fail(without_traceback(error))
                    continue
            if not (group and group[-1][0] is kind and group[-1][1] is options):  # saves a hash
                group = alike.setdefault((kind, options), [])
            group.append(row)
        return alike

    def _start(self, batch: Batch, options: Options) -> Callable[[], None] | None:
        BATCH_SIZES.observe(count := len(batch.sources))
        with self._lock:
            self._counts["batches"] += 1
            self._counts["batched_images"] += count
        keys = None
        if any(batch.keys):
            joined = b"".join([key or _NO_KEY for key in batch.keys])
            keys = np.frombuffer(joined, np.int64).reshape(count, -1)
        sources, wants = Unchanging(batch.sources), list(batch.wants)
        return self._engine.start(AnswersTask(sources, options, wants, batch, keys))

    def _attempt(self, batch: Batch, step: Callable[[], Callable[[], None] | None]) -> None:
        """Runs a step, and fails the batch if it raises. No cycle may keep its memory alive."""
        closed = self.pacer.closed
        try:
            with stopping_when(lambda: closed.is_set() or not batch.is_wanted()):
                rest = step()
        except Exception as error:
            batch.fail(without_traceback(error))
            return
        if rest is not None:
            with contextlib.suppress(RuntimeError):  # it is queued, though no thread started
                self._waiters.submit(self._attempt, batch, rest)

    def close(self) -> None:
        """Gives up what is still running."""
        self.pacer.close()
        self._waiters.shutdown()
