"""The PNG codec's decisions. launches.py has the kernels that they lead to.

It looks at the files that the JPEG codec found not to be JPEGs. Inflating takes a thread block some
milliseconds, so all its files are slow ones: they run on streams of their own, several groups' at
once, and the JPEGs beside them do not wait.
"""

import threading
from collections.abc import Mapping

import numpy as np

from warmpix.codecs.budget import FULL_DECODES, DecodeBudget
from warmpix.codecs.codec import DecodePlan, Rejected, Round, SlowDecoding
from warmpix.codecs.ingest import StagedFiles, UploadContext
from warmpix.codecs.limits import Limits
from warmpix.codecs.pillow.worker import ALPHA_DROPPED, HIGH_BYTE_ONLY
from warmpix.codecs.png import layout
from warmpix.codecs.png.context import PngContext
from warmpix.codecs.png.launches import DecodePass, pixels_of, read_frames, scratch_sizes
from warmpix.codecs.png.layout import REASONS, WORD
from warmpix.core.images import CHANNELS, CUDA_HIGH_BYTE
from warmpix.device import Device, Fence
from warmpix.device.base import Ints, Kernel, aligned, runs_within
from warmpix.device.flags import await_flag
from warmpix.errors import OutOfMemoryError
from warmpix.sources.keys import Options

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_LONGEST_SLEEP = 1.0  # seconds; a GPU that has failed sets no flag
_BRIEF_BYTES = 12 << 20  # inflated, of the largest file; some tens of milliseconds
_SIDES = slice(WORD["height"], WORD["width"] + 1)
_TURNED = 5  # orientations from this one on swap the sides


def _reasons(places: Ints, statuses: Ints) -> Rejected:
    return {int(places[at]): REASONS[statuses[at]] for at in statuses.nonzero()[0]}


