"""The transform on the GPU: one upload and three launches, whatever the batch holds."""

from pathlib import Path

import numpy as np
import PIL
from numpy.typing import NDArray

from warmpix.device import Program, Scratch, Stream, Transfers
from warmpix.transform.items import Ints
from warmpix.transform.plan import Plan
from warmpix.transform.spec import Transform

PROGRAM = Program(Path(__file__).parent / "kernels", ("weights.cu", "passes.cu"))

_SUPPORTS = {"nearest": 0, "bilinear": 1, "bicubic": 2}  # also their numbers in weights.cu
_TILE_BITS = 5
_AXIS_FIELDS = 10
_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))


def _down_first(plan: Plan) -> NDArray[np.bool_]:
    """The order of the passes changes the rounding, and Pillow's choice depends on its version."""
    (height, width), (new_height, new_width) = plan.box.T, plan.resized.T
    if _PILLOW >= (13, 0):
        tall = height - new_height > 2 * (width - new_width)
    else:
        tall = (height > 100 * width) & (_PILLOW >= (12, 2))
    return np.asarray(tall & (new_height < height))


class CudaResampler:
    def __init__(self, transfers: Transfers, scratch_budget: int) -> None:
        self._transfers = transfers
        self._budget = scratch_budget
        self.kernels = transfers.device.load(PROGRAM)

    def run(
        self, plan: Plan, spec: Transform, sources: Ints, targets: Ints, stream: Stream
    ) -> None:
        """Queues the work on `stream`, where sources and targets must be valid. Does not block."""
        count, support = len(sources), _SUPPORTS[spec.filter]
        scale = plan.box / plan.resized
        reach = support * np.maximum(scale, 1) + 1  # a little more than the taps' reach
        taps = (np.minimum(2 * reach, plan.image).astype(np.int64) + 3) & -4
        start = plan.box_start + plan.window_start * scale
        first_used = np.minimum(np.maximum(start - reach, 0).astype(np.int64), plan.image - 1)
        end_used = (start + plan.window * scale + reach + 1).astype(np.int64)
        used = np.maximum(np.minimum(end_used, plan.image) - first_used, 1)
        down_first = _down_first(plan)
        between = used.copy(order="F")
        between[:, 1] = plan.window[:, 1]
        if down_first.any():
            between[down_first] = np.column_stack([plan.window[:, 0], used[:, 1]])[down_first]

        # By item: words of weights down and across, pixels between the passes, tiles of each pass.
        amounts = np.empty((count, 5), np.int64, order="F")
        amounts[:, :2] = (taps + 2) * plan.window
        amounts[:, 2] = between[:, 0] * between[:, 1]
        for column, size in ((3, between), (4, plan.window)):
            tiles = (size + (1 << _TILE_BITS) - 1) >> _TILE_BITS
            amounts[:, column] = tiles[:, 0] * tiles[:, 1]
        ends = amounts.cumsum(axis=0)
        down_words, across_words, pixels, first_tiles, second_tiles = ends[-1].tolist()
        if 4 * (down_words + across_words + pixels) > self._budget and count > 1:
            for half in (slice(count // 2), slice(count // 2, None)):
                self.run(plan.part(half), spec, sources[half], targets[half], stream)
            return
        starts = ends - amounts
        starts[:, 1] += down_words

        items = np.empty((count, 2 * _AXIS_FIELDS + 6), np.int64, order="F")
        reverse = np.zeros_like(used)
        reverse[:, 1] = plan.flip
        for field, pair in enumerate((*plan[:6], reverse, starts[:, :2], first_used, used)):
            items[:, field : 2 * _AXIS_FIELDS : _AXIS_FIELDS] = pair
        items[:, -6], items[:, -5], items[:, -4] = sources, targets, down_first
        items[:, -3:] = starts[:, 2:]

        values = spec.values
        sizes = [items.nbytes + values.nbytes, 4 * (down_words + across_words), 4 * pixels]
        with Scratch(self._transfers.device, sizes, stream) as (table, weights, buffer):
            parts: list[bytes | memoryview] = [items.tobytes(), values.tobytes()]
            self._transfers.upload(table, sizes[0], [0, items.nbytes], parts, stream)
            self.kernels["make_weights"](stream, 2 * count, table, support, weights)
            self.kernels["first_pass"](stream, first_tiles, table, count, weights, buffer)
            self.kernels["second_pass"](
                *(stream, second_tiles, table, count, weights, buffer, table + items.nbytes),
                *(values.itemsize, int(spec.layout == "NCHW"), int(spec.channels == "BGR")),
            )
