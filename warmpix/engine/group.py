"""One group of files on its way into the cache: read, hash, claim, decode, publish."""

import enum
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from warmpix.decoder.cuda import Batch, CudaDecoder, Round, is_small
from warmpix.decoder.outline import SIGNATURE
from warmpix.device import Scratch
from warmpix.device.base import Pending, aligned
from warmpix.device.packing import Part
from warmpix.engine.fallback import PillowPool
from warmpix.engine.flights import Flights
from warmpix.engine.requests import Context, Request
from warmpix.errors import OutOfMemoryError, WarmpixError, own_trouble
from warmpix.keys import Key, Options, digest_of
from warmpix.sources import Files, Item
from warmpix.transform.plan import REDUCTION, Plan, reduction_plan

T = TypeVar("T")


class Stage(enum.IntEnum):
    SURVEYING = enum.auto()
    BEGUN = enum.auto()
    QUEUED = enum.auto()


class Wait(NamedTuple):
    """Where a group lets others go on, and what it will next wait for."""

    pending: Pending | None
    stage: Stage = Stage.SURVEYING


Steps: TypeAlias = Generator[Wait, None, None]
_BEGUN, _QUEUED = Wait(None, Stage.BEGUN), Wait(None, Stage.QUEUED)


class Workshop(NamedTuple):
    context: Context
    flights: Flights
    files: Files
    decoder: CudaDecoder | None
    pillow: PillowPool


def _pick(values: Sequence[T], places: list[int]) -> Sequence[T]:
    """`places` rise."""
    return values if len(places) == len(values) else [values[place] for place in places]


class Group:
    """A file's place is its position in the group, and its index that among the call's sources."""

    def __init__(self, workshop: Workshop, request: Request, options: Options) -> None:
        self._workshop, self._request, self._options = workshop, request, options
        self._cache, self._flights = workshop.context.cache, workshop.flights
        self._items: Sequence[Item] = ()
        self._keys: Sequence[Key] = ()  # none until they are claimed
        self._owned: set[int] = set()  # claimed places, neither landed nor handed to Pillow

    def read_and_run(self, items: list[Item]) -> Steps:
        with self._workshop.files.read(items) as unreadable:
            for item, refusal in unreadable.items():
                self._flights.refuse(self._request, item.index, refusal)
            self._items = items = [item for item in items if item not in unreadable]
            if items:
                yield from self.run([item.index for item in items], [item.data for item in items])

    def run(self, indices: Sequence[int], files: Sequence[Part]) -> Steps:
        """However this ends, no claimed key is left for others to wait on."""
        self._indices, self._files = indices, files
        try:
            with self._cache.device.active():
                yield from self._decode()
        except Exception as error:
            self._give_up(own_trouble(error) or error)
        except BaseException:
            self._give_up(WarmpixError("the call that was decoding this image was interrupted"))
            raise

    def _give_up(self, error: Exception) -> None:
        if not self._keys:
            for index in self._indices:
                self._flights.refuse(self._request, index, error)
        for place in list(self._owned):
            self._crash(place, error)

    def _crash(self, place: int, error: Exception) -> None:
        self._owned.remove(place)
        self._flights.crash(self._request, self._indices[place], self._keys[place], error)

    def _decode(self) -> Steps:
        """A small group is hashed on the host: that is quicker, and its hits need no GPU.

        While all that comes is new, the GPU starts on a group before its hits are known.
        """
        decoder = self._workshop.decoder
        if decoder is None:
            self._claim_on_host()
            return
        small, eager = is_small(self._files), self._flights.expects_misses
        claim_first = small and not (eager and decoder.ready)
        if claim_first and not self._claim_on_host():
            return
        with decoder.open(self._files, not small, self._options.exif, eager or small) as batch:
            if small and not claim_first and not self._claim_on_host():
                return
            yield from map(Wait, batch.survey())
            mine = sorted(self._owned) if small else self._claim(batch.digests())
            if not mine:
                return
            rounds, declined = batch.plan(mine)
            for place, reason in declined.items():
                self._hand_to_pillow(place, reason)
            for work in rounds:
                yield from self._launch(batch, work)

    def _claim_on_host(self) -> bool:
        """Whether any file is left for the GPU."""
        decoder = self._workshop.decoder
        for place in self._claim(list(map(digest_of, self._files))):
            if decoder is None or self._files[place][: len(SIGNATURE)] != SIGNATURE:
                self._hand_to_pillow(place, "not_jpeg" if decoder else "")
        return bool(self._owned)

    def _claim(self, digests: list[str]) -> list[int]:
        if self._items:
            for item, digest in zip(self._items, digests, strict=True):
                item.digest = digest
            self._workshop.files.remember(self._items)
        keys = self._options.keys(digests)
        mine = self._flights.claim(self._request, self._indices, keys)
        self._keys, self._owned = keys, set(mine)
        return mine

    def _hand_to_pillow(self, place: int, reason: str) -> None:
        if reason:
            self._flights.count_fallback(reason)
        file = self._indices[place], self._keys[place], self._files[place]
        self._workshop.pillow.submit(self._request, *file, self._options)
        self._owned.remove(place)

    def _launch(self, batch: Batch, work: Round) -> Steps:
        """When memory runs out, halves the work until only the images that cannot fit fail."""
        try:
            with self._cache.device.active():
                yield from self._decode_into_cache(batch, work)
            return
        except OutOfMemoryError as error:
            if len(work.places) == 1 and not batch.guessed:
                self._crash(work.places[0], error)
                return
        for part in [work] if batch.guessed else work.halves():
            yield from self._launch(batch, part)

    def _decode_into_cache(self, batch: Batch, work: Round) -> Steps:
        batch.begin(work)
        yield _BEGUN
        cache, places, shapes = self._cache, work.places, work.shapes
        reduction = None
        if self._options.store_size:
            reduction = reduction_plan(shapes, self._options.store_size)
            shapes = [(height, width, 3) for height, width in reduction.resized.tolist()]
        keys, indices = _pick(self._keys, places), _pick(self._indices, places)
        entries = good = cache.reserve(keys, shapes, work.decoder, batch.stream)
        try:
            targets = [entry.address for entry in entries]
            if reduction is None:
                batch.decode(work, targets)
            else:
                self._decode_reduced(batch, work, reduction, targets)
            written = batch.stream.record()
            yield _QUEUED
            self._request.expect(indices, entries)
            yield Wait(written, Stage.QUEUED)
            if doubts := batch.verdicts(work, written):
                good = [entry for i, entry in enumerate(entries) if i not in doubts]
                places = [place for i, place in enumerate(places) if i not in doubts]
                indices = _pick(self._indices, places)
            cache.publish(good, written)
        except BaseException:
            cache.abandon(entries, [batch.stream.record()])
            raise
        if good:
            self._owned.difference_update(places)
            self._flights.land(self._request, indices, good)
        if doubts:
            cache.abandon([entries[i] for i in doubts], ())
            for i, reason in doubts.items():
                self._hand_to_pillow(work.places[i], reason)

    def _decode_reduced(self, batch: Batch, work: Round, plan: Plan, targets: list[int]) -> None:
        sizes = [aligned(3 * height * width) for height, width, _ in work.shapes]
        with Scratch(self._cache.device, sizes, batch.stream) as whole:
            batch.decode(work, whole)
            self._workshop.context.resampler.run(
                plan, REDUCTION, np.array(whole), np.array(targets), batch.stream
            )
