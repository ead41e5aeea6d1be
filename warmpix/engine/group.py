"""One group of files on its way into the cache: hash, claim, decode, publish."""

from collections.abc import Generator, Iterator

import numpy as np

from warmpix.cache.cache import CLAIMED
from warmpix.decoder.codec import Rejected, Round
from warmpix.device import Scratch
from warmpix.device.base import NO_ROWS, Ints, aligned
from warmpix.engine.runtime import Runtime
from warmpix.errors import OutOfMemoryError, detached
from warmpix.sources.files import Files
from warmpix.sources.table import SourceTable
from warmpix.transform.views import REDUCTION, Views, plan_reduction


class Group:
    """Call `inspection.send`, `claim`, `launch` and `finish` in turn, and `close` in any case.

    A file's place is its position in the group, and its row that in the table.
    """

    def __init__(self, runtime: Runtime, table: SourceTable, rows: Ints, files: Files) -> None:
        self._runtime, self._cache = runtime, runtime.cache
        self._table, self._rows, self._files = table, rows, files
        self._owned = NO_ROWS  # places that are claimed, and neither settled nor handed on
        self.inspection = runtime.codec.inspect(files, table.options.exif)
        self._steps = self._decode()

    def claim(self) -> tuple[Ints, Ints, Ints | None]:
        """The rows that could be read, with what `Cache.claim` gave them. Their holds are the
        caller's to release. Blocks until the files are hashed."""
        rows, digests, places = self._rows, self.inspection.digests(), np.arange(len(self._rows))
        if len(failed := self._table.note_failures(rows, self._files.statuses)):
            rows, digests, places = (np.delete(a, failed, 0) for a in (rows, digests, places))
        slots, statuses = self._cache.claim(self._table.name(rows, digests))
        self._slots = slots
        if len(failed):
            self._slots = np.zeros_like(self._rows)
            self._slots[places] = slots
        self.misses = self._owned = places if statuses is None else places[statuses == CLAIMED]
        return rows, slots, statuses

    def launch(self) -> None:
        """Queues the kernels of the first round, which mostly is the only one."""
        next(self._steps, None)

    def finish(self) -> Iterator[None]:
        """Waits for each round, and publishes it. Pauses between rounds."""
        return self._steps

    def _disown(self, places: Ints) -> None:
        owned = self._owned
        self._owned = NO_ROWS if len(places) == len(owned) else np.setdiff1d(owned, places, True)

    def _decode(self) -> Generator[None, None, None]:
        """Pauses whenever a round is queued, before it waits for that."""
        rounds, rejected = self.inspection.plan(self.misses)
        self._hand_to_pillow(rejected)
        while rounds:
            work = rounds.pop(0)
            try:
                yield from self._decode_round(work)
            except OutOfMemoryError as error:  # halved until only what cannot fit fails
                if self.inspection.guessed or len(work.places) > 1:
                    rounds[:0] = [work] if self.inspection.guessed else work.halves()
                else:
                    self._disown(work.places)
                    self._cache.fail(self._slots[work.places], detached(error))
            if rounds:
                yield  # so that what the cache did not take can be used, and freed

    def _decode_round(self, work: Round) -> Generator[None, None, None]:
        cache, inspection, slots = self._cache, self.inspection, self._slots[work.places]
        reduction, sides = None, work.sides
        if store_size := self._table.options.store_size:
            reduction = plan_reduction(sides, store_size)
            sides = reduction["axes"]["resized"]
        with cache.device.translating:
            inspection.begin(work)
            with cache.writing(slots, sides, work.decoder, inspection.stream) as targets:
                if reduction is None:
                    inspection.decode(work, targets)
                else:
                    self._decode_reduced(work, reduction, targets)
                written = inspection.stream.record()
                yield
                doubtful = inspection.verdicts(work, written)
        places = work.places
        if doubtful:
            cache.unwrite(self._slots[list(doubtful)], ())
            places = np.setdiff1d(places, list(doubtful))
            slots = self._slots[places]
        if len(places):
            self._runtime.counters.add_decodes(work.decoder, len(places))
            cache.publish(slots, written)
            self._disown(places)
        self._hand_to_pillow(doubtful)

    def _decode_reduced(self, work: Round, views: Views, targets: Ints) -> None:
        """Whole into scratch, and from there scaled down into the cache."""
        sizes = aligned(3 * work.sides.prod(axis=1))
        stream = self.inspection.stream
        with Scratch(self._cache.device, [int(sizes.sum())], stream) as (whole,):
            views["source"], views["target"] = whole + sizes.cumsum() - sizes, targets
            self.inspection.decode(work, views["source"])
            self._runtime.resampler.run(views, REDUCTION, stream)

    def _hand_to_pillow(self, rejected: Rejected) -> None:
        if not rejected:
            return
        # The largest first, or one of them could keep the call waiting while other workers idle.
        places = np.array(sorted(rejected, key=self._files.sizes.__getitem__, reverse=True))
        self._runtime.counters.add_labels("fallbacks", filter(None, rejected.values()))
        self._runtime.fallback.submit(self._table, self._rows[places], self._slots[places])
        self._disown(places)

    def close(self) -> None:
        """Whoever has joined a decode that is given up here tries it again."""
        try:
            self._steps.close()
        finally:
            if len(self._owned):
                self._cache.fail(self._slots[self._owned], None)
            self.inspection.close()
