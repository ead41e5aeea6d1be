"""From a call's sources to held cache entries: serves the hits, and pipelines the rest."""

import bisect
import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import cast

from warmpix import interrupts
from warmpix.decoder.cuda import MAX_FILES
from warmpix.decoder.limits import Limits
from warmpix.engine.group import Group, Steps, Workshop
from warmpix.engine.requests import Request
from warmpix.errors import SourceError
from warmpix.keys import Key, Options
from warmpix.sources import Item, Source

# A call's files go to the GPU in groups, so that it decodes one while the host copies the next.
_GROUP_BYTES = 16 << 20
_GROUPS_IN_FLIGHT = 3
_CALLS_ON_GPU = 2  # more at once would take more scratch, and go no faster


class Ingest:
    def __init__(self, workshop: Workshop, limits: Limits) -> None:
        self._workshop = workshop
        self._limits = limits
        self._turns = threading.Semaphore(_CALLS_ON_GPU) if workshop.decoder else nullcontext()

    def run(self, sources: Sequence[Source], options: Options, request: Request) -> None:
        """Returns when the GPU's part is over. Pillow, and others' flights, may report later."""
        items = self._find_hits(sources, options, request)
        if not items:
            return
        with self._turns, ExitStack() as cleanup:
            running: list[Steps] = []
            for group in _groups(items):
                interrupts.allow()
                while len(running) >= _GROUPS_IN_FLIGHT:
                    running = _advance(running)
                steps = Group(self._workshop, request, options).run(group)
                cleanup.callback(steps.close)
                running = _advance([steps, *running])
            while running:
                running = _advance(running)

    def _find_hits(
        self, sources: Sequence[Source], options: Options, request: Request
    ) -> list[Item]:
        """Serves all whose key is known, before any miss can evict them. Returns the work left."""
        flights = self._workshop.flights
        kinds = set(map(type, sources))
        if kinds == {bytes}:  # the usual calls go without a step in Python for each source
            files = cast(Sequence[bytes], sources)
            sizes = list(map(len, files))
            if min(sizes) > 0 and max(sizes) <= self._limits.file_size:
                return list(map(Item, range(len(files)), sizes, files))
        if kinds == {Key}:
            named = cast(Sequence[Key], sources)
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


def _groups(items: list[Item]) -> Iterator[list[Item]]:
    ends = list(itertools.accumulate([item.size for item in items], initial=0))
    first = 0
    while first < len(items):
        fitting = bisect.bisect(ends, ends[first] + _GROUP_BYTES) - 1
        last = min(max(fitting, first + 1), first + MAX_FILES)
        yield items[first:last]
        first = last


def _advance(running: list[Steps]) -> list[Steps]:
    """Takes each to its next wait, and returns those that are not finished."""
    return [steps for steps in running if next(steps, False) is None]
