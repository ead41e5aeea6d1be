"""Runs a data set and its `collate_fn` under a loader of torch's own, which gives jobs."""

import dataclasses
import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import UnidentifiedImageError
from torch.utils import data

from warmpix.core.signals import is_from_handler
from warmpix.errors import (
    CorruptImageError,
    NotAnImageError,
    UnreadablePathError,
    WarmpixError,
    as_resource_error,
)
from warmpix.torch.arrivals import jobs_to_start
from warmpix.torch.collator import Collator
from warmpix.torch.fetch_hook import Fetch, Fetching
from warmpix.torch.folders import Folders
from warmpix.torch.jobs import EmptyJob, Job, Jobs, NothingLeft, without
from warmpix.torch.pairing import watching_generators
from warmpix.torch.placeholders import check_paired
from warmpix.torch.progress import Pass, saved_generators
from warmpix.torch.randomness import Borrowed, Draws, States, mark_as_private
from warmpix.torch.recorded_job import RecordedJob
from warmpix.torch.recording import is_from_bad_file
from warmpix.torch.sampling import Order, SamplerStep

_SPARES = 4  # of a stream's skipped jobs


def _refusal(error: Exception) -> WarmpixError | None:
    """Our error for one with which Pillow has refused a file, and None for any other."""
    if is_from_handler(error) or as_resource_error(error) or not is_from_bad_file(error):
        return None
    if isinstance(error, UnidentifiedImageError):
        return NotAnImageError(str(error))
    is_unreadable = isinstance(error, OSError) and error.errno is not None
    return (UnreadablePathError if is_unreadable else CorruptImageError)(str(error))


class Fetcher:
    """A data set that turns each step into a job. So a job knows its step, in whatever
    order the workers answer."""

    def __init__(self, dataset: Any, collator: Collator, folders: Folders | None) -> None:
        self.dataset, self.folders = dataset, folders
        self.collator = dataclasses.replace(collator, recorder=None) if folders else collator
        self.collator.checks *= not folders
        self._is_checked = False

    @classmethod
    def of(cls, dataset: Any, collator: Collator, record: bool | None) -> "Fetcher":
        return cls(dataset, collator, Folders.of(dataset, record))

    def _first_checked(self, count: int, fetch: Callable[..., Any], *given: Any) -> Any:
        """Fetches samples, and checks that the first pair no image with work on the host."""
        if self._is_checked or not count:
            return fetch(*given)
        samples, pairs = watching_generators(functools.partial(fetch, *given), count)
        if pairs:
            check_paired(samples)
        self._is_checked = True
        return samples

    def _one(self, index: Any) -> Any:
        return self._first_checked(1, operator.getitem, self.dataset, index)

    def _together(self, indices: Any) -> Any:
        return self._first_checked(len(indices), self.dataset.__getitems__, indices)

    def _each(self, fetch: Fetch, indices: Any, refused: dict[int, Any]) -> list[Any]:
        """Fetches one index at a time. If the loader skips, it leaves out those with bad files."""
        samples = []
        for place, index in enumerate(indices):
            try:
                samples.append(fetch(index))
            except Exception as error:
                if not (self.collator.skips and (refusal := _refusal(error))):
                    raise
                refused[place] = f"sample {index}", refusal
        if refused and not samples:
            raise NothingLeft
        return samples

    def _samples(self, indices: Any, refused: dict[int, Any]) -> Any:
        batches = self.collator.batches
        if self.folders:
            return self.folders.samples(indices) if batches else self.folders.samples([indices])[0]
        if not batches:
            return self._each(self._one, [indices], refused)[0]
        if not getattr(self.dataset, "__getitems__", None):
            return self._each(self._one, indices, refused)
        try:
            return self._together(indices)
        except Exception as error:
            if not (self.collator.skips and _refusal(error)):
                raise
        self._each(lambda index: self._together([index]), indices, refused)
        return self._together(without(indices, refused))

    def job(self, indices: Any) -> Job:
        refused: dict[int, Any] = {}
        try:
            job = self.collator(functools.partial(self._samples, indices, refused))
        except NothingLeft:
            job = EmptyJob()
        job.refused = refused
        return job

    def __getitem__(self, step: SamplerStep | None) -> Job | None:
        if step is None:
            return None
        job = self.job(step.indices)
        job.number, job.digest = step.number, step.digest
        if worker := data.get_worker_info():
            job.generators = {worker.id: States.current()}
        return job


