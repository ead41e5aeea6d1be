"""Has a loader of torch's own class give batches that an engine has made.

Its fetchers give jobs, and its iterator turns each into a batch as it hands it out. All between
the two stays torch's: order, draws, workers, errors and saved states.
"""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch.utils import data

from warmpix.core.finalizers import finalize
from warmpix.core.interrupts import Deferred
from warmpix.torch.arguments import rank_and_world_size
from warmpix.torch.arrivals import jobs_to_start
from warmpix.torch.batch_maker import BatchMaker
from warmpix.torch.calls import Caller, CallQueue, outputs_of, wait_for
from warmpix.torch.collator import Collator
from warmpix.torch.fetch_hook import Fetch, Fetching
from warmpix.torch.fetching import Fetcher
from warmpix.torch.jobs import Job, Outputs
from warmpix.torch.recorded_job import RecordedJob
from warmpix.torch.seeding import seed_by_draws

_IMAGELESS_BATCHES = 32


@dataclass
class JobFetching(Fetching):
    """Takes the place of an iterator's `collate_fn`. A batch without images stays a batch.

    A loader that is built from ours has `fetcher_of`, which fetches by index as ours does.
    """

    collator: Collator
    fetcher_of: Callable[[Any, Collator], Fetcher] | None = None

    def fetch_for(self, dataset: Any, start: Callable[[], Fetch]) -> Fetch:
        collator, fetch = self.collator, self.collator.in_scope(start)
        if self.fetcher_of is None:
            return _Dozing(collator, fetch)
        if isinstance(dataset, data.IterableDataset):
            return lambda indices: _sent(collator(functools.partial(fetch, indices)))
        fetcher = self.fetcher_of(dataset, collator)
        return lambda indices: _sent(fetcher.job(indices))


class _Dozing:
    """Fetches jobs, but fetches as torch does while a pass seems to have no images.

    The recorder's scope costs as much as a small batch. So it is left out if a pass's first batches
    have no images, until Pillow makes one. That batch stays on the host.
    """

    def __init__(self, collator: Collator, fetch: Fetch) -> None:
        self._collator, self._fetch = collator, fetch
        self._plain = Collator(collator.collate_fn, collator.batches, collator.skips)
        self._patience: float = _IMAGELESS_BATCHES

    def __call__(self, indices: Any) -> Any:
        if self._patience:
            sent = _sent(self._collator(functools.partial(self._fetch, indices)))
            self._patience = math.inf if isinstance(sent, Job) else self._patience - 1
            return sent
        made = _images_made()
        batch = self._plain.in_scope(lambda: self._plain.collate_fn(self._fetch(indices)))
        self._patience = _IMAGELESS_BATCHES * (_images_made() != made)  # perhaps on another thread
        return batch


def _images_made() -> int:
    return int(Image.core.get_stats()["new_count"])  # type: ignore[attr-defined]


def _sent(job: Job) -> Any:
    if isinstance(job, RecordedJob) and not (job.has_images or job.counts.images or job.refused):
        return job.recording.batch
    return job


class Finisher:
    """Turns one loader's jobs into batches. It cannot leave a batch out.

    `seed` is for the random steps of deferred images.
    """

    def __init__(self, maker: BatchMaker, seed: int) -> None:
        self.maker, self._seed = maker, seed
        self._spare: Job | None = None  # the latest job that was not wholly bad
        self._repeats = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Finisher, (self.maker, self._seed)

    def seeded(self, job: Job) -> Job:
        if job.requests:
            seed_by_draws(job, self._seed, rank_and_world_size()[0])
        return job

    def finish(self, job: Job, outputs: Outputs) -> Any:
        if made := self.maker.finish(job, outputs):
            self._spare = job if self.maker.skips and rank_and_world_size()[1] > 1 else None
        elif self._spare:  # so that the ranks stay in step
            self._repeats += 1
            made = self.maker.make(self._spare, self._repeats)
        if not made:
            raise self.maker.nothing_left(
                "a loader that a framework has built cannot leave a batch out, and every file of "
                "this one is bad"
            )
        if self._spare:
            self._spare.keep()
        return made.batch


class NextData:
    """Takes the place of an iterator's `_next_data`. Jobs that have arrived are started early.

    `before` is called before a job that needs an engine is handed out.
    """

    def __init__(
        self, iterator: Any, collator: Collator, finisher: Finisher, before: Callable[[], None]
    ) -> None:
        self._iterator = weakref.ref(iterator)  # whose workers end when it is dropped
        self._collator, self._finisher, self._before = collator, finisher, before
        self._calls: dict[Caller, CallQueue] = {}  # several if the program has changed its device
        # Of the latest batch, which a prefetcher's stream may read until the next is asked for.
        self._lent: Any = None
        finalize(self, _finalize, self._calls, at_exit=True)

    def __call__(self) -> Any:
        iterator: Any = self._iterator()
        self._lent = None
        try:
            job = type(iterator)._next_data(iterator)
        except StopIteration:
            with Deferred():
                while self._calls:
                    self._calls.popitem()[1].close()
            raise
        if not isinstance(job, Job):
            return job
        self._collator.receive(job)
        outputs: Outputs = []
        if job.needs_engine:
            self._before()
            self._start([job] if job.promised is None else [])
            self._start(jobs_to_start(iterator, self._finisher.maker.prefetch))
            with Deferred():
                wait_for(job)
                outputs = outputs_of(job)
        self._lent = job, outputs
        return self._finisher.finish(job, outputs)

    def _start(self, jobs: list[Job]) -> None:
        for job in map(self._finisher.seeded, jobs):
            caller = self._finisher.maker.caller
            with Deferred():
                if caller not in self._calls:
                    self._calls[caller] = CallQueue(caller)
                self._calls[caller].submit([job])


def _finalize(calls: dict[Caller, CallQueue]) -> None:
    for queue in calls.values():
        queue.finalize()
