"""Carries a batch's files from a worker to the loader, in one segment."""

import itertools
import os

from torch.utils.data import get_worker_info

from warmpix.core.segments import Segment
from warmpix.sources.files import files_between
from warmpix.sources.table import Unchanging

_MOST_KEPT = 8  # for a program that holds many batches
_kept: dict[int, list[Segment]] = {}  # by process, so that a fork leaves its parent's alone


def segment_of(parts: list[bytes]) -> Segment:
    """Copies parts into shared memory. A worker reuses a segment that the loader is done with,
    since new pages cost several times the copy."""
    kept = _kept.setdefault(os.getpid(), []) if get_worker_info() else []
    free = next((one for one in kept if not one.is_lent), None)
    segment = free or Segment.new("batch")
    if not free:
        kept[:] = *kept[1 - _MOST_KEPT :], segment
    segment.write(parts)
    os.ftruncate(segment.descriptor, max(sum(map(len, parts)), 1))  # or it could not be mapped
    return segment.lend()


class BatchSegment:
    """A batch's files, which a worker writes once and the loader maps without a copy."""

    def __init__(self, files: list[bytes]) -> None:
        self._segment = segment_of(files)
        self._bounds = list(itertools.accumulate(map(len, files), initial=0))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def files(self) -> Unchanging:
        return Unchanging(files_between(self._segment.map(read_only=True).data, self._bounds))