@dataclass
class StreamCollator(Fetching):
    """A `collate_fn` for streams. It gives a job whose digest tells its files, with the states that
    a worker's generators had before it, and those of them that the stream has drawn from."""

    collator: Collator
    draws: Draws | None = None  # since the job before

    def fetch_for(self, dataset: Any, start: Callable[[], Fetch]) -> Fetch:
        fetch = self.collator.in_scope(start)
        return lambda indices: self._job(functools.partial(fetch, indices))

    def __call__(self, given: Any) -> Job:
        """Serves a torch whose fetchers are not known. The stream is then not recorded."""
        return self._job(lambda: given)

    def _job(self, fetch: Callable[[], Any]) -> Job:
        before, drew = self.draws, set[str]()

        def samples() -> Any:
            assert before is not None
            given = fetch()
            drew.update(before.libraries(Draws()))
            return given

        job, worker = self.collator(samples, with_digest=True), data.get_worker_info()
        self.draws = Draws()
        job.generators = {worker.id: self.draws.states} if worker else {}
        job.drawn = {worker.id: before.states} if worker and before else {}, drew
        return job


@dataclass
class WorkerStart:
    """A `worker_init_fn` that runs the user's, and takes up the generators of a resumed pass."""

    users: Callable[[int], None] | None
    private: bool
    generators: Mapping[int, States]
    collate_fn: Any

    def __call__(self, worker: int) -> None:
        info = data.get_worker_info()
        if isinstance(info.dataset, Fetcher):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.users:
            self.users(worker)
        if worker in self.generators:
            self.generators[worker].install()
        if self.private:
            mark_as_private()
        if isinstance(self.collate_fn, StreamCollator):
            self.collate_fn.draws = Draws()


class StepSampler:
    """The sampler of torch's loader. It is given each pass's steps."""

    coming: Iterator[SamplerStep | None] = iter(())

    def __iter__(self) -> Iterator[SamplerStep | None]:
        return self.coming


def _must_keep_pace(loader: Any, this: Pass, job: Job) -> bool:
    """Tells whether workers must get no further than torch's. Persistent ones would otherwise draw
    other numbers after a pass that is left early."""
    return loader.persistent_workers and not this.start["private"] and isinstance(job, RecordedJob)


class IndexedJobs(Jobs):
    """The jobs of a data set that is read by index. `loader` is torch's, over a `Fetcher`.

    `borrowed` are the generators of a data set that runs in this process, unless it has the global
    ones. Then it runs only when a batch is asked for, as under torch.
    """

    def __init__(self, loader: Any, order: Order, this: Pass, borrowed: Borrowed | None) -> None:
        self._order, self._borrowed, self._loader = order, borrowed, loader
        self._overtakes = loader.num_workers > 0 and not getattr(loader, "in_order", True)
        self._indices: dict[int, Any] = {}
        self._this, self._keeps_pace = this, False
        # Empty steps, so that each step of a resumed pass goes to the worker that it would have.
        empty = [None] * (this.place.batches % (loader.num_workers or 1))
        loader.sampler.coming = itertools.chain(empty, _noted(order, self._indices))
        self._jobs = iter(loader)

    def advance(self) -> None:
        self._order.advance()

    def is_ready(self) -> bool:
        runs_apart = self._loader.num_workers or self._borrowed
        return bool(runs_apart) and not self._keeps_pace and self._order.is_ready()

    def arrived(self, count: int) -> list[Job]:
        return jobs_to_start(self._jobs, count)

    def take(self) -> Job | None:
        borrowed, fetch = self._borrowed, functools.partial(next, filter(None, self._jobs), None)
        job: Job | None = (
            borrowed.run_unless_prefetching(fetch, self._this.home) if borrowed else fetch()
        )
        if job is None:
            return None
        job.overtakes = self._overtakes
        self._keeps_pace = _must_keep_pace(self._loader, self._this, job)
        job.generators = {0: borrowed.states} if borrowed else job.generators
        return self._received(job, self._indices.pop(job.number))

    def _received(self, job: Job, indices: Any) -> Job:
        collator = self._loader.dataset.collator
        job.indices = without(indices if collator.batches else [indices], job.refused)
        collator.receive(job)
        return job

    def skipped(self) -> Iterator[Job]:
        while self._order.skipped:
            step = self._order.skipped.pop()
            yield self._received(self._loader.dataset[step], step.indices)


