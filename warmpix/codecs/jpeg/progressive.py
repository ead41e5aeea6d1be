"""The progressive files of a group, on a stream of their own so that the others need not wait.

An index pass lasts as long as its longest scan and leaves the GPU nearly idle, so several overlap.
"""

import numpy as np

from warmpix.codecs.budget import FULL_DECODES, DecodeBudget
from warmpix.codecs.codec import DecodePlan, Round, SlowDecoding
from warmpix.codecs.jpeg import layout
from warmpix.codecs.jpeg.context import DecodeContext
from warmpix.codecs.jpeg.launches import HeaderPass, IndexPass
from warmpix.codecs.jpeg.layout import BYTES, WORD
from warmpix.codecs.jpeg.rounds import JpegRounds
from warmpix.device.base import Ints, runs_within
from warmpix.device.flags import await_flag
from warmpix.errors import OutOfMemoryError

_LONGEST_SLEEP = 1.0  # seconds; a GPU that has failed sets no flag
_BRIEF_BYTES = 1 << 20  # of the longest file; a tenth of a second at most


def split(
    budget: DecodeBudget[DecodeContext], headers: HeaderPass, summaries: Ints, work: Round
) -> list["ProgressiveDecode"]:
    """Splits a round into parts. The longest files go first, so the other parts end early.

    Each part is one round, too: a file counts for a share of its round's cost at least. The
    first part, which ends last, counts for the group's upload as well.
    """
    theirs = summaries[work.places]
    own = 4 * theirs[:, WORD["later_words"]] + BYTES["LaterScan"] * theirs[:, WORD["later_scans"]]
    sizes = np.maximum(own, theirs[:, WORD["cost"]] * (layout.COST_UNIT // FULL_DECODES))
    lengths = np.array(headers.staged.files.sizes)[work.places]
    order = (-lengths).argsort()
    decodes: list[ProgressiveDecode] = []
    for part in runs_within(sizes[order], budget.share):
        which = np.sort(order[part])
        needed = int(own[which].sum()) + (0 if decodes else headers.staged.size)
        size = max(needed, int(sizes[which].sum()))
        decodes.append(ProgressiveDecode(budget, headers, work.part(which), theirs[which], size))
        decodes[-1].brief = bool(lengths[order[part.start]] <= _BRIEF_BYTES)
    return decodes


class ProgressiveDecode(JpegRounds, SlowDecoding):
    """Decodes progressive files after their header pass, whose scratch it keeps until `close`."""

    progressive = True
    _headers: HeaderPass
    _index: IndexPass | None = None

    def __init__(
        self,
        shared: DecodeBudget[DecodeContext],
        headers: HeaderPass,
        work: Round,
        summaries: Ints,
        size: int,
    ) -> None:
        self._shared, self._headers, self._size = shared, headers, size
        self._work, self._summaries, self.places = work, summaries, work.places
        headers.staged.share()

    def start(self, timeout: float) -> bool:
        context = self._context = self._shared.take(self._size, timeout)
        if context is None:
            return False
        self.stream = context.stream
        context.summaries[self.places] = self._summaries
        try:
            with self._headers.device.translating:
                self._index = IndexPass(self._headers, context, self.places, self._summaries)
        except OutOfMemoryError:
            return True
        self._wanted, self._targets, self._busy = self._index.wanted, self._index.targets, True
        self._index.launch()
        return True

    def plan(self) -> DecodePlan:
        if self._index is None:
            return DecodePlan([], dict.fromkeys(self.places.tolist(), "out_of_memory"))
        await_flag(self._index.ending, _LONGEST_SLEEP)
        self.stream.record().synchronize()
        self._busy = False
        return DecodePlan([self._work], {})

    def close(self) -> None:
        context, self._context = self._context, None
        try:
            self._await_given_up()
        finally:
            try:
                self._end_round()
                if self._index is not None:
                    self._index.scratch.free()
                self._headers.staged.free()
            finally:
                if context is not None:
                    self._shared.give_back(self._size, context)
