"""The engines of loaders and processors that are given none. They leave the GPU to the model.

A loader's engine starts with no cache. It gets room for a data set once the model has run some
steps, and only if the whole set fits, since shuffled epochs gain little from a part.
"""

import os
import threading
import weakref
from contextlib import suppress
from typing import Any

from warmpix.device.base import aligned
from warmpix.device.select import find_gpu
from warmpix.engine.engine import Engine
from warmpix.errors import OutOfMemoryError
from warmpix.settings import EngineSettings, MiB
from warmpix.torch.arguments import current_device
from warmpix.torch.jobs import Job, Outputs

_LOADER_SCRATCH = 480 * MiB  # 256 photos are two groups, and under twice this is in use
_PROCESSOR_SCRATCH, _PROCESSOR_CACHE = 288 * MiB, 256 * MiB
_CACHE_SETTINGS = {"cache_size", "cache_policy", "cache_threshold"}
# After so many steps, the share of the spare memory that the cache may have. It rises as it becomes
# less likely that the model's peak is still to come, as it is where gradients are accumulated.
_SHARES = {4: 1 / 16, 8: 1 / 8, 16: 1 / 4, 32: 1 / 2}
_SLACK = 1.1  # times the estimate of a set's size


def _open(device: str | None, scratch: int, **cache: Any) -> tuple[Engine, bool]:
    """Opens an engine, and tells whether it has those `cache` settings. Variables go first, and
    an engine on the host has the usual defaults."""
    settings = EngineSettings.load(device=device)
    if not isinstance(find_gpu(settings.device), int):
        return Engine(device), False
    chosen = settings.model_fields_set
    cache = {} if chosen & _CACHE_SETTINGS else cache
    budget = None if "scratch_budget" in chosen else scratch
    return Engine(device, scratch_budget=budget, **cache), bool(cache)


def engine_for_processor() -> Engine:
    device = current_device() if EngineSettings.load().device == "auto" else None
    return _open(device, _PROCESSOR_SCRATCH, cache_size=_PROCESSOR_CACHE)[0]


class SharedEngine:
    """The engine of a process's loaders on one device, so that they have one cache."""

    def __init__(self, device: str | None) -> None:
        self.engine, self.grows = _open(
            device, _LOADER_SCRATCH, cache_size=0, cache_policy="threshold"
        )
        self._shares: list[weakref.ref[CacheShare]] = []
        self._lock, self._capacity = threading.Lock(), 0

    def make_room(self, share: "CacheShare", size: int, most: float) -> None:
        """Gives a loader `size` bytes of cache, if the cache then has no more than the fraction
        `most` of the memory that the model leaves. Room of loaders that are gone is used first."""
        runtime = self.engine._runtime
        with suppress(OutOfMemoryError), runtime.call(), self._lock:
            others = [one for ref in self._shares if (one := ref()) and one is not share]
            wanted = size + sum(one.size for one in others)
            if wanted > self._capacity:
                if wanted > most * (runtime.device.spare_memory() + self._capacity):
                    return
                runtime.cache.enlarge(wanted - self._capacity)
                self._capacity = wanted
            share.size, self._shares = size, list(map(weakref.ref, [*others, share]))


_shared: dict[tuple[int, str | None], weakref.ref[SharedEngine]] = {}  # by process and device


class CacheShare:
    """A loader's part in the shared engine. `size` is the room that it has been given."""

    def __init__(self, device: str | None) -> None:
        key = os.getpid(), device or current_device()
        if (shared := _shared[key]() if key in _shared else None) is None:
            _shared[key] = weakref.ref(shared := SharedEngine(key[1]))
        self._shared, self.engine, self.size = shared, shared.engine, 0
        self._steps = self._samples = self._bytes = 0  # so far

    def note_step(self, job: Job, outputs: Outputs, length: int) -> None:
        """Notes that the program takes a batch, and so has worked on the earlier ones.

        `length` is that of the data set, or 0 if it is a stream.
        """
        if not (length and self._shared.grows and self._steps < max(_SHARES)):
            return
        self._steps += 1
        size, samples = job.decoded(outputs)
        self._samples += (samples if job.indices is None else len(job.indices)) or 1
        self._bytes += size
        estimate = self._bytes * length / self._samples
        if (most := _SHARES.get(self._steps)) and estimate > self.size:
            self._shared.make_room(self, aligned(int(estimate * _SLACK)), most)