def _noted(order: Order, indices: dict[int, Any]) -> Iterator[SamplerStep]:
    def note(step: SamplerStep) -> SamplerStep:
        indices[step.number] = step.indices
        return step

    return map(note, iter(order.take, None))


class StreamJobs(Jobs):
    """The jobs of an iterable data set. `loader` is torch's, with a `StreamCollator`.

    A resumed pass reads the stream again up to its place, and must meet the same files. `borrowed`
    is as for `IndexedJobs`, but one that is not private serves only for that replay.
    """

    def __init__(self, loader: Any, this: Pass, borrowed: Borrowed | None) -> None:
        self._loader, self._this, self._borrowed = loader, this, borrowed
        self._number = self._digest = 0
        self._keeps_pace = False
        self._started: set[int] = set()  # workers
        self._skipped: list[Job] = []  # the first, and the latest few
        self._jobs = self._run(lambda: iter(loader))
        if this.place.batches:
            self._replay()

    def _run(self, code: Callable[[], Any]) -> Any:
        return self._borrowed.run(code) if self._borrowed else code()

    def _replay(self) -> None:
        this, errors = self._this, 0
        if "first" in this.start:
            self._borrowed = Borrowed(States.load(this.start["first"]), False)
        while self._number < this.place.batches:
            try:
                if (job := self.take()) is None:
                    break
            except Exception as error:  # as often as the saved pass went on after one
                errors += 1
                if is_from_handler(error) or errors > this.start.get("errors", 0):
                    raise
            else:
                self._skipped[1:-_SPARES] = []
                self._skipped.append(job)
        this.check(
            self._digest,
            "the stream does not give the files that it gave then. It must take its order from "
            "its own seed, or from the global generators. WebDataset's shuffle draws from the "
            "clock unless it is given rng=random. Without workers, a stream that shares a "
            "generator with the training loop needs a loader with a seed",
        )
        this.start["errors"] = errors
        if not this.start["private"]:
            self._borrowed = None

    def is_ready(self) -> bool:
        return bool(self._loader.num_workers or self._borrowed) and not self._keeps_pace

    def arrived(self, count: int) -> list[Job]:
        # The seeds of deferred images depend on a job's number, which it gets when it is taken.
        return [job for job in jobs_to_start(self._jobs, count) if not job.requests]

    def take(self) -> Job | None:
        start = self._this.start
        if not (self._number or self.is_ready() or "first" in start):
            start["first"] = States.current().saved()
        try:
            job: Job | None = self._run(self._next)
        except Exception:
            start["errors"] = start.get("errors", 0) + (self._number >= self._this.place.batches)
            raise
        if job is not None:
            self._note_generators(*job.drawn)
            self._keeps_pace = _must_keep_pace(self._loader, self._this, job)
            self._digest = zlib.crc32(b"%d" % (job.digest or 0), self._digest)
            job.number, job.digest, self._number = self._number, self._digest, self._number + 1
            self._loader.collate_fn.collator.receive(job)
        return job

    def _next(self) -> Any:
        if not self._loader.num_workers:
            self._loader.collate_fn.draws = Draws()
        return next(self._jobs, None)

    def _note_generators(self, before: dict[int, States], drew: set[str]) -> None:
        start = self._this.start
        lasting = start.get("lasting", False)  # then only the workers know their states
        if before and drew:
            drew = {"workers" if lasting else start["source"]}
        elif drew and self._this.epoch and not start["private"]:
            drew = {"workers"}  # each rank's stream has moved this process's on in its own way
        self._this.note_draws(drew)
        if lasting and not self._started.issuperset(before):
            start["workers"] = start.get("workers", {}) | saved_generators(before)
        self._started.update(before)

    def skipped(self) -> Iterator[Job]:
        while self._skipped:
            yield self._skipped.pop()
