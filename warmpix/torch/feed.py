"""Turns jobs into batches, ahead of their use. Both loaders run on this."""

import functools
import itertools
import os
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import Any

import torch

from warmpix.api.keys import Options
from warmpix.errors import SourceError, WarmpixError
from warmpix.torch.calls import Caller
from warmpix.torch.jobs import Job, NothingLeft, Outputs, bad_rows
from warmpix.torch.progress import Pass
from warmpix.torch.turns import Turns
from warmpix.transform.spec import OnError


class _Source:
    """Takes jobs early. An error among them is kept until the batches before it are given."""

    def __init__(self, jobs: Iterator[Job]) -> None:
        self._jobs, self._waiting = jobs, deque[Job]()
        self.error: Exception | None = None

    def peek(self, count: int = 1) -> deque[Job]:
        try:
            while len(self._waiting) < count and not self.error:
                self._waiting.append(next(self._jobs))
        except StopIteration:
            pass
        except Exception as error:
            self.error = error
        return self._waiting

    def take(self, count: int) -> list[Job]:
        waiting = self.peek(count)
        return [waiting.popleft() for _ in range(min(count, len(waiting)))]


class Feed:
    """Jobs are taken, and batches put together, on the caller's thread. The engine is called on
    other threads, with a side stream. Batches are valid on the caller's current torch stream."""

    def __init__(
        self,
        engine: Any,
        options: Options,
        prefetch: int,
        on_error: OnError,
        errors: dict[Any, WarmpixError],
    ) -> None:
        self.device = torch.device(engine.device)
        self._caller = Caller(engine, options)
        self._prefetch, self._on_error, self._errors = prefetch, on_error, errors
        self._spare: Job | None = None  # of `make`

    def run(self, jobs: Iterator[Job], this: Pass) -> Iterator[Any]:
        """A batch for each job, counted in `this`. The jobs begin at its `first_job`.

        Where all samples are bad, those of the batch before are used again, or else of the batch
        after, so that ranks stay in step.
        """
        spare, owed = next(jobs, None) if this.batches else None, 0
        with closing(self._prefetched(jobs)) as prefetched:
            for job, outputs, last in prefetched:
                batches = self._batch_of(job, outputs)
                if batches and self._on_error == "skip":
                    spare = job
                if not (batches := batches or self._again(spare, this.batches)):
                    owed += 1
                    continue
                for left in range(owed, -1, -1):
                    batches = batches or self._again(spare, this.batches)
                    this.batches, this.finished = this.batches + 1, last and not left
                    yield batches.pop()
                owed = 0
        if owed:
            raise self._all_bad()
        this.finished = True

    def make(self, job: Job) -> Any:
        """One batch at once. Blocks while its misses are decoded."""
        if batches := self._batch_of(job, self._caller.make([job])[0]):
            self._spare = job if self._on_error == "skip" else None
        elif not (batches := self._again(self._spare, 0)):
            raise self._all_bad()
        return batches[0]

    def _all_bad(self) -> SourceError:
        name, error = next(reversed(self._errors.items()))
        return SourceError(f"every file so far is bad, such as {_shown(name)}: {error}")

    def _batch_of(self, job: Job, outputs: Outputs) -> list[Any]:
        """A list of one, or of none."""
        for request, views in enumerate(outputs):
            for row, error in sorted(bad_rows(views).items()):
                self._report(job.name(request, row), error)
        try:
            return [job.assemble(outputs)]
        except NothingLeft:
            return []

    def _again(self, job: Job | None, step: int) -> list[Any]:
        return self._batch_of(job, self._caller.make([job], step + 1)[0]) if job else []

    def _report(self, name: Any, error: WarmpixError) -> None:
        if self._on_error == "raise":
            raise type(error)(f"{_shown(name)}: {error}")
        if name not in self._errors:
            warnings.warn(f"skipping {_shown(name)}: {error}", stacklevel=5)
        self._errors[name] = error

    def _prefetched(self, jobs: Iterator[Job]) -> Generator[tuple[Job, Outputs, bool], None, None]:
        """Also tells whether a job is the last."""
        source = _Source(jobs)
        # In one call, the engine reads one batch's files while the GPU decodes another's.
        fitting = map(self._caller.how_many_like, source.peek())
        per_call = max(min([self._prefetch, *fitting]), 1)
        calls_ahead = self._prefetch // per_call
        # The first batch is made alone, since the caller is waiting for it.
        sizes = itertools.chain([1], itertools.repeat(per_call))
        ahead: deque[tuple[list[Job], Future[list[Outputs]]]] = deque()
        with closing(Turns()) as turns:
            while True:
                while len(ahead) <= calls_ahead and (group := source.take(next(sizes))):
                    ahead.append((group, turns.submit(functools.partial(self._caller.make, group))))
                if not ahead:
                    break
                group, call = ahead.popleft()
                for job, outputs in zip(group, call.result(), strict=True):
                    more = job is not group[-1] or ahead or source.peek() or source.error
                    yield job, outputs, not more
        if source.error:
            raise source.error


def _shown(name: Any) -> str:
    return f"{os.fspath(name)!r:.300}"
