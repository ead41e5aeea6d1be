"""From a call's sources to held cache entries: serves the hits, and pipelines the rest."""

import bisect
import itertools
import queue
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import cast

from warmpix import interrupts
from warmpix.decoder.lane import MAX_FILES
from warmpix.decoder.limits import Limits
from warmpix.device import packing
from warmpix.device.base import Pending
from warmpix.engine.group import Group, Steps, Wait, Workshop
from warmpix.engine.requests import Request
from warmpix.errors import SourceError
from warmpix.keys import Key, Options
from warmpix.sources import Item, Source

# A call's files go to the GPU in groups, so that it decodes one while the host prepares the next.
# Each costs the host time, which only a call of large files has to spare.
_GROUP_BYTES = 32 << 20
_GROUP_BYTES_OF_LARGE_FILES = 10 << 20
_LARGE_FILE = 512 << 10
_WORTH_ROUSING = 64
_CALLS_ON_GPU = 2  # more at once would take more scratch, and go no faster


class Ingest:
    def __init__(self, workshop: Workshop, limits: Limits) -> None:
        self._workshop = workshop
        self._limits = limits
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()  # far quicker than a Semaphore
        for _ in range(_CALLS_ON_GPU):
            self._turns.put(None)

    def run(self, sources: Sequence[Source], options: Options, request: Request) -> None:
        """Returns when the GPU's part is over. Pillow, and others' flights, may report later."""
        workshop = self._workshop
        if len(sources) > _WORTH_ROUSING and type(sources[0]) is bytes and workshop.decoder:
            packing.rouse(workshop.context.transfers.threads)
        kinds = set(map(type, sources))
        files = cast("Sequence[bytes]", sources)
        sizes = list(map(len, files)) if kinds == {bytes} else [0]
        if min(sizes) > 0 and max(sizes) <= self._limits.file_size:  # no step in Python for each
            indices, (parts, at_once) = range(len(sizes)), _split(sizes)
            groups = [Group(workshop, request, options).run(indices[p], files[p]) for p in parts]
        elif items := self._find_hits(sources, kinds, options, request):
            parts, at_once = _split([item.size for item in items])
            groups = [Group(workshop, request, options).read_and_run(items[p]) for p in parts]
        else:
            return
        if workshop.decoder is None:
            _interleave(groups, at_once)
            return
        self._turns.get()
        try:
            _interleave(groups, at_once)
        finally:
            self._turns.put(None)

    def _find_hits(
        self, sources: Sequence[Source], kinds: set[type], options: Options, request: Request
    ) -> list[Item]:
        """Serves all whose key is known, before any miss can evict them. Returns the work left."""
        flights = self._workshop.flights
        if kinds == {Key}:
            named = cast("Sequence[Key]", sources)
            for index in flights.look_up(request, range(len(named)), named):
                flights.refuse_key(request, index, named[index])
            return []
        indices: list[int] = []
        keys: list[Key] = []
        items: dict[int, Item] = {}
        for index, source in enumerate(sources):
            if type(source) is Key:
                indices.append(index)
                keys.append(source)
                continue
            try:
                item = items[index] = self._item_of(index, source)
            except SourceError as error:
                flights.refuse(request, index, error)
                continue
            if item.digest:
                indices.append(index)
                keys.append(options.key(item.digest))
        if keys:
            missed = {
                indices[place]: keys[place] for place in flights.look_up(request, indices, keys)
            }
            for index, key in missed.items():
                if index not in items:
                    flights.refuse_key(request, index, key)
            return [item for index, item in items.items() if index in missed or not item.digest]
        return list(items.values())

    def _item_of(self, index: int, source: Source) -> Item:
        item = self._workshop.files.item_of(index, source)
        if refusal := self._limits.refusal_of_size(item.size):
            raise refusal
        return item


def _split(sizes: list[int]) -> tuple[list[slice], int]:
    """Groups of about equal size, and how many may be in flight. Only a single file makes one much
    larger than is meant."""
    total = sum(sizes)
    large = total > len(sizes) * _LARGE_FILE
    meant, at_once = (_GROUP_BYTES_OF_LARGE_FILES, 3) if large else (_GROUP_BYTES, 2)
    count = -(-total // meant) or 1
    if count == 1 and len(sizes) <= MAX_FILES:
        return [slice(None)], 1
    ends = list(itertools.accumulate(sizes, initial=0))
    parts, first, share = [], 0, -(-total // count)
    while first < len(sizes):
        last = min(bisect.bisect_left(ends, ends[first] + share, first + 1), len(sizes))
        last -= last > first + 1 and ends[last] - ends[first] > meant * 3 // 2
        last = min(last, first + MAX_FILES)
        parts.append(slice(first, last))
        first = last
    return parts, at_once


def _interleave(groups: list[Steps], at_once: int) -> None:
    if len(groups) == 1:
        interrupts.allow()
        with closing(groups[0]) as alone:
            for _ in alone:
                pass
        return
    waiting = iter(groups)
    running: dict[Steps, Wait] = {}
    try:
        while True:
            steps = None
            if len(running) < at_once:
                interrupts.allow()
                steps = next(waiting, None)
            if steps is None:
                if not running:
                    return
                del running[steps := _most_urgent(running)]
            if (wait := next(steps, None)) is not None:
                running[steps] = wait
    finally:
        with ExitStack() as cleanup:
            for steps in running:
                cleanup.callback(steps.close)


def _most_urgent(running: dict[Steps, Wait]) -> Steps:
    """One that need not wait, then the one with the most left to give the GPU, then the oldest."""
    if len(running) == 1:
        return next(iter(running))
    return min(running, key=lambda s: (not _is_over(running[s].pending), running[s].stage))


def _is_over(pending: Pending | None) -> bool:
    try:
        return pending is None or pending.done()
    except Exception:  # its group meets the fault itself, and fails its images with it
        return True
