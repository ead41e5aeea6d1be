"""What an op table costs, in pixels read, and the limit on that, `max_work`.

A large photo is no excess. So an item's first 64 reads for each pixel of its source count a 64th
each, and only further reads count in full. Each of a batch's items has an equal share of the limit,
so whether one is refused depends neither on the others nor on the order in which they are decoded.
"""

import math
from typing import NamedTuple

import numpy as np

from warmpix.core.images import SIDES
from warmpix.errors import TooMuchWorkError
from warmpix.ops.op import Floats
from warmpix.ops.resize import views
from warmpix.pipeline.table import OpTable, Resizes

_OP_READS = 4  # for each pixel of an op's result, besides its taps
_ORDINARY = 64
_SLIGHT = 1 / 256  # of the limit


class Cost(NamedTuple):
    """For each row: the pixels that its ops read, and those of its source."""

    reads: Floats
    pixels: Floats

    @property
    def work(self) -> Floats:
        beyond: Floats = self.reads - (_ORDINARY - 1) * self.pixels
        return np.asarray(np.maximum(self.reads / _ORDINARY, beyond))


def cost_of(table: OpTable, earlier: Cost | None = None) -> Cost:
    """Adds up the table's ops, and those `earlier` ones that made its images."""
    count, sides = len(table.rows), table.images[:, SIDES]
    reads, pixels = earlier or (np.zeros(count), sides[:, 0] * sides[:, 1])
    for entry in table.entries:
        if isinstance(entry, Resizes):
            more = views.reads_of(entry.views)
        else:
            taps = entry.op.taps(*entry.values) if entry.op.taps else 0
            more = entry.size.prod(axis=1, dtype=float) * (_OP_READS + taps)
        reads = reads + np.bincount(entry.rows, more, count)
    for rows, boxes, _ in table.erasures:
        reads = reads + np.bincount(rows, _OP_READS * boxes["size"].prod(axis=1), count)
    return Cost(reads, pixels)


def _most_reads(table: OpTable) -> float:
    """Bounds any row's reads, without a look at the rows. A row's boxes add up to less than twice
    its image."""
    each_op = _OP_READS * float(table.longest) ** 2
    reads = 2 * each_op * len(table.erasures)
    for entry in table.entries:
        if isinstance(entry, Resizes):
            reads += views.most_reads(table.longest)
        else:
            reads += math.inf if entry.op.taps else each_op
    return reads


class WorkLimit:
    """Judges the items of a batch of `count`."""

    def __init__(self, max_work: int, count: int) -> None:
        self._max_work, self._count = max_work, count
        self._share = max_work / max(count, 1)

    def is_slight(self, cost: Cost) -> bool:
        """Tells whether little is lost if a whole batch of such items is refused after this."""
        return bool(cost.work.mean() <= _SLIGHT * self._share)

    def refuse(self, table: OpTable, earlier: Cost | None = None) -> None:
        """Fails the rows that pass their share."""
        if _most_reads(table) + (earlier.reads.max() if earlier else 0) <= self._share:
            return
        work = cost_of(table, earlier).work
        for row in (work > self._share).nonzero()[0].tolist():
            reason = (
                f"transforming it takes {work[row]:,.0f} of work, and each of {self._count:,} "
                f"item(s) may take {self._share:,.0f}; max_work is {self._max_work:,}. "
                "Use fewer or smaller steps, or a smaller batch"
            )
            table.fail(row, TooMuchWorkError(reason))
