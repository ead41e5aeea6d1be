"""One group of files on its way into the cache: hash, claim, decode, commit."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress

import numpy as np

from warmpix.cache.cache import CLAIMED, JOINED
from warmpix.codecs.codec import Decoding, Rejected, Round, SlowDecoding
from warmpix.codecs.ingest import StagedFiles
from warmpix.core.images import ADDRESS, IMAGE_WORDS, MODE, SIDES, bytes_of
from warmpix.device import Scratch
from warmpix.device.base import NO_ROWS, Ints, aligned
from warmpix.engine.runtime import Runtime
from warmpix.errors import DeviceError, OutOfMemoryError, as_resource_error, without_traceback
from warmpix.ops.resize.sizing import shrunk_sizes
from warmpix.ops.resize.spec import ResizeSpec
from warmpix.sources.files import Files
from warmpix.sources.table import SourceTable

_CHECK_SECONDS = 0.1  # how often files that wait for room look whether the engine has closed


class _Misses:
    """Claimed files of a group, which go through a codec's rounds or else to Pillow.

    A file's place is its position in the group, and its row that in the table.
    """

    _decoding: Decoding
    _slots: Ints  # by place

    def __init__(self, runtime: Runtime, table: SourceTable, rows: Ints, files: Files) -> None:
        self._runtime, self._cache = runtime, runtime.cache
        self._table, self._rows, self._files = table, rows, files
        self._owned = NO_ROWS  # places that are claimed, and neither settled nor handed on

    def _disown(self, places: Ints) -> None:
        owned = self._owned
        self._owned = NO_ROWS if len(places) == len(owned) else np.setdiff1d(owned, places, True)

    def _decode(self, rounds: list[Round]) -> Generator[None, None, None]:
        """Decodes rounds. Yields whenever one is queued, before it waits for that."""
        while rounds:
            work = rounds.pop(0)
            try:
                yield from self._decode_round(work)
            except OutOfMemoryError as error:  # halved until only what cannot fit fails
                if self._decoding.guessed or len(work.places) > 1:
                    rounds[:0] = [work] if self._decoding.guessed else work.halves()
                else:
                    self._disown(work.places)
                    self._cache.fail(self._slots[work.places], without_traceback(error))
            if rounds:
                yield  # so that what the cache did not take can be used, and freed

    def _decode_round(self, work: Round) -> Generator[None, None, None]:
        cache, decoding, slots = self._cache, self._decoding, self._slots[work.places]
        originals, sides = None, work.sides
        if reduction := self._table.options.reduction:
            originals, sides = sides, shrunk_sizes(sides, reduction)
        with cache.device.translating:
            decoding.begin(work)
            with cache.writing(
                slots, sides, work.decoder, decoding.stream, originals, work.modes
            ) as targets:
                if reduction is None:
                    decoding.decode(work, targets)
                else:
                    self._decode_reduced(work, reduction, sides, targets)
                written = decoding.stream.record()
                yield
                doubtful = decoding.rejections(work, written)
        places = work.places
        if doubtful:
            cache.unwrite(self._slots[list(doubtful)], ())
            places = np.setdiff1d(places, list(doubtful))
            slots = self._slots[places]
        if len(places):
            counters = self._runtime.counters
            counters.add_decodes(work.decoder.removesuffix("_high_byte"), len(places))
            if losses := decoding.losses(places):
                counters.add_labels("lossy_conversions", losses)
            cache.commit(slots, written)
            self._disown(places)
        self._hand_to_pillow(doubtful)

    def _decode_reduced(self, work: Round, spec: ResizeSpec, sides: Ints, targets: Ints) -> None:
        """Decodes a round whole into scratch, and scales it down from there into the cache."""
        images = np.zeros((len(targets), IMAGE_WORDS), np.int64)
        images[:, SIDES], images[:, MODE] = work.sides, 0 if work.modes is None else work.modes
        sizes = aligned(bytes_of(images))
        stream = self._decoding.stream
        with Scratch(self._cache.device, [int(sizes.sum())], stream) as (whole,):
            images[:, ADDRESS] = wholes = whole + sizes.cumsum() - sizes
            self._decoding.decode(work, wholes)
            self._runtime.executor.resize(images, spec, sides, targets, stream)

    def _hand_to_pillow(self, rejected: Rejected) -> None:
        if not rejected:
            return
        # The largest first, or one of them could keep the call waiting while other workers idle.
        places = np.array(sorted(rejected, key=self._files.sizes.__getitem__, reverse=True))
        self._runtime.counters.add_labels("fallbacks", filter(None, rejected.values()))
        self._runtime.fallback.submit(self._table, self._rows[places], self._slots[places])
        self._disown(places)

    def _give_up(self, error: BaseException | None) -> None:
        """Fails the claims that are left. With no error, whoever joined one tries it again."""
        owned, self._owned = self._owned, NO_ROWS
        if len(owned):
            self._cache.fail(self._slots[owned], error)


class Group(_Misses):
    """Takes a group through its stages. Call `send`, `claim`, `plan`, `take_background` while
    `background` has any, `launch` and `finish`, in that order, and `close` in any case."""

    def __init__(self, runtime: Runtime, table: SourceTable, rows: Ints, files: Files) -> None:
        super().__init__(runtime, table, rows, files)
        self.background: list[SlowDecoding] = []
        self._steps: Generator[None, None, None] | None = None
        self._staged = StagedFiles(runtime.ingest, files, runtime.codec.needs_host_bytes)
        self._inspection = self._decoding = runtime.codec.inspect(self._staged, table.options)

    def send(self, may_start_early: bool) -> None:
        """Waits until the files are gathered, and queues their upload and hashing."""
        self._staged.send()
        self._inspection.read_headers(may_start_early)

    def claim(self) -> tuple[Ints, Ints, Ints | None]:
        """The rows that could be read, with what `Cache.claim` gave them. Their references are the
        caller's to release. Blocks until the files are hashed."""
        rows, digests, places = self._rows, self._staged.digests(), np.arange(len(self._rows))
        if len(failed := self._table.note_failures(rows, self._files.statuses)):
            rows, digests, places = (np.delete(a, failed, 0) for a in (rows, digests, places))
        slots, statuses = self._cache.claim(self._table.name(rows, digests))
        self._slots = slots
        if len(failed):
            self._slots = np.zeros_like(self._rows)
            self._slots[places] = slots
        self.misses = self._owned = places if statuses is None else places[statuses == CLAIMED]
        self._runtime.counters.add("misses", len(self.misses))
        if statuses is not None:
            self._runtime.counters.add("coalesced", int(np.count_nonzero(statuses == JOINED)))
        return rows, slots, statuses

    def plan(self) -> None:
        rounds, rejected, slow = self._inspection.plan(self.misses)
        self.background += slow
        if rejected and (png := self._runtime.png):
            _, rejected, slow = png.take_over(self._staged, self._table.options, rejected)
            self.background += slow
        self._hand_to_pillow(rejected)
        self._steps = self._decode(rounds)

    def take_background(self, on_start: Callable[[], None]) -> "BackgroundDecode":
        """Hands the next slow files on. They have started, if there was room for them."""
        work = self.background[0]
        decode = BackgroundDecode(self, work, work.start(0), on_start)
        del self.background[0]
        self._disown(work.places)
        return decode

    def launch(self) -> None:
        """Queues the kernels of the first round, which mostly is the only one."""
        next(self.finish(), None)

    def finish(self) -> Iterator[None]:
        """Waits for each round, and commits it. Pauses between rounds."""
        assert self._steps is not None
        return self._steps

    def close(self) -> None:
        try:
            if self._steps is not None:
                self._steps.close()
        finally:
            self._give_up(None)
            try:
                while self.background:
                    self.background.pop().close()
            finally:
                try:
                    self._inspection.close()
                finally:
                    self._staged.close()


