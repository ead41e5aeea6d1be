"""Opens the jobs of a DataLoader's pass.

A pass is shared or private. A shared one draws from the global generators as torch's loader does.
A private one, as under `seed=`, has generators of its own. Its `start` holds:

    private     which of the two it is
    globals     the states that the sampler began with, and "first" those at its first draw
    generators  the states of the loader's, the sampler's and the data set's torch.Generator
    seed        what torch's loader draws for its workers
    continued   whether persistent workers were running, for which torch draws no seed
    lasting     the same, also in a private pass
    workers     their generators' states
    drew        the generators that the order depends on, of which "source" seeds the workers
"""

import functools
import threading
from typing import Any

import torch
from torch.utils import data

from warmpix.torch import randomness
from warmpix.torch.arguments import rank_and_world_size
from warmpix.torch.collator import Collator
from warmpix.torch.fetch_hook import as_it_is, hook_fetchers
from warmpix.torch.fetching import (
    Fetcher,
    IndexedJobs,
    StepSampler,
    StreamCollator,
    StreamJobs,
    WorkerStart,
)
from warmpix.torch.folders import Folders, folder_job
from warmpix.torch.jobs import Job, Jobs
from warmpix.torch.listed_jobs import ListedJobs
from warmpix.torch.loader_parts import generators_of, parts_of
from warmpix.torch.progress import Pass, loaded_generators, saved_generators
from warmpix.torch.randomness import Borrowed, States
from warmpix.torch.sampling import Order
from warmpix.torch.seeding import seed_by_draws, seed_by_position

_FOR_WORKERS = (
    "num_workers", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers",
    "in_order",
)  # fmt: skip
_SEEDED_APART = (
    "the state is another rank's, and the order follows generators that may differ from rank to "
    "rank. Save each rank's state, or give the loader a seed and no persistent workers"
)


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def _with_replacement(loader: Any) -> bool:
    return any(getattr(part, "replacement", False) for part in parts_of(loader)[1:])


def _seed(this: Pass, is_listed: bool, job: Job) -> None:
    """Gives one of a pass's jobs its seeds."""
    start, rank = this.start, this.setup["rank"]
    if job.requests and (start["private"] or is_listed):
        # A shared pass follows from its seed alone, unless it has that of an earlier one.
        epoch = this.epoch if start["private"] or start["continued"] else 0
        seed_by_position(job, start["seed"], epoch, rank, job.number)
    elif job.requests:
        seed_by_draws(job, rank)


