"""The JPEG codec's decisions. rounds.py and launches.py have the kernels that they lead to.

The host never looks inside a file, and learns each one's size from the header pass. While the
longest kernels run, the engine chooses where the pixels go.

While all that comes is new, the Huffman decoding of all a group's files follows the header pass at
once, in scratch of a guessed size. If the guess was too small, it is done again.
"""

import operator

import numpy as np

from warmpix.codecs.budget import DecodeBudget
from warmpix.codecs.codec import AskOrientation, Codec, DecodePlan, Inspection, Rejected, Round
from warmpix.codecs.ingest import StagedFiles, UploadContext
from warmpix.codecs.jpeg import layout
from warmpix.codecs.jpeg.context import DecodeContext
from warmpix.codecs.jpeg.launches import HeaderLimits, HeaderPass, RoundPass, guess_scratch
from warmpix.codecs.jpeg.layout import BYTES, REASONS, WORD
from warmpix.codecs.jpeg.outline import SIGNATURE
from warmpix.codecs.jpeg.progressive import split
from warmpix.codecs.jpeg.rounds import JpegRounds, needs_of
from warmpix.codecs.limits import Limits
from warmpix.core.images import MODES
from warmpix.device import Device
from warmpix.device.base import Ints, runs_within
from warmpix.errors import OutOfMemoryError
from warmpix.sources.keys import Options

_RUN_OF_MISSES = 8  # after which the next files are taken to be new as well
_LARGEST_EARLY = 64 << 20  # bytes of files; keeps the sums of their amounts within 32 bits
_GUESS_STEP = 16 << 10  # bytes; so that the same guesses recur
_STATUS, _ORIENTATION, _COST = WORD["status"], WORD["orientation"], WORD["cost"]
_LATER_SCANS, _GREY = WORD["later_scans"], WORD["grey"]
_SIDES = slice(WORD["height"], WORD["width"] + 1)
_TURNED = 5  # orientations from this one on swap the sides


class JpegCodec(Codec):
    """Decodes by our kernels. `budget` bounds the scratch, and the pixels, of a round of many."""

    def __init__(
        self, device: Device, limits: Limits, budget: int, ask_orientation: AskOrientation
    ) -> None:
        self.device, self.budget, self.ask_orientation = device, budget, ask_orientation
        shared = self.device.shared_memory_limit - layout.TILE_SHARED_BYTES
        self.limits = HeaderLimits(
            pixels=min(limits.pixels, 1 << 32),
            scans=min(limits.scans, 1 << 32),
            tables=shared // BYTES["Lookup"],
            later_words=budget // 4,
        )
        self.progressive = DecodeBudget(budget, lambda: DecodeContext(device, device.new_stream()))
        self.kernels = self.device.load(layout.KERNEL_SOURCE)
        self.contexts: dict[UploadContext, DecodeContext] = {}  # each shares its key's stream
        self.recent_misses = 0  # since the last group of which half or more were hits, or no JPEGs

    def inspect(self, staged: StagedFiles, options: Options) -> Inspection:
        return JpegInspection(self, staged, options)

    def close(self) -> None:
        self.progressive.close()
        self.contexts.clear()