class BackgroundDecode(_Misses):
    """Decodes slow files beside their group, from which it takes the claims and the codec's work.

    Call `run` or `run_on_thread` in any case: other calls may be waiting for them.
    """

    _decoding: SlowDecoding

    def __init__(
        self, group: Group, work: SlowDecoding, started: bool, on_start: Callable[[], None]
    ) -> None:
        super().__init__(group._runtime, group._table, group._rows, group._files)
        self._decoding, self._slots, self._owned = work, group._slots, work.places
        self.brief = started and work.brief
        self.started, self._on_start = started, on_start  # true as well once it is given up
        self._thread: threading.Thread | None = None
        slots = self._slots[self._owned]
        with ExitStack() as scope:
            scope.enter_context(self._runtime.gate)  # so that the engine closes after it
            self._cache.share(slots)
            scope.callback(self._release, slots)
            self._scope = scope.pop_all()

    def _release(self, slots: Ints) -> None:
        with suppress(DeviceError), self._cache.device.active():  # callers meet it themselves
            self._cache.release(slots, ())

    def run_on_thread(self) -> None:
        thread = threading.Thread(target=self.run, name="warmpix-background", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self.run()
            raise
        self._thread = thread

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _note_start(self) -> None:
        if not self.started:
            self.started = True
            self._on_start()

    def run(self) -> None:
        """Decodes and commits the files. Blocks. Whatever goes wrong is their error."""
        with self._scope:
            try:
                with self._cache.device.active(), closing(self._decoding):
                    while not (self.started or self._decoding.start(_CHECK_SECONDS)):
                        self._runtime.gate.check()
                    self._note_start()
                    rounds, rejected, _ = self._decoding.plan()
                    self._hand_to_pillow(rejected)
                    with self._runtime.background_lock:
                        for _ in self._decode(rounds):
                            pass
            except Exception as error:
                self._give_up(without_traceback(as_resource_error(error) or error))
            finally:
                self._note_start()
                self._give_up(None)
