"""`install`, and the hook that has an iterator of torch's own give batches that an engine made.

The hook serves loaders that are built from the parts of ours, and after `install` all loaders.
It runs as an iterator is made, and changes only that iterator.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader, get_worker_info

from warmpix.core.finalizers import finalize
from warmpix.sources.keys import Options
from warmpix.torch.batch_maker import BatchMaker
from warmpix.torch.collator import Collator, is_cut_off, is_in_bad_fork, is_nested
from warmpix.torch.devices import ProgramsDevice
from warmpix.torch.fetch_hook import Fetching, as_it_is, hook_fetchers
from warmpix.torch.fetching import Fetcher
from warmpix.torch.finishing import Finisher, JobFetching, NextData
from warmpix.torch.loader_parts import length_of, name_of
from warmpix.torch.reports import note_left_alone

_PREFETCH = 2
# An iterator's methods that see jobs, and the modules in which they only pass them on.
_SEE_JOBS = "_next_data", "_process_data", "_get_data", "_try_get_data"
_KNOWN = {"torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader"}

_is_installed = False
_finishers: dict[int, Finisher] = {}  # by the id of a loader, which may be copied and pickled


class FinishingCollate:
    """The `collate_fn` that our DataLoader shows. It passes for the user's, attributes and all.

    accelerate builds a loader of torch's own class around it, by which the hooks know that loader.
    Called in the loader's process, it gives a finished batch.
    """

    __slots__ = "_collate_fn", "_fetcher_of", "_finisher"
    _collate_fn: Callable[[Any], Any]
    _fetcher_of: Callable[[Any, Collator], Fetcher]
    _finisher: Finisher

    def __init__(self, collate_fn: Any, fetcher_of: Any, finisher: Finisher) -> None:
        for name, value in zip(self.__slots__, (collate_fn, fetcher_of, finisher), strict=True):
            object.__setattr__(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickled, (self._collate_fn, self._fetcher_of, self._finisher)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._collate_fn)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(self._collate_fn, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._collate_fn, name, value)

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is not None:
            return self._collate_fn(samples)
        maker = self._finisher.maker
        collator = Collator(self._collate_fn, isinstance(samples, list), maker.skips)
        collator.receive(job := self._finisher.seeded(collator(lambda: samples)))
        return self._finisher.finish(job, maker.outputs(job))


def _unpickled(*parts: Any) -> FinishingCollate:
    hook_iterators()  # it may come inside a loader of torch's
    return FinishingCollate(*parts)


def install() -> None:
    """Has every torch DataLoader in this process record, from its next pass on.

    Batches stay the same, but their images are made on the GPU that the program uses, and come
    there, valid on any stream. A loader without images is left alone.
    """
    global _is_installed
    _is_installed = hook_iterators()
    if not _is_installed:
        unknown = f"the DataLoader of torch {torch.__version__}"
        warnings.warn(f"warmpix does not know {unknown}, and leaves it alone", stacklevel=2)


@functools.cache
def hook_iterators() -> bool:
    """Wraps the making of torch's iterators. False for an unknown torch."""
    base = getattr(dataloader, "_BaseDataLoaderIter", None)
    if base is None or not hasattr(base, "_next_data") or not hook_fetchers():
        return False
    initialize = base.__init__

    @functools.wraps(initialize)
    def hooked(iterator: Any, loader: Any, *more: Any, **named: Any) -> None:
        initialize(iterator, loader, *more, **named)
        _take_over(iterator, loader)

    base.__init__ = hooked
    return True


def _take_over(iterator: Any, loader: Any) -> None:
    given: Any = getattr(iterator, "_collate_fn", None)
    if not isinstance(given, FinishingCollate):
        gives_jobs = given is as_it_is or isinstance(given, Fetching)  # within our DataLoader
        if not _is_installed or gives_jobs or is_nested():
            return
        if is_in_bad_fork():
            note_left_alone(name_of(loader), "a fork of a process that has used CUDA cannot use it")
            return
    if not _is_known(iterator):
        return
    if isinstance(given, FinishingCollate):
        finisher, fetcher_of, before = given._finisher, given._fetcher_of, lambda: None
        given = given._collate_fn
    else:
        finisher, fetcher_of = _finisher_of(loader), None
        before = functools.partial(_follow, finisher.maker, ProgramsDevice())
    collator = finisher.maker.collator(given, iterator._auto_collation, loader.num_workers)
    iterator._collate_fn = JobFetching(collator, fetcher_of)
    iterator._next_data = NextData(iterator, collator, finisher, before)


def _is_known(iterator: Any) -> bool:
    kinds = (kind for kind in type(iterator).__mro__ if kind.__module__ not in _KNOWN)
    has_parts = hasattr(iterator, "_collate_fn") and hasattr(iterator, "_auto_collation")
    if has_parts and not any(name in vars(kind) for kind in kinds for name in _SEE_JOBS):
        return True
    name = type(iterator).__qualname__
    warnings.warn(f"warmpix does not know the iterator {name}, and leaves it alone", stacklevel=1)
    return False


def _finisher_of(loader: Any) -> Finisher:
    if id(loader) not in _finishers:
        maker = BatchMaker(None, Options(exif=False), _PREFETCH, "raise", name_of(loader))
        maker.records, maker.length = True, length_of(loader)
        _finishers[id(loader)] = Finisher(maker, 0)
        finalize(loader, _finishers.pop, id(loader))
    return _finishers[id(loader)]


def _follow(maker: BatchMaker, device: ProgramsDevice) -> None:
    maker.move_to(name := "cpu" if is_cut_off() else device.now())
    if name.startswith("cuda"):
        _let_pinning_pass()


@functools.cache
def _let_pinning_pass() -> None:
    """Makes `pin_memory()` of a tensor on a GPU give that tensor, where torch would raise.

    A program that was written for torch's loader may pin its batches before it moves them.
    """
    pin = torch.Tensor.pin_memory

    @functools.wraps(pin)
    def pin_memory(tensor: Any, *given: Any, **named: Any) -> Any:
        return tensor if tensor.is_cuda else pin(tensor, *given, **named)

    torch.Tensor.pin_memory = pin_memory
