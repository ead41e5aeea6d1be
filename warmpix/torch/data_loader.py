"""torch's DataLoader, with the images made by an engine."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

from warmpix.api.keys import Colour, Options, StoreFilter
from warmpix.torch import randomness
from warmpix.torch.arguments import check_engine, rank_and_world_size, whole_number
from warmpix.torch.collating import Collator
from warmpix.torch.decoding import Decoding, FinishingCollate, seed_job
from warmpix.torch.folders import FolderJobs, Folders
from warmpix.torch.jobs import Job
from warmpix.torch.progress import Pass, Progress
from warmpix.transform.spec import OnError, check_call

if TYPE_CHECKING:
    from warmpix import Client, Engine

_FOR_WORKERS = (
    "num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor",
    "persistent_workers", "in_order",
)  # fmt: skip


class _Indices:
    """The sampler of the loader that runs the workers. It notes what it has given out."""

    def __init__(self) -> None:
        self.coming: Iterator[Any] = iter(())
        self.given = deque[Any]()

    def __iter__(self) -> Iterator[Any]:
        given = self.given
        for indices in self.coming:
            given.append(indices)
            yield indices


class DataLoader(data.DataLoader):  # type: ignore[misc]
    """Takes torch's arguments, and puts a tensor wherever a batch has placeholders from `defer`.

    An ImageFolder needs no `defer`. The tensors are on the engine's device, and valid on the
    current torch stream; the host blocks only if the loader falls behind. Targets stay on the host.

    engine: by default, one that such loaders share, opened on the device that is current at the
        first batch.
    seed: decides order and draws, with the epoch's number. Without it, torch's generator does.
    prefetch: batches that are made ahead, on a side stream.
    on_error: "skip" leaves samples with bad files out, warns, and lists them in `errors`.
    exif: off by default, as in ImageFolder. It and the other options are those of `Engine.batch`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        engine: "Engine | Client | None" = None,
        seed: int | None = None,
        prefetch: int = 2,
        on_error: OnError = "raise",
        exif: bool = False,
        store_size: int | None = None,
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
        **more: Any,
    ) -> None:
        if engine is not None:
            check_engine(engine)
        check_call(None, on_error)
        if isinstance(collate_fn, FinishingCollate):  # a framework is rebuilding the loader
            pin_memory = pin_memory or collate_fn.decoding.pin
            collate_fn = collate_fn.collator.collate_fn
        # A loader that is built from these attributes must not pin the finished images.
        super().__init__(
            Folders.around(dataset), batch_size, shuffle, sampler, batch_sampler, num_workers,
            collate_fn, False, drop_last, timeout, worker_init_fn, multiprocessing_context,
            generator, **more,
        )  # fmt: skip
        # Lightning rebuilds a loader from the attributes that are named as its arguments.
        self.engine, self.on_error = engine, on_error
        self.seed = None if seed is None else whole_number("seed", seed)
        self.prefetch = whole_number("prefetch", prefetch)
        self.exif, self.store_size, self.store_filter = exif, store_size, store_filter
        self.allow_truncated, self.background = allow_truncated, background

        options = Options(exif, store_size, allow_truncated, background, store_filter)
        self._decoding = Decoding(engine, options, self.prefetch, on_error, pin_memory)
        self.errors = self._decoding.errors
        self.collate_fn: Any = FinishingCollate(self._collator(), self._decoding, self.seed or 0)
        self._folder_jobs = FolderJobs(self.dataset) if isinstance(self.dataset, Folders) else None
        self._progress = Progress()
        self._persistent: tuple[Any, _Indices] | None = None

    @property
    def epoch(self) -> int:
        """The number of the next pass, or of the one that a loaded state resumes."""
        return self._progress.coming.epoch

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, here and in a sampler or data set that has `set_epoch`."""
        self._progress.set_epoch(epoch)
        self._tell_parts(self.epoch)

    def _tell_parts(self, epoch: int) -> None:
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was given. Other ranks may load it too."""
        state = self._progress.state(self.batch_size)
        state["start"].setdefault("generators", self._generator_states())
        state["start"]["owner"] = self._owner()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass goes on from there. What it skips is not decoded."""
        self._progress.load(state, self.batch_size)
        start, (rank, seeds) = self._progress.coming.start, self._owner()
        saved_rank, saved_seeds = start.pop("owner", (rank, seeds))
        if saved_rank != rank:  # generators that each rank seeds in its own way must stay apart
            if self.seed is None and saved_seeds[0] != seeds[0]:
                start.pop("globals", None)
            if saved_seeds[1:] != seeds[1:]:
                start.pop("generators", None)
        if start.get("sampler_epoch") is not None:
            self._tell_parts(start["sampler_epoch"])
        for generator, saved in zip(self._generators(), start.get("generators", ()), strict=False):
            generator.set_state(saved.cpu())

    def __iter__(self) -> Iterator[Any]:
        """Nothing happens before the first batch is asked for: Lightning sets the epoch late."""
        self._follow_sampler()
        this = self._progress.begin()
        first = this.first_job
        indices = self._begin(this, first)
        entropy = this.start["seed"], this.epoch, rank_and_world_size()[0]
        collator, folders = self._collator(), self._folder_jobs
        stacks = collator.batches and collator.collate_fn is data.default_collate
        if folders and folders.begin() and stacks:
            jobs = (folders.job(batch, self._decoding.pins) for batch in indices or ())
        else:
            jobs = self._collated(collator, indices, first, this)

        def seeded() -> Iterator[Job]:
            for number, job in enumerate(jobs, first):
                seed_job(job, *entropy, number)
                yield job

        with closing(jobs):
            yield from self._decoding.feed.run(seeded(), this)

    def _collator(self) -> Collator:
        given = self.collate_fn
        if isinstance(given, FinishingCollate):
            return given.collator
        return Collator(given, self.batch_sampler is not None, self.on_error == "skip")

    def _parts(self) -> list[Any]:
        """All that may have a generator or an epoch of its own."""
        parts = [self.dataset, self.sampler]
        sampler = self.batch_sampler
        while sampler is not None and not any(sampler is part for part in parts):
            parts.append(sampler)
            sampler = getattr(sampler, "sampler", None)
        return parts

    def _generators(self) -> list[Any]:
        found = (getattr(part, "generator", None) for part in (self, *self._parts()))
        return list({id(one): one for one in found if isinstance(one, torch.Generator)}.values())

    def _owner(self) -> tuple[int, list[int]]:
        """The rank, and the seeds of torch's global generator and of the others."""
        generators = torch.default_generator, *self._generators()
        return rank_and_world_size()[0], [generator.initial_seed() for generator in generators]

    def _generator_states(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators()]

    def _sampler_epoch(self) -> int | None:
        parts = (p for p in reversed(self._parts()) if hasattr(p, "set_epoch"))
        return next((int(part.epoch) for part in parts if hasattr(part, "epoch")), None)

    def _follow_sampler(self) -> None:
        """Frameworks tell only the sampler the epoch, and may rebuild the loader for each."""
        epoch, coming = self._sampler_epoch() or 0, self._progress.coming
        saved = coming.start.get("sampler_epoch")
        if saved is None or epoch > saved:  # the latter if the saved epoch was cut short
            self._progress.set_epoch(max(epoch, coming.epoch + (saved is not None)))

    def _begin(self, this: Pass, first: int) -> Iterator[Any] | None:
        """Notes what decides the pass. Returns the sampler's indices from step `first` on.

        It draws as torch's DataLoader does, so that a program keeps its order.
        """
        states = this.start.get("globals")
        if states is None and self.seed is not None:
            states = randomness.seeded(self.seed, this.epoch)
        this.start = {
            "globals": states or randomness.current(),
            "generators": self._generator_states(),
            "sampler_epoch": self._sampler_epoch(),
        }
        with randomness.drawing_from(dict(states)) if states else nullcontext():
            if isinstance(self.dataset, data.IterableDataset):
                this.start["seed"] = randomness.draw_seed(self.generator)
                if not self.num_workers:
                    this.start["stream"] = randomness.branched(this.start["seed"])
                return None
            begun = iter(self.sampler if self.batch_sampler is None else self.batch_sampler)
            indices = map(next, itertools.repeat(begun))  # a second `iter` restarts Lightning's
            this.start["seed"] = randomness.draw_seed(self.generator)
            return itertools.chain(list(itertools.islice(indices, first, first + 1)), indices)

    def _workers(self, collator: Collator) -> tuple[Any, _Indices]:
        """A loader of torch's that yields jobs, and its sampler."""
        if self._persistent:
            return self._persistent
        indices = _Indices()
        arguments = {name: getattr(self, name) for name in _FOR_WORKERS if hasattr(self, name)}
        if isinstance(self.dataset, data.IterableDataset):
            arguments |= {"batch_size": self.batch_size, "drop_last": self.drop_last}
        elif collator.batches:
            arguments |= {"batch_sampler": indices}
        else:
            arguments |= {"batch_size": None, "sampler": indices}
        loader = data.DataLoader(self.dataset, collate_fn=collator, **arguments)
        self._persistent = (loader, indices) if self.persistent_workers else None
        return loader, indices

    def _collated(
        self,
        collator: Collator,
        indices: Iterator[Any] | None,
        first: int,
        this: Pass,
    ) -> Generator[Job, None, None]:
        """The jobs from step `first` on. A stream has to be read up to there."""
        loader, sampler = self._workers(collator)
        sampler.coming, sampler.given = indices or iter(()), deque()
        # The data set has generators of its own, as in a worker, so that its draws can be repeated.
        # Only a stream's start anew on resuming, and may have to agree between ranks.
        apart = () if indices is None else (rank_and_world_size()[0], first)
        entropy = this.start["seed"], this.epoch, *apart
        states = dict(this.start.get("stream") or randomness.seeded(*entropy))
        with randomness.drawing_from(states):
            jobs = iter(loader)
        for number in itertools.count(0 if indices is None else first):
            with nullcontext() if self.num_workers else randomness.drawing_from(states):
                if (job := next(jobs, None)) is None:
                    return
            given = sampler.given.popleft() if sampler.given else None
            if number >= first:
                job.number, job.indices = number, given if getattr(self, "in_order", True) else None
                self._decoding.receive(job, collator)
                yield job
