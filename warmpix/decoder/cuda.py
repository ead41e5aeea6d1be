"""The host's side of the CUDA decoder. Launches per batch are fixed, whatever the batch holds.

    survey   upload -> flag_pages -> read_headers -> hash_chunks -> hash_trees
    begin    prepare -> scout_runs (small batches only) -> decode_entropy -> inverse_dct
    decode   write_pixels

The host never looks inside a file. From the survey it learns each file's digest and size, and so
can skip the hits. While the longest kernels run, it chooses where the others' pixels go.

An eager batch does not wait for that: the Huffman decoding of all its files follows the survey at
once, in scratch of a guessed size. If the guess was too small, the batch goes on as any other.
"""

import itertools
import operator
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from warmpix.decoder import layout
from warmpix.decoder.lane import INBOX_BYTES, Lane
from warmpix.decoder.layout import CHUNK_BYTES, Column, Room
from warmpix.decoder.limits import Limits
from warmpix.decoder.pillow.reading import jpeg_orientation
from warmpix.decoder.rounds import Stages, Survey, guess_room, scratch_sizes
from warmpix.device import Fence, Scratch, Transfers
from warmpix.device.base import Pending
from warmpix.device.packing import Packing, Part
from warmpix.device.upload import Upload
from warmpix.errors import OutOfMemoryError

_LARGEST_EAGER = 64 << 20  # bytes of files; keeps the sums of their amounts within 32 bits
# An inbox's files leave most of the GPU idle, so they are shared among more threads.
_SHORT_RUN_BYTES = 32
_GUESS_STEP = 16 << 10  # bytes; so that the same guesses recur
_READ_AHEAD = 16  # bytes that the kernels may read past the last file


def is_small(files: Sequence[Part]) -> bool:
    """Whether a batch is sure to fit a lane's inbox."""
    room = INBOX_BYTES - (len(files) + 5) * CHUNK_BYTES
    return len(files[0]) <= room and sum(map(len, files)) <= room


class Round(NamedTuple):
    """Files of a batch that are decoded together."""

    decoder: str
    places: list[int]
    shapes: list[tuple[int, int, int]]

    def halves(self) -> list["Round"]:
        middle = len(self.places) // 2
        parts = slice(middle), slice(middle, None)
        return [Round(self.decoder, self.places[part], self.shapes[part]) for part in parts]


class CudaDecoder:
    """A round has up to `budget` bytes of scratch, and as many of pixels, unless it is one file."""

    def __init__(self, transfers: Transfers, limits: Limits, budget: int) -> None:
        self.transfers, self.budget = transfers, budget
        self.device = transfers.device
        room = self.device.shared_memory_limit - layout.TILE_SHARED_BYTES
        self.bounds = min(limits.pixels, 1 << 32), room // layout.LOOKUP_BYTES
        self.kernels = self.device.load(layout.PROGRAM)
        self.idle: list[Lane] = []

    @property
    def ready(self) -> bool:
        """Whether a small batch would start without blocking."""
        lanes = self.idle[-1:]
        return bool(lanes) and lanes[0].in_use_until is None

    def open(self, files: Sequence[Part], digests: bool, exif: bool, eager: bool) -> "Batch":
        """For a `with` statement, which starts up to MAX_FILES files, none of them empty."""
        return Batch(self, files, digests, exif, eager)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().await_idle()


