"""The task that cuts images into the tiles of a Tiling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from warmpix.api.outputs import open_output
from warmpix.api.results import Result
from warmpix.core.images import ADDRESS, IMAGE_WORDS, SIDES, bytes_of
from warmpix.device import Scratch
from warmpix.device.base import Ints, aligned, runs_within
from warmpix.engine.resolution import Chunk, Task
from warmpix.engine.runtime import Runtime
from warmpix.frontends.tiling import TileLayout, Tiling
from warmpix.frontends.transform import Transform
from warmpix.ops.convert import UNCHANGED
from warmpix.ops.geometry import crop
from warmpix.pipeline.table import OpTable
from warmpix.sources.keys import Options

_SCRATCH_FOR_A_PIXEL = 10  # of a canvas: its bytes, an earlier size's, and a word between passes


class Tiled(NamedTuple):
    """What a TileTask has made. The fields after `layout` are as a Batch's."""

    layout: TileLayout
    indices: range
    results: list[Result]
    decoded_by: Callable[[str], bool]


class TileTask(Task[Tiled]):
    """Writes RGB images' tiles into the tensor that `out` gives for a shape, valid on `stream`.
    It leaves the padding as it is. `transform` resizes to one tile, and converts.

    The tensor's shape depends on all the images' sizes, so they stay referenced until it is known.
    """

    def __init__(
        self,
        sources: list[Any],
        options: Options,
        tiling: Tiling,
        lengths: list[int],
        transform: Transform,
        out: object,
        stream: object,
    ) -> None:
        super().__init__(sources, options, stream)
        self._tiling, self._lengths, self._transform, self._out = tiling, lengths, transform, out
        self._images = np.zeros((len(sources), IMAGE_WORDS), np.int64)
        self._slots: list[Ints] = []

    def adopt_stream(self, runtime: Runtime) -> None:
        self.stream = runtime.stream_for_work(self.stream)

    def take(self, chunk: Chunk) -> None:
        self._slots.append(chunk.slots)
        chunk.keep()
        chunk.order_reads(self.stream)
        self._images[chunk.rows] = chunk.layouts[:, :IMAGE_WORDS]

    def finish(self) -> Tiled:
        outcomes, runtime = self.outcomes, self.runtime
        outcomes.check(skip=False)
        layout = TileLayout(self._tiling, self._images[:, SIDES].copy(), self._lengths)
        needs = _SCRATCH_FOR_A_PIXEL * layout.grids.canvases.prod(axis=1)
        memory = open_output(self._out, runtime.device, self.stream, layout.shape, self._transform)
        with memory as out:
            for run in runs_within(needs, runtime.settings.scratch_budget):
                self._write(layout, np.arange(run.start, run.stop), out.address)
        return Tiled(layout, range(len(self.sources)), outcomes.results(), outcomes.decoded_by)

    def _write(self, layout: TileLayout, which: Ints, address: int) -> None:
        """Resizes these images into scratch, and cuts them up from there."""
        table = OpTable(self._images[which], self.runtime.settings.max_pixels)
        for sizes in layout.grids.sizes[1:]:
            if len(rows := (sizes[which] != table.sides).any(axis=1).nonzero()[0]):
                table.resize(rows, self._transform, sizes=sizes[which[rows]])
        self._check(table, which)
        resized = table.results()
        spans = aligned(bytes_of(resized))
        with Scratch(self.runtime.device, [int(spans.sum())], self.stream) as (start,):
            resized[:, ADDRESS] = start + spans.cumsum() - spans
            table.store(table.rows, resized[:, ADDRESS], UNCHANGED)
            self._run(table, which)
            self._cut(layout, which, resized, address)

    def _cut(self, layout: TileLayout, which: Ints, resized: Ints, address: int) -> None:
        """Runs a table with a row for each image's tiles, and after those one for each overview."""
        grids, side, conversion = layout.grids, self._tiling.side, self._transform.conversion(3)
        tile_bytes, has_overview = 3 * side**2 * conversion.values.itemsize, grids.has_overview
        wholes = self._images[which] if self._tiling.leads_with_source else resized
        images = np.concatenate([resized, wholes[has_overview[which]]])
        owners = np.append(which, which[has_overview[which]])
        table = OpTable(images, self.runtime.settings.max_pixels)
        cut, overviews = np.split(table.rows, [len(which)])
        if len(rows := (grids.canvases[which] != resized[:, SIDES]).any(axis=1).nonzero()[0]):
            table.add(rows, crop, *-grids.corners[which[rows]].T, size=grids.canvases[which[rows]])
        targets = address + layout.starts[which] * tile_bytes
        table.store(cut, targets, conversion, cell=side, cells=layout.cells[which])
        if len(overviews):
            table.resize(overviews, self._transform)
            targets = address + layout.overviews[owners[overviews]] * tile_bytes
            table.store(overviews, targets, conversion)
        self._run(table, owners)

    def _run(self, table: OpTable, owners: Ints) -> None:
        self._check(table, owners)
        self.runtime.executor.run(table, self.stream)
        self._check(table, owners)

    def _check(self, table: OpTable, owners: Ints) -> None:
        """Raises for the first row that the table has refused. `owners` has each row's source."""
        for row, error in table.failures.items():
            self.outcomes.fail(owners.item(row), error)
        self.outcomes.check(skip=False)

    def close(self) -> None:
        if self._slots:
            slots, self._slots = self._slots, []
            read = self.stream.record()
            for some in slots:
                self.runtime.cache.release(some, (read,))