class PngCodec:
    """Decodes by our kernels. `budget` bounds the scratch of all its decodes in progress."""

    def __init__(self, device: Device, limits: Limits, budget: int) -> None:
        self.device, self._max_pixels = device, min(limits.pixels, 1 << 32)
        self.budget = DecodeBudget(budget, lambda: PngContext(device, device.new_stream()))
        self.header_kernels = device.load(layout.HEADER_SOURCE)
        self.kernels: Mapping[str, Kernel] = {}  # the others, which are compiled at first need
        self._compiling = threading.Lock()
        # Each has a stream of its own, as its key's may be busy with JPEGs that started early.
        self._contexts: dict[UploadContext, PngContext] = {}

    def compile(self) -> None:
        """Loads `kernels`, unless that has been done. Blocks, for long if they are not cached."""
        with self._compiling:
            self.kernels = self.kernels or self.device.load(layout.DECODE_SOURCE)

    def take_over(self, staged: StagedFiles, options: Options, rejected: Rejected) -> DecodePlan:
        """Plans the files that the JPEG codec has rejected. PNGs become slow decodes, or get
        reasons of their own, and the others stay as they are. Blocks while chunks are read."""
        others = [place for place, reason in rejected.items() if reason == "not_jpeg"]
        if staged.small:
            others = [at for at in others if staged.host_bytes[at][: len(SIGNATURE)] == SIGNATURE]
        if not others:
            return DecodePlan([], rejected)
        if not staged.is_packed:
            staged.pack()
        if (context := self._contexts.get(staged.context)) is None:
            context = PngContext(self.device, self.device.new_urgent_stream())
            self._contexts[staged.context] = context
        places = np.sort(others)
        upload, frames = read_frames(
            self.header_kernels, context, staged, places, options, self._max_pixels
        )
        statuses = frames[:, WORD["status"]]
        rejected = rejected | _reasons(places, statuses * (statuses != layout.NOT_PNG))
        places, frames = places[statuses == 0], frames[statuses == 0]
        for place in places.tolist():
            del rejected[place]
        # A part's pixels may lie in scratch too, but only one part's at a time.
        pixel_bytes = pixels_of(frames) * CHANNELS[frames[:, WORD["mode"]]]
        sizes = np.maximum(aligned(scratch_sizes(frames)).sum(0), pixel_bytes // FULL_DECODES)
        decodes: list[SlowDecoding] = []
        for part in runs_within(sizes, self.budget.share):
            size = int(sizes[part].sum()) + (0 if decodes else staged.size)
            decodes.append(
                PngDecode(self, staged, options, upload, places[part], frames[part], size)
            )
        return DecodePlan([], rejected, decodes)

    def close(self) -> None:
        self.budget.close()
        self._contexts.clear()


class PngDecode(SlowDecoding):
    """Inflates and unfilters some files of a group, whose upload it keeps until `close`. Its rounds
    then write the pixels of those that have passed every check."""

    _context: PngContext | None = None
    _pass: DecodePass | None = None
    _busy = False  # queued work may still use the context's memory

    def __init__(
        self,
        codec: PngCodec,
        staged: StagedFiles,
        options: Options,
        upload: int,
        places: Ints,
        frames: Ints,
        size: int,
    ) -> None:
        self._codec, self._staged, self._options, self._upload = codec, staged, options, upload
        self.places, self._frames, self._size = places, frames, size
        self.brief = bool(frames[:, WORD["raw_bytes"]].max() <= _BRIEF_BYTES)
        staged.share()

    def start(self, timeout: float) -> bool:
        codec = self._codec
        if not (codec.kernels or timeout):
            return False  # the caller has other files to see to, so another thread is to compile
        context = self._context = codec.budget.take(self._size, timeout)
        if context is None:
            return False
        self.stream = context.stream
        try:
            with codec.device.translating:
                codec.compile()
                self._pass = DecodePass(
                    codec.device, codec.kernels, context, self._upload, self._frames
                )
        except OutOfMemoryError:
            return True
        self._busy = True
        self._pass.inflate()
        return True

    def plan(self) -> DecodePlan:
        if self._pass is None:
            return DecodePlan([], dict.fromkeys(self.places.tolist(), "out_of_memory"))
        # Nothing is queued behind a long kernel: see device/flags.py.
        self._await_kernel()
        self._busy = True
        self._pass.unfilter()
        self._await_kernel()
        frames, statuses = self._frames, self._statuses()
        turned = frames[:, WORD["orientation"], None] >= _TURNED
        sides = np.where(turned, frames[:, _SIDES][:, ::-1], frames[:, _SIDES])
        rounds = []
        for drops_low_byte, decoder in enumerate(("cuda", CUDA_HIGH_BYTE)):
            which = (statuses == 0) & (frames[:, WORD["drops_low_byte"]] == drops_low_byte)
            if which.any():
                modes = frames[which, WORD["mode"]]
                rounds.append(Round(decoder, self.places[which], sides[which], modes))
        return DecodePlan(rounds, _reasons(self.places, statuses))

    def begin(self, work: Round) -> None:
        self._await_idle()  # a round that was given up

    def decode(self, work: Round, targets: Ints) -> None:
        assert self._pass is not None
        self._busy = True
        self._pass.expand(self.places.searchsorted(work.places), targets, self._options)

    def rejections(self, work: Round, written: Fence) -> Rejected:
        written.synchronize()
        self._busy = False
        return _reasons(work.places, self._statuses()[self.places.searchsorted(work.places)])

    def losses(self, places: Ints) -> list[str]:
        theirs = self._frames[self.places.searchsorted(places)]
        alpha, low_byte = theirs[:, [WORD["drops_alpha"], WORD["drops_low_byte"]]].sum(0).tolist()
        return [ALPHA_DROPPED] * alpha + [HIGH_BYTE_ONLY] * low_byte

    def _statuses(self) -> Ints:
        assert self._context is not None
        return self._context.statuses[: len(self.places)].astype(np.int64)

    def _await_kernel(self) -> None:
        assert self._context is not None
        await_flag(self._context.flag, _LONGEST_SLEEP)
        self._await_idle()

    def _await_idle(self) -> None:
        if self._busy:
            self.stream.record().synchronize()
            self._busy = False

    def close(self) -> None:
        context, self._context = self._context, None
        try:
            self._await_idle()
        finally:
            try:
                if self._pass is not None:
                    self._pass.free()
                self._staged.free()
            finally:
                if context is not None:
                    self._codec.budget.give_back(self._size, context)