class Batch:
    """Call `plan`, then `decode` and `verdicts` in turn for each round.

    `survey` and `begin` do the first parts of `plan` and `decode` ahead of time.
    """

    guessed = False  # the round that was last begun had more scratch than it needs
    _scratch: Scratch | None = None
    _upload: Upload | None = None  # while there is more to queue
    _surveyed: Fence | None = None  # until it has been waited for
    _stages: Stages | None = None
    _whole: Room  # what all the files need
    _ahead = False  # `_stages` is decoding them all eagerly
    _begun: Round | None = None
    _busy = False  # a round's kernels may still use the lane's memory

    def __init__(
        self, decoder: CudaDecoder, files: Sequence[Part], digests: bool, exif: bool, eager: bool
    ) -> None:
        self._decoder, self._files = decoder, files
        self._hashing, self._exif, self._eager = digests, exif, eager

    def __enter__(self) -> Self:
        try:
            self._lane = self._decoder.idle.pop()
        except IndexError:
            self._lane = Lane(self._decoder.device)
        self.stream = self._lane.stream
        try:
            self._lane.await_idle()  # guard: inbox-idle
            self._start()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        """Blocks only after a failure, or for a round that was given up before its verdicts."""
        self._busy |= failure is not None
        try:
            if self._upload is not None:
                self._upload.close()
            self._settle()
        finally:
            self._end_round()
            if self._scratch is not None:
                self._scratch.free()
            self._lane.in_use_until = self._surveyed
            self._decoder.idle.append(self._lane)

    def _start(self) -> None:
        """The upload is the table of files, then each file from a chunk boundary on."""
        decoder, lane, count = self._decoder, self._lane, len(self._files)
        end, table = (8 * count + CHUNK_BYTES - 1) & -CHUNK_BYTES, [0, 0]
        for size in map(len, self._files):
            table += end, size
            end += (size + CHUNK_BYTES - 1) & -CHUNK_BYTES
        self._end, offsets = end, table[::2]
        parts = [struct.pack(f"{2 * count}I", *table[2:]), *self._files]
        size, nodes = end + _READ_AHEAD, end // CHUNK_BYTES * 4 * layout.DIGEST_WORDS
        arrays = size, end // layout.PAGE_BYTES, count * layout.FRAME_BYTES, nodes, count, 8 * count
        self._scratch = Scratch(decoder.device, arrays, self.stream)
        upload, _, _, _, self._wanted, self._targets = self._scratch.addresses
        self._small = size <= INBOX_BYTES
        self._run_bytes = _SHORT_RUN_BYTES if self._small else layout.MAX_RUN_BYTES
        if self._small:
            Packing(lane.inbox[:size], 0, offsets, parts, 1, True).synchronize()
            self._launch_survey(lane.inbox_at)
        else:
            self._upload = decoder.transfers.new_upload(upload, size, offsets, parts, self.stream)
            self._upload.begin()

    def survey(self) -> Iterator[Pending]:
        """Yields each thing that it is about to wait for."""
        if self._upload is not None:
            while self._upload.left:
                yield self._upload
                self._upload.step()
            self._upload = None
            self._launch_survey()
        if self._surveyed is not None:
            yield self._surveyed
            self._surveyed.synchronize()
            self._surveyed = None

    def _launch_survey(self, source: int = 0) -> None:
        decoder, lane, stream, count = self._decoder, self._lane, self.stream, len(self._files)
        assert self._scratch is not None
        kernels, (upload, flags, frames, nodes, _, _) = decoder.kernels, self._scratch.addresses
        pages, chunks = self._end // layout.PAGE_BYTES, self._end // CHUNK_BYTES
        blocks = -(-pages // layout.PAGES_PER_BLOCK)
        kernels["flag_pages"](stream, blocks, source or upload, upload, pages, flags)
        kernels["read_headers"](
            *(stream, count, upload, upload, flags, int(self._exif), self._run_bytes),
            *(*decoder.bounds, frames, lane.summaries_at),
        )
        if self._hashing:
            blocks = -(-chunks // layout.HASH_THREADS)
            kernels["hash_chunks"](stream, blocks, upload, upload, count, chunks, nodes)
            kernels["hash_trees"](stream, count, upload, nodes, lane.digests_at)
        self._surveyed = stream.record()
        self._survey = Survey(
            decoder.device, kernels, stream, count, upload, frames, lane.summaries_at, self._small
        )
        if self._eager and self._end <= _LARGEST_EAGER:
            self._go_ahead()

    def _go_ahead(self) -> None:
        size = (self._end + _GUESS_STEP - 1) & -_GUESS_STEP
        guess = guess_room(len(self._files), size, self._run_bytes, self._decoder.budget)
        if guess is None or guess.room.most_tables > self._decoder.bounds[1]:
            return
        try:
            with self._decoder.device.active():
                self._stages = Stages(self._survey, *guess)
        except OutOfMemoryError:  # rounds of known size may yet fit
            return
        self._stages.decode_entropy(0)

    def _finish_survey(self) -> None:
        for _ in self.survey():
            pass

    def digests(self) -> list[str]:
        """Each file's BLAKE3 in hex, if the batch was opened with `digests`. Blocks."""
        self._finish_survey()
        size = 4 * layout.DIGEST_WORDS
        return self._lane.digests[: size * len(self._files)].hex(" ", size).split(" ")

    def plan(self, wanted: list[int]) -> tuple[list[Round], dict[int, str]]:
        """Rounds within the budget, and why other files are declined. `wanted` rises. Blocks."""
        self._finish_survey()
        budget, count = self._decoder.budget, len(self._files)
        cost, self._whole = self._lane.needs(range(count))
        one_round = cost <= budget or count == 1
        if one_round and self._stages and all(map(operator.le, self._whole, self._stages.room)):
            self._ahead = True
        verdicts, heights, widths, orientations = [
            self._lane.column(column, wanted) for column in range(Column.PLAIN)
        ]
        shapes = list(zip(heights, widths, itertools.repeat(3)))
        if one_round and not any(verdicts) and all(orientations):
            return [Round("cuda", wanted, shapes)], {}
        rounds: list[Round] = []
        declined, room, costs = {}, -1, self._lane.column(Column.COST, wanted)
        for place, verdict, shape, known, cost in zip(
            wanted, verdicts, shapes, orientations, costs, strict=True
        ):
            upright = None if verdict else shape if known else self._ask_pillow(place, shape)
            if upright is None:
                declined[place] = layout.REASONS[verdict] or "odd_header"
                continue
            if cost > room:
                rounds.append(Round("cuda", [], []))
                room = budget // layout.COST_UNIT
            rounds[-1].places.append(place)
            rounds[-1].shapes.append(upright)
            room -= cost
        return rounds, declined

    def _ask_pillow(self, place: int, shape: tuple[int, int, int]) -> tuple[int, int, int] | None:
        """Settles an orientation that lies in unusual metadata. None if Pillow refuses the file."""
        orientation = jpeg_orientation(bytes(self._files[place]))
        if not orientation:
            return None
        self._lane.summaries[place, Column.ORIENTATION] = orientation
        word = self._lane.summaries_at + 4 * (place * layout.SUMMARY_WORDS + Column.ORIENTATION)
        frame = self._survey.frames + place * layout.FRAME_BYTES
        self._decoder.device.copy(frame, word, 4, self.stream)
        return (shape[1], shape[0], 3) if orientation >= 5 else shape

    def begin(self, work: Round) -> None:
        """Queues the decoding of a round as far as samples. Does not block."""
        self._settle()
        self.guessed, self._ahead = self._ahead, False
        self._busy = True
        needed = self._whole
        if not self.guessed or self._stages is None:
            self._end_round()
            if len(work.places) < len(self._files):
                _, needed = self._lane.needs(work.places)
            sizes = scratch_sizes(len(self._files), needed, planes=True)
            self._stages = Stages(self._survey, needed, sizes)
            self._stages.decode_entropy(self._mark(work.places))
        self._stages.inverse_dct(needed)
        self._begun = work

    def _mark(self, places: list[int]) -> int:
        """The address of a byte for each file that tells whether it is one of these."""
        lane, count = self._lane, len(self._files)
        if len(places) == count:
            return 0
        lane.wanted[:count] = 0
        lane.wanted[places] = 1
        self._decoder.device.copy(self._wanted, lane.wanted_at, count, self.stream)
        return self._wanted

    def decode(self, work: Round, targets: Sequence[int]) -> None:
        """Queues the decoding of a round to `targets`, which must be valid on `stream`.

        Does not block. The pixels can be trusted only once `verdicts` has passed them.
        """
        lane, count = self._lane, len(self._files)
        if self._begun is not work:
            self.begin(work)
        assert self._stages is not None
        if len(targets) < count:
            by_place = dict(zip(work.places, targets, strict=True))
            targets = [by_place.get(place, 0) for place in range(count)]
        struct.pack_into(f"{count}Q", lane.targets, 0, *targets)
        if self._small:  # few thread blocks, which may each read across the bus
            self._stages.write_pixels(lane.targets_at)
        else:
            self._decoder.device.copy(self._targets, lane.targets_at, 8 * count, self.stream)
            self._stages.write_pixels(self._targets)
        self._end_round()

    def _settle(self) -> None:
        """Waits for a round that was given up before its verdicts."""
        if self._busy:
            self.stream.record().synchronize()
            self._busy = False

    def _end_round(self) -> None:
        stages, self._stages, self._begun = self._stages, None, None
        if stages is not None:
            stages.free()

    def verdicts(self, work: Round, written: Fence) -> dict[int, str]:
        """Why files of the round that was last decoded cannot be trusted, by their places in it.

        Blocks until `written`, which must follow that `decode` on `stream`.
        """
        written.synchronize()  # guard: verdict-wait
        self._busy = False
        found = self._lane.column(Column.VERDICT, work.places)
        return {i: layout.REASONS[v] for i, v in enumerate(found) if v} if any(found) else {}
