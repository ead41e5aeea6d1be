"""Augmentation on the GPU. Whatever was drawn, each method is one upload and one launch."""

import itertools
from typing import Any

from numpy.typing import NDArray

from warmpix.augment.layout import PROGRAM, Records
from warmpix.device import Scratch, Stream, Transfers
from warmpix.device.packing import Part


class CudaAugmenter:
    """Queues its work on a stream, where sources and targets must be valid. Does not block."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers, self.kernels = transfers, transfers.device.load(PROGRAM)

    def run_chains(self, chains: Records, ops: Records, stream: Stream) -> None:
        self._launch("run_chains", len(chains), stream, chains, ops)

    def erase(self, boxes: Records, shared: Records, tables: NDArray[Any], stream: Stream) -> None:
        self._launch("erase", len(boxes) // shared["boxes"].item(), stream, boxes, shared, tables)

    def _launch(self, kernel: str, blocks: int, stream: Stream, *arrays: NDArray[Any]) -> None:
        parts: list[Part] = [array.tobytes() for array in arrays]
        *offsets, size = itertools.accumulate(map(len, parts), initial=0)
        with Scratch(self._transfers.device, [size], stream) as (start,):
            self._transfers.upload(start, size, offsets, parts, stream)
            self.kernels[kernel](stream, blocks, *(start + offset for offset in offsets))
