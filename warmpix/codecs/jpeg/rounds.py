"""A group's rounds on one stream, once its headers have been read."""

import numpy as np

from warmpix.codecs.codec import Decoding, Rejected, Round
from warmpix.codecs.jpeg import layout
from warmpix.codecs.jpeg.context import DecodeContext
from warmpix.codecs.jpeg.launches import HeaderPass, RoundPass, scratch_sizes
from warmpix.codecs.jpeg.layout import REASONS, WORD, ScratchCounts
from warmpix.device import Fence
from warmpix.device.base import Ints


def needs_of(summaries: Ints) -> tuple[int, ScratchCounts]:
    """The files' cost in bytes, and their counts."""
    if len(summaries) == 1:
        most, cost, *amounts = summaries[0].tolist()[WORD["most_tables"] :]
    else:
        cost, *amounts = np.einsum("ij->j", summaries).tolist()[WORD["cost"] :]
        most = int(summaries[:, WORD["most_tables"]].max())
    return cost * layout.COST_UNIT, ScratchCounts(most, *amounts)


class JpegRounds(Decoding):
    """Runs rounds. The context's summaries must be the header pass's before one begins."""

    progressive = False
    _context: DecodeContext | None = None
    _headers: HeaderPass | None = None
    _wanted: int  # on the device, as `_targets` is: a copy of the context's table
    _targets: int
    _pass: RoundPass | None = None
    _whole: ScratchCounts  # what all the sequential files need
    _early = False  # `_pass` was started on all of those, and has room for them
    _busy = False  # a round's kernels may still use the context's memory

    def begin(self, work: Round) -> None:
        context, headers = self._context, self._headers
        assert context is not None
        assert headers is not None
        self._await_given_up()
        self.guessed, self._early, self._busy = self._early, False, True
        if self.guessed and self._pass is not None:
            self._pass.inverse_dct(self._whole, False)
            return
        self._end_round()
        if len(work.places) == headers.count and not self.progressive:
            needed, wanted = self._whole, 0
        else:
            needed, wanted = (
                needs_of(context.summaries[work.places].astype(np.int64))[1],
                self._wanted,
            )
            context.wanted[: headers.count] = 0
            context.wanted[work.places] = 1
            headers.device.copy(wanted, context.wanted_at, headers.count, self.stream)
        self._pass = RoundPass(headers, context, needed, scratch_sizes(headers.count, needed))
        self._pass.decode_entropy(wanted)
        self._pass.inverse_dct(needed, self.progressive)

    def decode(self, work: Round, targets: Ints) -> None:
        context, headers = self._context, self._headers
        assert context is not None
        assert headers is not None
        assert self._pass is not None
        if len(targets) < headers.count:
            context.targets[: headers.count] = 0
        context.targets[work.places] = targets
        if headers.staged.small:  # few thread blocks, which may each read across the bus
            self._pass.write_pixels(context.targets_at)
        else:
            headers.device.copy(self._targets, context.targets_at, 8 * headers.count, self.stream)
            self._pass.write_pixels(self._targets)
        self._end_round()

    def rejections(self, work: Round, written: Fence) -> Rejected:
        assert self._context is not None
        written.synchronize()  # guard: status-wait
        self._busy = False
        found = self._context.summaries[:, WORD["status"]][work.places]
        return {int(work.places[at]): REASONS[found[at]] for at in found.nonzero()[0]}

    def _await_given_up(self) -> None:
        """Waits for work that no status has followed."""
        if self._busy:
            self.stream.record().synchronize()
            self._busy = False

    def _end_round(self) -> None:
        ended, self._pass = self._pass, None
        if ended is not None:
            ended.free()
