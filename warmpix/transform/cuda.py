"""The transform on the GPU: one upload and three launches, whatever the batch holds."""

import numpy as np

from warmpix.device import Scratch, Stream, Transfers
from warmpix.device.packing import Part
from warmpix.transform.spec import Transform
from warmpix.transform.views import PROGRAM, SUPPORTS, VIEW, Views

_FIRST_SHARE = (VIEW.itemsize - VIEW["starts"].itemsize) // 8  # they are a view's last words


class CudaResampler:
    def __init__(self, transfers: Transfers, scratch_budget: int) -> None:
        self._transfers, self._budget = transfers, scratch_budget
        self.kernels = transfers.device.load(PROGRAM)

    def run(self, views: Views, spec: Transform, stream: Stream) -> None:
        """Queues the work on `stream`, where sources and targets must be valid. Does not block.

        It uses `views` up.
        """
        count = len(views)
        table = np.frombuffer(views, np.int64).reshape(count, -1)
        shares = table[:, _FIRST_SHARE:]
        ends = shares.cumsum(axis=0)
        words, pixels, first_tiles, second_tiles = ends[-1].tolist()
        if 4 * (words + pixels) > self._budget and count > 1:
            self.run(views[: count // 2], spec, stream)
            self.run(views[count // 2 :], spec, stream)
            return
        shares[0], shares[1:] = 0, ends[:-1]
        values, kernels = spec.values, self.kernels
        sizes = [table.nbytes + values.nbytes, 4 * words, 4 * pixels]
        with Scratch(self._transfers.device, sizes, stream) as (rows, weights, between):
            parts: list[Part] = [table.data.cast("B"), values.tobytes()]
            self._transfers.upload(rows, sizes[0], [0, table.nbytes], parts, stream)
            kernels["make_weights"](stream, 2 * count, rows, SUPPORTS[spec.filter], weights)
            kernels["first_pass"](stream, first_tiles, rows, count, weights, between)
            kernels["second_pass"](
                *(stream, second_tiles, rows, count, weights, between, rows + table.nbytes),
                *(values.itemsize, int(spec.layout == "NCHW"), int(spec.channels == "BGR")),
            )
