"""The iterator of both loaders."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

from warmpix.core.finalizers import finalize
from warmpix.core.interrupts import Deferred
from warmpix.core.signals import is_from_handler
from warmpix.errors import ForkedError
from warmpix.torch.batch_maker import BatchMaker
from warmpix.torch.calls import CallQueue, outputs_of, wait_for
from warmpix.torch.jobs import Assembled, Job, Jobs, Outputs
from warmpix.torch.progress import Pass


class Begun(NamedTuple):
    this: Pass
    jobs: Jobs
    in_step: bool  # whether other ranks count on a batch for each step


class Batches:
    """Gives a pass's batches. It goes on after an error, which costs only its own batch.

    Jobs are taken, and batches put together, on the caller's thread. The engine is called ahead on
    other threads, with a side stream; those calls stop when the iterator is closed or dropped.
    """

    def __init__(self, loader: Any, maker: BatchMaker, begin: Callable[[], Begun]) -> None:
        self._loader, self._maker = loader, maker
        self._begin: Callable[[], Begun] | None = begin
        self._begun: Begun | None = None
        self._steps = deque[Job | Exception]()
        self._calls: CallQueue | None = None  # from the first job that has images
        self._pid, self._ended = os.getpid(), False
        self._per_call = self._most_per_call = 1  # jobs
        self._spare: Job | None = None  # the latest job that was not wholly bad
        # Of the latest batch, which a prefetcher's stream may read until the next is asked for.
        self._lent: Any = ()
        self._owed = deque[Job]()  # jobs that have no batch yet
        self._nothing_good = True

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled; save its state_dict()")

    def close(self) -> None:
        """Ends the pass early, and blocks until the engine's calls have stopped."""
        with Deferred():
            if self._calls:
                self._calls.close()
            self._steps.clear()
            self._begin = self._begun = self._spare = None
            self._lent = ()

    def __next__(self) -> Any:
        if os.getpid() != self._pid:
            raise ForkedError("this iterator belongs to the parent process; call iter(loader) here")
        self._lent = ()
        if begin := self._begin:
            self._begin = None  # a pass that cannot begin is over
            self._begun = begin()
            self._begun.this.jobs = weakref.ref(self._begun.jobs)
            self._nothing_good = not self._begun.this.place.batches
            del begin
        if self._begun is None:
            raise StopIteration
        if (made := self._next(*self._begun)) is None:
            self._end(self._begun.this)
        self._maker.indices, self._nothing_good = made.indices, False
        return made.batch

    def _next(self, this: Pass, jobs: Jobs, in_step: bool) -> Assembled | None:
        while not (made := self._repeated(this)):
            if (step := self._next_step(jobs)) is None:
                return None
            job, outputs = self._lent = step
            made = self._maker.finish(job, outputs)
            if made or in_step:
                self._owed.append(job)
            else:
                this.count(job, gave=False)
            if made:
                self._spare = job if in_step and self._maker.skips else None
                break
            if in_step and self._spare is None:
                self._spare = next(filter(self._maker.make, map(jobs.seeded, jobs.skipped())), None)
        if self._spare:
            self._spare.keep()
        this.count(self._owed.popleft(), gave=True)
        this.finished = self._ended and not (self._steps or self._owed)
        return made

    def _repeated(self, this: Pass) -> Assembled | None:
        """Remakes a neighbour in place of a wholly bad batch, so that ranks stay in step."""
        if self._owed and self._spare:
            return self._maker.make(self._spare, this.place.batches + 1)
        return None

    def _end(self, this: Pass) -> NoReturn:
        all_bad = self._owed or (self._nothing_good and this.place.batches)
        this.finished = True
        self.close()
        raise self._maker.nothing_left("every file so far is bad") if all_bad else StopIteration

    def _next_step(self, jobs: Jobs) -> tuple[Job, Outputs] | None:
        jobs.advance()
        if not self._steps:
            self._take(jobs, 1)  # alone, since the caller is waiting for it
        room = self._maker.prefetch * self._per_call
        while self._calls and len(self._steps) <= room and self._may_take(jobs):
            self._take(jobs, self._per_call)
        if not self._steps:
            return None
        if self._calls and not self._ended:
            for early in jobs.arrived(self._maker.prefetch + 1 - len(self._steps)):
                self._submit([jobs.seeded(early)])
        if isinstance(job := self._steps[0], Exception):
            del job  # or the traceback would be a cycle
            raise self._steps.popleft()  # type: ignore[misc]
        if job.promised and not job.promised[0].place:
            self._adapt(is_late=not job.promised[0].call.done())
        with Deferred():
            wait_for(job)
            self._steps.popleft()
            return job, outputs_of(job)

    def _adapt(self, is_late: bool) -> None:
        """Joins more small batches into a call while the program has to wait, and else fewer.
        Joining saves the host time, but takes jobs further ahead and more device memory."""
        wanted = 2 * self._per_call if is_late else self._per_call - 1
        self._per_call = max(min(wanted, self._most_per_call), 1)

    def _may_take(self, jobs: Jobs) -> bool:
        failed = self._steps and isinstance(self._steps[-1], Exception)
        return not self._ended and not failed and jobs.is_ready()

    def _take(self, jobs: Jobs, most: int) -> None:
        """Takes some jobs, and starts one call for them. An error waits for its turn."""
        group: list[Job] = []
        try:
            while len(group) < most and not self._ended and (not group or jobs.is_ready()):
                if job := jobs.take():
                    group.append(jobs.seeded(job))
                self._ended = job is None
        except BaseException as error:
            self._start(group)
            if not isinstance(error, Exception) or is_from_handler(error):
                raise
            self._steps.append(error)
        else:
            self._start(group)

    def _start(self, group: list[Job]) -> None:
        self._submit([job for job in group if job.needs_engine and job.promised is None])
        self._steps.extend(group)

    def _submit(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        caller = self._maker.caller
        self._most_per_call = caller.how_many_like(jobs[0])
        with Deferred():
            if self._calls is None:
                self._calls = CallQueue(caller)
                finalize(self, self._calls.finalize, at_exit=True)
            self._calls.submit(jobs)
