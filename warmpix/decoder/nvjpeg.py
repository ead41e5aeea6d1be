"""Decoding by nvJPEG, which leaves the multiprocessors free on cards with JPEG engines.

Its pixels differ from Pillow's. Files are surveyed as for our own kernels, so keys, limits and
errors are the same, and those kernels take the files that nvJPEG cannot: all but upright
baseline ones in the common samplings.
"""

from collections import defaultdict
from collections.abc import Sequence

from warmpix.decoder import libnvjpeg
from warmpix.decoder.cuda import Batch, CudaDecoder, Round
from warmpix.decoder.lane import Lane
from warmpix.decoder.layout import Column
from warmpix.decoder.limits import Limits
from warmpix.device import Fence, Transfers
from warmpix.device.packing import Part


class NvjpegDecoder(CudaDecoder):
    def __init__(self, transfers: Transfers, limits: Limits, budget: int) -> None:
        super().__init__(transfers, limits, budget)
        self.library = libnvjpeg.Library()
        self.states: defaultdict[Lane, libnvjpeg.State] = defaultdict(self.library.new_state)

    def open(self, files: Sequence[Part], digests: bool, exif: bool, eager: bool) -> Batch:
        return _NvjpegBatch(self, files, digests, exif, eager=False)

    def close(self) -> None:
        while self.states:
            self.states.popitem()[1].close()
        self.library.close()
        super().close()


class _NvjpegBatch(Batch):
    _decoder: NvjpegDecoder
    _refused: dict[int, str] | None

    def plan(self, wanted: list[int]) -> tuple[list[Round], dict[int, str]]:
        rounds, declined = super().plan(wanted)
        summaries = self._lane.summaries[: len(self._files)]
        takes = (summaries[:, Column.PLAIN] & (summaries[:, Column.ORIENTATION] == 1)).tolist()
        shared_out: list[Round] = []
        for work in rounds:
            parts = Round("cuda", [], []), Round("nvjpeg", [], [])
            for place, shape in zip(work.places, work.shapes, strict=True):
                parts[takes[place]].places.append(place)
                parts[takes[place]].shapes.append(shape)
            shared_out += [part for part in parts if part.places]
        return shared_out, declined

    def begin(self, work: Round) -> None:
        if work.decoder == "cuda":
            super().begin(work)

    def decode(self, work: Round, targets: Sequence[int]) -> None:
        """For nvJPEG's rounds, this blocks until the former users of `targets` are done."""
        self._refused = None
        if work.decoder == "cuda":
            super().decode(work, targets)
            return
        # The engines write at once, whatever is still queued on the stream they are given.
        self.stream.record().synchronize()  # guard: nvjpeg-idle
        self._refused = {}
        self._try(work, targets, 0)

    def _try(self, work: Round, targets: Sequence[int], first: int) -> None:
        """nvJPEG has one status for a batch, so a bad file is found by halving."""
        files = [self._files[place] for place in work.places]
        widths = [shape[1] for shape in work.shapes]
        mine = targets[first : first + len(files)]
        if self._decoder.states[self._lane].decode(files, mine, widths, self.stream):
            return
        if len(files) == 1 and self._refused is not None:
            self._refused[first] = "nvjpeg_refused"
            return
        for half in work.halves():
            self.stream.record().synchronize()  # the state is about to be reused
            self._try(half, targets, first)
            first += len(half.places)

    def verdicts(self, work: Round, written: Fence) -> dict[int, str]:
        if self._refused is None:
            return super().verdicts(work, written)
        written.synchronize()
        return self._refused