class JpegInspection(JpegRounds, Inspection):
    def __init__(self, codec: JpegCodec, staged: StagedFiles, options: Options) -> None:
        self._codec, self._staged, self._options = codec, staged, options
        self._count = staged.count

    def read_headers(self, may_start_early: bool) -> None:
        """Leaves a small group until `plan`, unless it is likely to be new and need not wait."""
        early = may_start_early and self._codec.recent_misses >= _RUN_OF_MISSES
        if self._staged.is_packed or (early and self._staged.can_pack_at_once):
            self._read_headers(early)

    def _read_headers(self, early: bool) -> None:
        codec, staged = self._codec, self._staged
        if not staged.is_packed:
            staged.pack()
        self.stream = staged.context.stream
        if (context := codec.contexts.get(staged.context)) is None:
            context = codec.contexts[staged.context] = DecodeContext(codec.device, self.stream)
        headers = HeaderPass(codec.device, codec.kernels, staged)
        self._context, self._headers = context, headers
        self._wanted, self._targets = headers.wanted, headers.targets
        try:
            headers.launch(context, self._options, codec.limits)
        finally:
            staged.mark()
        if early and staged.table_at <= _LARGEST_EARLY:
            self._start_early(headers, context)

    def _start_early(self, headers: HeaderPass, context: DecodeContext) -> None:
        codec, size = self._codec, (self._staged.table_at + _GUESS_STEP - 1) & -_GUESS_STEP
        guess = guess_scratch(self._count, size, headers.subseq_bytes, codec.budget)
        if guess is None or guess.counts.most_tables > codec.limits.tables:
            return
        try:
            with codec.device.translating:
                self._pass = RoundPass(headers, context, *guess)
        except OutOfMemoryError:  # rounds of known size may yet fit
            return
        self._pass.decode_entropy(0)

    def _await_headers(self) -> DecodeContext:
        self._staged.context.await_idle()
        assert self._context is not None
        return self._context

    def plan(self, wanted: Ints) -> DecodePlan:
        codec = self._codec
        codec.recent_misses = (codec.recent_misses + len(wanted)) * (2 * len(wanted) > self._count)
        if self._headers is None:
            files = self._staged.host_bytes
            if all(files[place][: len(SIGNATURE)] != SIGNATURE for place in wanted):
                codec.recent_misses = 0
                return DecodePlan([], dict.fromkeys(wanted.tolist(), "not_jpeg"))
            self._read_headers(early=not codec.needs_host_bytes)
        if not len(wanted):
            return DecodePlan([], {})
        summaries = self._await_headers().summaries[: self._count].astype(np.int64)
        theirs = summaries if len(wanted) == self._count else summaries.take(wanted, 0)
        work = Round("cuda", wanted, theirs[:, _SIDES].copy(), theirs[:, _GREY] * MODES.index("L"))
        rejected: Rejected = {}
        if np.count_nonzero(theirs[:, _STATUS]) or 0 in theirs[:, _ORIENTATION].tolist():
            unusual = (theirs[:, _STATUS] != 0) | (theirs[:, _ORIENTATION] == 0)
            work, rejected = self._sort_out_unusual(work, unusual.nonzero()[0], summaries)
            if 2 * operator.countOf(rejected.values(), "not_jpeg") > self._count:
                codec.recent_misses = 0  # an early start would take scratch for nothing
        if not np.count_nonzero(later := summaries[:, _LATER_SCANS]):
            return DecodePlan(self._sequential_rounds(work, summaries, summaries), rejected)
        slow = later[work.places] != 0
        rounds = self._sequential_rounds(
            work.part((~slow).nonzero()[0]), summaries, summaries[later == 0]
        )
        self._await_given_up()  # orientations, which another stream is about to read
        assert self._headers is not None
        return DecodePlan(
            rounds,
            rejected,
            split(codec.progressive, self._headers, summaries, work.part(slow.nonzero()[0])),
        )

    def _sequential_rounds(self, work: Round, summaries: Ints, sequential: Ints) -> list[Round]:
        """Cuts `work` into rounds. `sequential` sums up all sequential files, wanted or not."""
        if not len(work.places):
            return []
        cost, self._whole = needs_of(sequential)
        if cost > self._codec.budget and self._count > 1:
            costs = summaries[work.places, _COST] * layout.COST_UNIT
            return list(map(work.part, runs_within(costs, self._codec.budget)))
        self._early = bool(self._pass and all(map(operator.le, self._whole, self._pass.counts)))
        return [work]

    def _sort_out_unusual(
        self, work: Round, unusual: Ints, summaries: Ints
    ) -> tuple[Round, Rejected]:
        """Takes out what the header pass rejected, and has Pillow read unusual metadata."""
        rejected = {}
        for at, place in zip(unusual.tolist(), work.places[unusual].tolist(), strict=True):
            if status := summaries[place, _STATUS]:
                rejected[place] = REASONS[status]
            elif orientation := self._ask_orientation(place):
                self._set_orientation(place, orientation)
                work.sides[at] = work.sides[at, :: -1 if orientation >= _TURNED else 1]
            else:
                rejected[place] = "odd_header"
        return work.part(np.isin(work.places, list(rejected), invert=True).nonzero()[0]), rejected

    def _ask_orientation(self, place: int) -> int:
        """Asks Pillow for the orientation. 0 if it refuses, or if a path's bytes have changed."""
        data = self._staged.bytes_of(place)
        return 0 if data is None else self._codec.ask_orientation(data)

    def _set_orientation(self, place: int, orientation: int) -> None:
        context, headers = self._await_headers(), self._headers
        assert headers is not None
        context.summaries[place, _ORIENTATION] = orientation
        word = context.summaries_at + place * layout.SUMMARY.itemsize + 4 * _ORIENTATION
        self._codec.device.copy(
            headers.frames + place * layout.FRAME.itemsize, word, 4, self.stream
        )
        self._busy = True

    def close(self) -> None:
        try:
            self._await_given_up()
        finally:
            self._end_round()
