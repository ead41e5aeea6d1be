"""What a batch in progress has to itself, and later batches reuse."""

from collections.abc import Sequence

import numpy as np

from warmpix.decoder import layout
from warmpix.decoder.layout import Column, Room
from warmpix.device import Device, Fence
from warmpix.device.base import address_of

MAX_FILES = 1024  # in one batch

_BYTES = 512 << 10  # pinned blocks come in powers of two
_TABLE_BYTES = [MAX_FILES * n for n in (4 * layout.DIGEST_WORDS, 4 * layout.SUMMARY_WORDS, 8, 1)]
INBOX_BYTES = _BYTES - sum(_TABLE_BYTES)


class Lane:
    """A stream, and host memory that its kernels use directly. The tables have a row for each file.

    A small batch is packed into the inbox, and so needs no staging buffer and no copy.
    """

    def __init__(self, device: Device) -> None:
        self.stream = device.new_urgent_stream()
        parts = np.split(device.host_memory(_BYTES), np.cumsum(_TABLE_BYTES))
        digests, summaries, targets, self.wanted, inbox = parts
        self.digests_at, self.summaries_at, self.targets_at, self.wanted_at, self.inbox_at = map(
            address_of, parts
        )
        self.digests, self.targets, self.inbox = digests.data, targets.data, inbox.data
        self.summaries = summaries.view(np.uint32).reshape(MAX_FILES, -1)
        self._words = summaries.data.cast("I")  # for a few, this is quicker than NumPy
        self.in_use_until: Fence | None = None  # by a survey that nobody waited for

    def column(self, column: int, places: Sequence[int]) -> list[int]:
        """Of the summaries at `places`, which rise."""
        step = layout.SUMMARY_WORDS
        values = self._words[column : (places[-1] + 1) * step : step].tolist()
        return values if len(places) == len(values) else [values[place] for place in places]

    def needs(self, places: Sequence[int]) -> tuple[int, Room]:
        """The files' cost in bytes, and their room."""
        if len(places) == 1:
            most, cost, *amounts = self.summaries[places[0]].tolist()[Column.MOST_TABLES :]
        else:
            rows = slice(len(places)) if places[-1] < len(places) else places
            cost, *amounts = self.summaries[rows].sum(axis=0).tolist()[Column.COST :]
            most = max(self.column(Column.MOST_TABLES, places))
        return cost * layout.COST_UNIT, Room(most, *amounts)

    def await_idle(self) -> None:
        if self.in_use_until is not None:
            self.in_use_until.synchronize()
            self.in_use_until = None
