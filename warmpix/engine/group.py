"""One group of files on its way into the cache: read, hash, claim, decode, publish."""

from collections.abc import Generator
from typing import NamedTuple, TypeAlias

import numpy as np

from warmpix.cache import Cache
from warmpix.decoder.cuda import Batch, CudaDecoder, Round
from warmpix.decoder.outline import SIGNATURE
from warmpix.device import Scratch
from warmpix.device.base import aligned
from warmpix.engine.fallback import PillowPool
from warmpix.engine.flights import Flights
from warmpix.engine.requests import Request
from warmpix.errors import OutOfMemoryError, WarmpixError
from warmpix.keys import Options, digest_of
from warmpix.sources import Files, Item
from warmpix.transform.cuda import CudaResampler
from warmpix.transform.host import HostResampler
from warmpix.transform.plan import REDUCTION, Plan, reduction_plan

# Below this, hashing on the host takes less time than asking the GPU, and a hit needs no upload.
_GPU_HASH_BYTES = 512 << 10

Steps: TypeAlias = Generator[None, None, None]  # yields wherever it would next wait for the GPU


class Workshop(NamedTuple):
    cache: Cache
    flights: Flights
    files: Files
    decoder: CudaDecoder | None
    pillow: PillowPool
    resampler: CudaResampler | HostResampler
    launch_budget: int  # device memory that one round of kernels may take


class Group:
    def __init__(self, workshop: Workshop, request: Request, options: Options) -> None:
        self._workshop, self._request, self._options = workshop, request, options
        self._unclaimed: list[Item] = []
        self._owned: dict[str, Item] = {}  # claimed, and neither landed nor handed to Pillow
        self._batched: list[Item] = []

    def run(self, items: list[Item]) -> Steps:
        """However this ends, no claimed key is left for others to wait on."""
        cache, flights, files = self._workshop[:3]
        self._unclaimed = items
        try:
            with cache.device.active(), files.read(items) as unreadable:
                if unreadable:
                    self._unclaimed = [item for item in items if item not in unreadable]
                for item, refusal in unreadable.items():
                    flights.refuse(self._request, item.index, refusal)
                yield from self._decode()
        except Exception as error:
            self._give_up(error)
        except BaseException:
            self._give_up(WarmpixError("the call that was decoding this image was interrupted"))
            raise

    def _give_up(self, error: Exception) -> None:
        for item in self._unclaimed:
            self._workshop.flights.refuse(self._request, item.index, error)
        for item in self._owned.values():
            self._workshop.flights.crash(self._request, item, error)

    def _decode(self) -> Steps:
        decoder, items = self._workshop.decoder, self._unclaimed
        unhashed = sum([item.size for item in items if not item.digest])
        hash_on_gpu = decoder is not None and unhashed >= _GPU_HASH_BYTES
        if not hash_on_gpu:
            mine = self._claim([item.digest or digest_of(item.data) for item in items])
            claimed, items = [items[place] for place in mine], []
            for item in claimed:
                if decoder and item.data[: len(SIGNATURE)] == SIGNATURE:
                    items.append(item)
                else:
                    self._hand_to_pillow(item, "not_jpeg" if decoder else "")
        if decoder is None or not items:
            return
        self._batched = items
        files = [item.data for item in items]
        with decoder.open(files, hash_on_gpu, self._options.exif) as batch:
            yield
            mine = self._claim(batch.digests()) if hash_on_gpu else list(range(len(items)))
            if not mine:
                return
            rounds, declined = batch.plan(mine, self._workshop.launch_budget)
            for place, reason in declined.items():
                self._hand_to_pillow(items[place], reason)
            for work in rounds:
                yield from self._launch(batch, work)

    def _claim(self, digests: list[str]) -> list[int]:
        items, self._unclaimed = self._unclaimed, []
        keys = self._options.keys(digests)
        for item, digest, key in zip(items, digests, keys, strict=True):
            item.digest, item.key = digest, key
        self._workshop.files.remember(items)
        return self._workshop.flights.claim(self._request, items, keys, self._owned)

    def _hand_to_pillow(self, item: Item, reason: str = "") -> None:
        if reason:
            self._workshop.flights.count_fallback(reason)
        self._workshop.pillow.submit(self._request, item, self._options)
        del self._owned[item.key]

    def _launch(self, batch: Batch, work: Round) -> Steps:
        """When memory runs out, halves the work until only the images that cannot fit fail."""
        try:
            with self._workshop.cache.device.active():
                yield from self._decode_into_cache(batch, work)
            return
        except OutOfMemoryError as error:
            if len(work.places) == 1:
                item = self._owned.pop(self._batched[work.places[0]].key)
                self._workshop.flights.crash(self._request, item, error)
                return
        for half in work.halves():
            yield from self._launch(batch, half)

    def _decode_into_cache(self, batch: Batch, work: Round) -> Steps:
        cache, batched, shapes = self._workshop.cache, self._batched, work.shapes
        reduction = None
        if self._options.store_size:
            reduction = reduction_plan(shapes, self._options.store_size)
            shapes = [(height, width, 3) for height, width in reduction.resized.tolist()]
        keys = [batched[place].key for place in work.places]
        entries = good = cache.reserve(keys, shapes, work.decoder, batch.stream)
        try:
            targets = [entry.address for entry in entries]
            if reduction is None:
                batch.decode(work, targets)
            else:
                self._decode_reduced(batch, work, reduction, targets)
            written = batch.stream.record()
            yield
            if doubts := batch.verdicts(written):
                good = [entry for i, entry in enumerate(entries) if i not in doubts]
            cache.publish(good, written)
        except BaseException:
            cache.abandon(entries, [batch.stream.record()])
            raise
        if good:
            landed = self._owned.pop
            self._workshop.flights.land(self._request, [landed(e.key).index for e in good], good)
        if doubts:
            cache.abandon([entries[i] for i in doubts], ())
            for i, reason in doubts.items():
                self._hand_to_pillow(batched[work.places[i]], reason)

    def _decode_reduced(self, batch: Batch, work: Round, plan: Plan, targets: list[int]) -> None:
        sizes = [aligned(3 * height * width) for height, width, _ in work.shapes]
        with Scratch(self._workshop.cache.device, sizes, batch.stream) as whole:
            batch.decode(work, whole)
            self._workshop.resampler.run(
                plan, REDUCTION, np.array(whole), np.array(targets), batch.stream
            )
