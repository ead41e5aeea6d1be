"""One group of files on its way into the cache: read, hash, claim, decode, publish."""

from collections.abc import Generator
from typing import NamedTuple, TypeAlias

import numpy as np

from warmpix.cache import Cache
from warmpix.decoder.cuda import Batch, CudaDecoder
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
_Work: TypeAlias = list[tuple[int, tuple[int, int, int]]]  # places in the batch, with shapes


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
        unhashed = sum(item.size for item in items if not item.digest)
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
        with decoder.open([item.data for item in items], hash_on_gpu) as batch:
            yield
            mine = self._claim(batch.digests()) if hash_on_gpu else list(range(len(items)))
            for work in self._plan(batch, mine) if mine else ():
                yield from self._launch(batch, work)

    def _claim(self, digests: list[str]) -> list[int]:
        items, self._unclaimed = self._unclaimed, []
        key_of = self._options.key
        for item, digest in zip(items, digests, strict=True):
            item.digest, item.key = digest, key_of(digest)
        self._workshop.files.remember(items)
        return self._workshop.flights.claim(self._request, items, self._owned)

    def _hand_to_pillow(self, item: Item, reason: str = "") -> None:
        if reason:
            self._workshop.flights.count_fallback(reason)
        self._workshop.pillow.submit(self._request, item, self._options)
        del self._owned[item.key]

    def _plan(self, batch: Batch, mine: list[int]) -> list[_Work]:
        """Sends declined files to Pillow, and cuts the rest into rounds that fit the budget."""
        rounds: list[_Work] = []
        room = 0
        survey = batch.survey(mine, self._options.exif)
        for place, reason, shape, cost in zip(mine, *survey, strict=True):
            if reason:
                self._hand_to_pillow(self._batched[place], reason)
                continue
            if cost > room:
                rounds.append([])
                room = self._workshop.launch_budget
            rounds[-1].append((place, shape))
            room -= cost
        return rounds

    def _launch(self, batch: Batch, work: _Work) -> Steps:
        """When memory runs out, halves the work until only the images that cannot fit fail."""
        try:
            with self._workshop.cache.device.active():
                yield from self._decode_into_cache(batch, work)
            return
        except OutOfMemoryError as error:
            if len(work) == 1:
                item = self._owned.pop(self._batched[work[0][0]].key)
                self._workshop.flights.crash(self._request, item, error)
                return
        yield from self._launch(batch, work[: len(work) // 2])
        yield from self._launch(batch, work[len(work) // 2 :])

    def _decode_into_cache(self, batch: Batch, work: _Work) -> Steps:
        cache = self._workshop.cache
        places, shapes = map(list, zip(*work, strict=True))
        items = [self._batched[place] for place in places]
        reduction = None
        if self._options.store_size:
            reduction = reduction_plan(shapes, self._options.store_size)
            shapes = [(height, width, 3) for height, width in reduction.resized.tolist()]
        entries = cache.reserve([item.key for item in items], shapes, "cuda", batch.stream)
        try:
            targets = [entry.address for entry in entries]
            if reduction is None:
                batch.decode(places, targets)
            else:
                self._decode_reduced(batch, places, reduction, targets)
            written = batch.stream.record()
            yield
            verdicts = batch.verdicts(written)
            good = [entry for entry, reason in zip(entries, verdicts, strict=True) if not reason]
            cache.publish(good, written)
        except BaseException:
            cache.abandon(entries, [batch.stream.record()])
            raise
        if good:
            indices = [self._owned.pop(entry.key).index for entry in good]
            self._workshop.flights.land(self._request, indices, good)
        if len(good) < len(entries):
            cache.abandon([e for e, reason in zip(entries, verdicts, strict=True) if reason], ())
            for item, reason in zip(items, verdicts, strict=True):
                if reason:
                    self._hand_to_pillow(item, reason)

    def _decode_reduced(
        self, batch: Batch, places: list[int], plan: Plan, targets: list[int]
    ) -> None:
        sizes = [aligned(3 * height * width) for height, width in plan.image.tolist()]
        with Scratch(self._workshop.cache.device, sizes, batch.stream) as whole:
            batch.decode(places, whole)
            self._workshop.resampler.run(
                plan, REDUCTION, np.array(whole), np.array(targets), batch.stream
            )