class Opener:
    """Keeps what lasts from one pass to the next: persistent workers."""

    def __init__(self) -> None:
        self._persistent: Any = None  # torch's loader, if its workers stay
        self._lasting: Pass | None = None  # the latest pass that they made
        self._home = threading.get_ident()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_persistent": None}

    def drop_workers(self) -> None:
        self._persistent = self._lasting = None

    def inheritance(self) -> dict[str, Any]:
        """What persistent workers bring into the coming pass."""
        if (this := self._lasting) is None:
            return {}
        workers = loaded_generators(this.start.get("workers", {})) | dict(this.place.generators)
        flags = {"continued": True, "lasting": True}
        return flags | {"seed": this.start["seed"], "workers": saved_generators(workers)}

    def open(self, loader: Any, collator: Collator, this: Pass) -> Jobs:
        """Starts the sampler and the workers. Raises if `this` cannot be resumed."""
        start, resumed = this.start, this.place.batches > 0
        rank, world_size = rank_and_world_size()
        if this.setup.get("num_workers", loader.num_workers) != loader.num_workers:
            this.places.append(this.place._replace(generators={}))
        streams = {"num_workers": loader.num_workers} if _is_stream(loader) else {}
        this.set_up(rank, world_size=world_size, **streams)
        this.setup["num_workers"] = loader.num_workers
        this.home = self._home
        if (
            resumed
            and this.lost.intersection(start.get("drew", ()))
            and not _with_replacement(loader)
        ):
            raise this.refusal(_SEEDED_APART)
        if not resumed:
            start |= self.inheritance()
        start.setdefault("private", loader.seed is not None)
        start["continued"] = start.get("continued", False) and not start["private"]
        start["generators"] = [one.get_state() for one in generators_of(loader)]
        if loader.seed is not None and "globals" not in start:
            start["globals"] = States.seeded(loader.seed, this.epoch).saved()
        jobs = (self._stream if streams else self._indexed)(loader, collator, this)
        self._lasting = this if loader.persistent_workers else None
        jobs.seed = functools.partial(_seed, this, isinstance(jobs, ListedJobs))
        return jobs

    def _torchs_loader(
        self, loader: Any, this: Pass, dataset: Any, collator: Collator, **more: Any
    ) -> Any:
        if self._persistent is not None:
            return self._persistent
        generators = loaded_generators(this.start.get("workers", {}))
        if not _is_stream(loader):
            generators |= this.place.generators
        start = WorkerStart(
            loader.worker_init_fn, this.start["private"], generators, more["collate_fn"]
        )
        given = {name: getattr(loader, name) for name in _FOR_WORKERS if hasattr(loader, name)}
        # Images that stay on the host are too large to pin on the program's thread.
        is_recorded = collator.recorder is not None and collator.recorder.is_on
        given["pin_memory"] = loader.pin_memory and is_recorded and torch.cuda.is_available()
        inner = data.DataLoader(dataset, worker_init_fn=start, **given | more)
        self._persistent = inner if loader.persistent_workers else None
        return inner

    def _indexed(self, loader: Any, collator: Collator, this: Pass) -> Jobs:
        start, place, workers = this.start, this.place, loader.num_workers
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        order = Order(sampler, loader.generator, this, workers and workers * loader.prefetch_factor)
        this.is_at_end = order.is_at_end
        dataset = loader.dataset
        folders = Folders.of(dataset, loader._record)  # anew: steps may have been changed in place
        stacks = collator.batches and collator.collate_fn is data.default_collate
        # A target_transform may draw, and then must have a worker's generators or the loader's.
        may_draw = folders and (workers or start["private"]) and folders.changes_targets
        if folders and stacks and not may_draw and (deferred := folders.only_deferred()):
            return ListedJobs(order, functools.partial(folder_job, folders, deferred))

        more = {"batch_size": None, "sampler": StepSampler(), "collate_fn": as_it_is}
        fetcher = Fetcher(dataset, collator, folders)
        inner = self._torchs_loader(loader, this, fetcher, fetcher.collator, **more)
        # Workers whose generators are not known must not repeat the draws of the epoch's start.
        step = 0 if place.generators else place.batches
        inner.generator, borrowed = order.for_workers, None
        if start["private"] or inner.generator is None or (step and workers):
            own = States.seeded(start["seed"], this.epoch, this.setup["rank"], step)
            inner.generator = own.generator()
            borrowed = Borrowed(own, True) if start["private"] and not workers else None
        jobs = IndexedJobs(inner, order, this, borrowed)
        if borrowed:
            after = own._replace(torch=inner.generator.get_state().numpy())
            borrowed.states = place.generators.get(0, after)
        return jobs

    def _stream(self, loader: Any, collator: Collator, this: Pass) -> Jobs:
        start = this.start
        in_order = start.get("in_order", True) and getattr(loader, "in_order", True)
        if this.place.batches and loader.num_workers > 1 and not in_order:
            raise this.refusal("with in_order=False, a stream does not repeat its order")
        start["source"] = "torch" if loader.generator is None else "generators"
        start["in_order"] = in_order
        hook_fetchers()
        more = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        inner = self._torchs_loader(
            loader, this, loader.dataset, collator, collate_fn=StreamCollator(collator), **more
        )
        inner._IterableDataset_len_called = loader._IterableDataset_len_called
        saved = States.load(start["globals"]) if "globals" in start else None
        start.setdefault("globals", States.current().saved())
        start.setdefault("seed", 0)
        borrowed = None
        if not start["private"]:
            inner.generator = loader.generator or (saved and saved.generator())
            if start["continued"] and inner._iterator is None:  # torch would have drawn no seed
                inner.generator = States.seeded(this.epoch).generator()
        elif loader.num_workers:
            start["seed"] = randomness.draw_seed(loader.generator or (saved and saved.generator()))
            inner.generator = States.seeded(start["seed"], this.epoch).generator()
        else:

            def branch() -> States:
                start["seed"] = randomness.draw_seed(loader.generator)
                return randomness.branched(start["seed"])

            borrowed = Borrowed(Borrowed(saved, True).run(branch) if saved else branch(), True)
        return StreamJobs(inner, this, borrowed)
