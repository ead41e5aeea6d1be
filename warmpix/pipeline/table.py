"""The op table: for each of some images, the ops that make an output of it.

A frontend adds an op to many rows at once, in the order in which they are to be carried out. Lists
may differ from row to row. The table follows each row's size and mode, for later draws to use.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmpix.core.images import MODE, SIDES
from warmpix.device.base import Ints
from warmpix.errors import SourceError, TooLargeError
from warmpix.ops.convert import Conversion
from warmpix.ops.op import Floats, PixelOp, Records
from warmpix.ops.pack import PIECE
from warmpix.ops.resize.spec import ResizeSpec
from warmpix.ops.resize.views import TORCH_VALUES, Views, oversized, plan, set_regions


class PixelOps(NamedTuple):
    """One op for each of `rows`. Each argument is an array, or the same for all."""

    rows: Ints
    op: PixelOp
    values: tuple[Any, ...]
    sides: Ints  # of the sources
    size: Ints  # of the results
    modes: tuple[Ints, Ints]  # of the sources and of the results
    variant: Any
    fill: Any
    inputs: Ints | None


class Resizes(NamedTuple):
    """A view for each of `rows`."""

    rows: Ints
    views: Views


class Erasures(NamedTuple):
    """Boxes of finished outputs, which all have one conversion. `rows` has each box's."""

    rows: Ints
    boxes: Records
    values: Callable[[str, int], NDArray[Any]]  # what they may hold, for a dtype and a depth


Entry: TypeAlias = PixelOps | Resizes


class OpTable:
    """`rows` in its methods are in rising order, and not empty.

    A row that cannot be made is in `failures`, and goes on as one pixel. An output is made of each
    row that is given to `store`, which must be none of those.
    """

    def __init__(self, images: Ints, max_pixels: int) -> None:
        self.images, self.rows = images, np.arange(len(images))
        self._latest = images.copy()
        self.sides, self.modes = self._latest[:, SIDES], self._latest[:, MODE]  # after all so far
        self.longest = int(self.sides.max())  # of any image on the way
        self._max_pixels = max_pixels
        self.entries: list[Entry] = []
        self.erasures: list[Erasures] = []
        self.failures: dict[int, SourceError] = {}
        self.outputs = np.zeros(len(images), PIECE)  # without a cell where it is the image itself
        self.conversions: dict[Conversion, int] = {}  # with their numbers
        self.is_stored_plainly = False  # all rows, by one conversion, and none padded or cut up

    def add(
        self,
        rows: Ints,
        op: PixelOp,
        *values: Any,
        size: Any = None,
        mode: Any = None,
        variant: Any = 0,
        fill: Any = 0,
        inputs: Ints | None = None,
    ) -> None:
        """Adds a pixel op. `size` and `mode` are those of its results, if they are others.

        `inputs` has two addresses for each row, of what else the op reads, or zeros. They must be
        valid on the stream as the sources are, so they cannot be this table's outputs.
        """
        before = after = self.modes[rows]
        if mode is not None:
            self.modes[rows] = mode
            after = self.modes[rows]
        sides = results = self.sides.take(rows, 0)
        if size is not None:
            self.sides[rows] = size
            results = self.sides.take(rows, 0)
            self.longest = max(self.longest, longest := int(results.max()))
            if longest > math.isqrt(self._max_pixels):
                for at in (results.prod(axis=1, dtype=float) > self._max_pixels).nonzero()[0]:
                    height, width = results[at].tolist()
                    self.fail(rows[at], TooLargeError.of_transform(height, width, self._max_pixels))
        entry = PixelOps(rows, op, values, sides, results, (before, after), variant, fill, inputs)
        self.entries.append(entry)

    def resize(
        self,
        rows: Ints,
        spec: ResizeSpec,
        boxes: Ints | None = None,
        sizes: Ints | None = None,
        filters: Ints | None = None,
        regions: Floats | None = None,
        of_values: bool = False,
    ) -> None:
        """Adds a resize. `sizes` and `filters`, one for each row, take the place of the spec's.

        `regions` are (top, left, bottom, right) within the images, as the `box` of Pillow's
        `resize`. They go only with Pillow's arithmetic.

        With `of_values`, the rows are converted first, and then resized as torch resizes float32.
        Neither box nor crop may pad, and only `store` may follow: without cells, and by a
        conversion to float32 that keeps the channels as they are.
        """
        which = slice(None) if len(rows) == len(self.rows) else rows
        views, longest = plan(self._latest[which], spec, boxes, sizes)
        if filters is not None:
            views["filter"] = filters
        if of_values:
            views["arithmetic"] = TORCH_VALUES
        if regions is not None:
            set_regions(views, regions)
        self.sides[which], self.longest = views["axes"]["window"], max(self.longest, longest)
        for at, error in oversized(views, longest, self._max_pixels).items():
            self.fail(rows[at], error)
        self.entries.append(Resizes(rows, views))

    def fail(self, row: int, error: SourceError) -> None:
        """Refuses a row. Its first error stands."""
        self.failures.setdefault(int(row), error)
        self.sides[row] = 1

    def kept(self) -> Ints:
        """Lists the rows that have not failed."""
        return np.delete(self.rows, list(self.failures)) if self.failures else self.rows

    def results(self) -> Ints:
        """Describes each row's image after the ops so far, but with the address of its source."""
        return self._latest.copy()

    def store(self, rows: Ints, targets: Any, conversion: Conversion, **cells: Any) -> None:
        """Ends the rows' lists by writing them there. `cells` are a piece's, to pad or cut them."""
        is_all = len(rows) == len(self.rows)
        which, self.is_stored_plainly = slice(None) if is_all else rows, is_all and not cells
        number = self.conversions.setdefault(conversion, len(self.conversions))
        for name, value in ("target", targets), ("conversion", number), *cells.items():
            self.outputs[name][which] = value

    def forget_stores(self) -> None:
        """Lets other rows be stored, for another run."""
        self.outputs["target"], self.is_stored_plainly = 0, False
