"""The transform on the GPU: one upload and three launches, whatever the batch holds."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmpix.device import Program, Scratch, Stream, Transfers
from warmpix.transform import table
from warmpix.transform.items import Ints
from warmpix.transform.plan import Plan
from warmpix.transform.spec import Transform

PROGRAM = Program(Path(__file__).parent / "kernels", ("weights.cu", "passes.cu"))

Shape: TypeAlias = tuple[int, int, int]

_REMEMBERED_TRANSFORMS = 4
_REMEMBERED_SHAPES = 1 << 15  # for each, at about 400 bytes


class CudaResampler:
    """Planning a batch takes longer than its kernels. So the rows of whole images are kept."""

    def __init__(self, transfers: Transfers, scratch_budget: int) -> None:
        self._transfers = transfers
        self._budget = scratch_budget
        self._memos = functools.lru_cache(_REMEMBERED_TRANSFORMS)(lambda *geometry: {})
        self.kernels = transfers.device.load(PROGRAM)

    def _memo(self, spec: Transform) -> dict[Shape, bytes]:
        return self._memos(spec.resize, spec.crop, spec.filter)

    def run(
        self,
        plan: Plan,
        spec: Transform,
        sources: Ints,
        targets: Ints,
        stream: Stream,
        remember: bool = False,
    ) -> None:
        """Queues the work on `stream`, where sources and targets must be valid. Does not block.

        `remember` is for a plan that follows from `spec` and the images' shapes alone.
        """
        rows = table.rows_of(plan, spec.filter)
        if remember and len(rows) <= _REMEMBERED_SHAPES:
            memo = self._memo(spec)
            if len(memo) + len(rows) > _REMEMBERED_SHAPES:
                memo.clear()
            shapes = [(height, width, 3) for height, width in plan.image.tolist()]
            memo.update(zip(shapes, rows.view(f"V{8 * table.WORDS}")[:, 0].tolist(), strict=True))
        self._fill_in(rows, plan.flip, spec, sources, targets, stream)

    def rerun(
        self,
        shapes: Sequence[Shape],
        flips: NDArray[np.bool_],
        spec: Transform,
        sources: Ints,
        targets: Ints,
        stream: Stream,
    ) -> bool:
        """`run` with no plan, if every shape is remembered for `spec`. Tells whether it was."""
        try:
            words = bytearray().join(map(self._memo(spec).__getitem__, shapes))
        except KeyError:
            return False
        rows = np.ndarray((len(shapes), table.WORDS), np.int64, words)
        self._fill_in(rows, flips, spec, sources, targets, stream)
        return True

    def _fill_in(
        self,
        rows: Ints,
        flips: NDArray[np.bool_],
        spec: Transform,
        sources: Ints,
        targets: Ints,
        stream: Stream,
    ) -> None:
        rows[:, table.MIRRORED] = flips
        rows[:, table.SOURCE] = sources
        rows[:, table.TARGET] = targets
        self._launch(rows, spec, stream)

    def _launch(self, rows: Ints, spec: Transform, stream: Stream) -> None:
        count, amounts = len(rows), rows[:, table.AMOUNTS :]
        ends = amounts.cumsum(axis=0)
        words, pixels, first_tiles, second_tiles = ends[-1].tolist()
        if 4 * (words + pixels) > self._budget and count > 1:
            self._launch(rows[: count // 2], spec, stream)
            self._launch(rows[count // 2 :], spec, stream)
            return
        amounts[0], amounts[1:] = 0, ends[:-1]  # where each item's share starts
        values, kernels = spec.values, self.kernels
        sizes = [rows.nbytes + values.nbytes, 4 * words, 4 * pixels]
        with Scratch(self._transfers.device, sizes, stream) as (items, weights, between):
            parts: list[bytes | memoryview] = [rows.data.cast("B"), values.tobytes()]
            self._transfers.upload(items, sizes[0], [0, rows.nbytes], parts, stream)
            kernels["make_weights"](stream, 2 * count, items, table.SUPPORTS[spec.filter], weights)
            kernels["first_pass"](stream, first_tiles, items, count, weights, between)
            kernels["second_pass"](
                *(stream, second_tiles, items, count, weights, between, items + rows.nbytes),
                *(values.itemsize, int(spec.layout == "NCHW"), int(spec.channels == "BGR")),
            )
