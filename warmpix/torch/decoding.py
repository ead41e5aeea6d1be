"""A DataLoader's side of the engine, which it also lends to loaders that others build from it."""

import os
import uuid
import warnings
import weakref
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

import warmpix
from warmpix.api.keys import Options
from warmpix.errors import InvalidArgumentError, WarmpixError
from warmpix.torch.arguments import current_device, rank_and_world_size
from warmpix.torch.collating import CollatedJob, Collator
from warmpix.torch.feed import Feed
from warmpix.torch.jobs import Job
from warmpix.torch.randomness import draw_seed
from warmpix.transform.spec import OnError

_engines = weakref.WeakValueDictionary[tuple[int, str | None], Any]()  # by process and device
_collates = weakref.WeakSet["FinishingCollate"]()


def _shared_engine() -> Any:
    """One for all loaders that are given none, so that they have one cache."""
    key = os.getpid(), current_device()
    if (engine := _engines.get(key)) is None:
        engine = _engines[key] = warmpix.Engine(key[1])
    return engine


class Decoding:
    """It pickles without its engine, and opens none before the first batch."""

    def __init__(
        self, engine: Any, options: Options, prefetch: int, on_error: OnError, pin: bool
    ) -> None:
        self._engine, self._arguments, self.pin = engine, (options, prefetch, on_error), pin
        self.errors: dict[Any, WarmpixError] = {}
        self._feed: Feed | None = None
        self._met_images = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_feed": None}

    @property
    def feed(self) -> Feed:
        if self._feed is None:
            engine = _shared_engine() if self._engine is None else self._engine
            self._feed = Feed(engine, *self._arguments, self.errors)
        return self._feed

    @property
    def pins(self) -> bool:
        return self.pin and self.feed.device.type == "cuda"

    def receive(self, job: CollatedJob, collator: Collator) -> None:
        job.collate_fn, job.pin = collator.collate_fn, self.pins
        if not job.requests and not self._met_images:
            warnings.warn(
                "the batch has no placeholders, so warmpix decodes nothing. Unless the data set is "
                "a plain ImageFolder, give it warmpix.torch.defer(transform) as its transform",
                stacklevel=2,
            )
        self._met_images = True


def seed_job(job: Job, *entropy: int) -> None:
    generator = np.random.default_rng(entropy)
    for request in job.requests:
        request.seeds = generator.integers(1 << 63, size=len(request.sources))


class FinishingCollate:
    """A DataLoader's `collate_fn` as others see it: it gives finished batches.

    accelerate builds a loader of torch's own class around it. In a worker of that loader, it
    returns something that turns into the batch as the main process unpickles it.
    """

    def __init__(self, collator: Collator, decoding: Decoding, seed: int) -> None:
        self.collator, self.decoding, self._seed = collator, decoding, seed
        self._name = uuid.uuid4()
        _collates.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _collates.add(self)

    def __call__(self, samples: Any) -> Any:
        job, seed = self.collator(samples), draw_seed()  # where the real transform would draw
        if get_worker_info() is None:
            return self._finish(job, seed)
        return _Unfinished(self._name, job, seed)

    def _finish(self, job: CollatedJob, seed: int) -> Any:
        self.decoding.receive(job, self.collator)
        seed_job(job, self._seed, seed, rank_and_world_size()[0])
        return self.decoding.feed.make(job)


class _Unfinished:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def _arrive(name: uuid.UUID, job: CollatedJob, seed: int) -> Any:
    for collate in list(_collates):
        if collate._name == name:
            return collate._finish(job, seed)
    raise InvalidArgumentError("a batch arrived in a process that does not have its loader")
