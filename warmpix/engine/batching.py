"""The work behind `Engine.batch`: each chunk is transformed into its rows of the output."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmpix.api.admit import Admit, AdmitPeak, admit_all
from warmpix.api.tensors import Batch, MemoryHold, check_output, view_of_output
from warmpix.cache.columns import ADDRESS, SIDES
from warmpix.device import Scratch, Stream, switch_stream
from warmpix.device.base import Ints
from warmpix.engine.outcomes import Outcomes
from warmpix.engine.resolve import Chunk
from warmpix.engine.runtime import Runtime
from warmpix.errors import InvalidArgumentError, TooLargeError
from warmpix.transform.host import work_bytes
from warmpix.transform.items import Items, Share
from warmpix.transform.spec import Transform
from warmpix.transform.views import Views, plan

_LONGEST_SIDE = 1 << 20  # the weights of one side are worked out by one thread block
_LONGEST_RESIZED = 1 << 24  # takes a JPEG's longest sliver to a shorter side of 256


class BatchSpec(NamedTuple):
    transform: Transform
    items: Items
    out: object = None
    admit: Admit = admit_all
    share: Share | None = None


class BatchWriter:
    """Within `writing`: `write` each chunk, and then `take_batch`."""

    def __init__(
        self, runtime: Runtime, spec: BatchSpec, outcomes: Outcomes, stream: Stream
    ) -> None:
        self._runtime, self._spec, self._outcomes, self._stream = runtime, spec, outcomes, stream
        self._count = spec.items.count
        self._share = spec.share or Share(range(self._count), self._count)
        self._size: tuple[int, int] | None = None
        self._address, self._admit_peak = 0, AdmitPeak(spec.admit)
        self._out = None if spec.out is None else view_of_output(spec.out, runtime.device)
        if size := spec.transform.output_size:
            self._open(size)

    def writing(self) -> AbstractContextManager[None]:
        """A caller's tensor belongs to their current stream, which need not be the call's."""
        if self._out is None:
            return nullcontext()
        return switch_stream(self._runtime.device.stream(None), self._stream)

    def _open(self, size: tuple[int, int]) -> None:
        runtime, transform, stream = self._runtime, self._spec.transform, self._stream
        settings, shape = runtime.settings, transform.shape_of(self._count, *size)
        self._item_bytes = math.prod(shape[1:]) * transform.values.itemsize
        if self._out is not None:
            check_output(self._out, shape, transform.values.dtype)
            self._address, self._hold = self._out.address, MemoryHold(runtime, stream, self._out)
        elif (whole := self._share.whole * self._item_bytes) > settings.max_output_size:
            raise TooLargeError.of_output(whole, settings.max_output_size)
        elif math.prod(size) > settings.max_pixels:
            raise TooLargeError.of_transform(*size, settings.max_pixels)
        else:
            self._spec.admit(total := self._count * self._item_bytes)
            memory = Scratch(runtime.device, [max(total, 1)], stream)
            self._address = memory.addresses[0]
            self._hold = MemoryHold(runtime, stream, release=memory.free)
        self._size = size

    def write(self, chunk: Chunk) -> None:
        try:
            chunk.order_reads(self._stream)  # guard: batch-after-ready
            self.transform(chunk.rows, chunk.layouts[:, ADDRESS], chunk.layouts[:, SIDES].copy())
        finally:
            chunk.release(self._stream.record())  # guard: batch-fenced

    def transform(self, rows: Ints, addresses: Ints, sides: Ints) -> None:
        """Queues the making of rows from images that are valid on the stream."""
        transform, items = self._spec.transform, self._spec.items
        views, longest = plan(sides, items.boxes_of(rows, sides), transform)
        views["source"] = addresses
        if items.flips is not None:
            views["axes"]["reverse"][:, 1] = items.flips[rows]
        if longest > min(math.isqrt(self._runtime.settings.max_pixels), _LONGEST_SIDE):
            fits = self._within_limits(views, rows)
            if not fits.any():
                return
            views, rows = views[fits], rows[fits]
        if transform.output_size is None:
            self._check_sizes(views["axes"]["window"], rows)
        if not self._runtime.device.has_kernels:
            self._admit_peak(work_bytes(views))
        views["target"] = rows * self._item_bytes + self._address
        self._runtime.resampler.run(views, transform, self._stream)

    def _within_limits(self, views: Views, rows: Ints) -> NDArray[np.bool_]:
        """Boxes and outputs count as images. Of a resized image, only the window is made."""
        limit = self._runtime.settings.max_pixels
        sides = box, resized, window = [
            views["axes"][name] for name in ("box", "resized", "window")
        ]
        small = np.maximum(window.prod(axis=1), box.prod(axis=1)) <= limit
        short = window.max(axis=1) <= _LONGEST_SIDE
        fits: NDArray[np.bool_] = small & short & (resized.max(axis=1) <= _LONGEST_RESIZED)
        for at in np.flatnonzero(~fits).tolist():
            before, between, after = (f"{pairs[at, 1]}x{pairs[at, 0]}" for pairs in sides)
            if not small[at]:
                reason = f"making {after} from {before} passes max_pixels, {limit:,}"
            else:
                side = _LONGEST_RESIZED if short[at] else _LONGEST_SIDE
                reason = f"resizing {before} to {between} passes the longest side, {side:,}"
            self._outcomes.fail(int(rows[at]), TooLargeError(reason))
        return fits

    def _check_sizes(self, windows: Ints, rows: Ints) -> None:
        if self._size is None:
            self._open(tuple(windows[0].tolist()))
        for at in np.flatnonzero((windows != self._size).any(axis=1)):
            raise InvalidArgumentError(
                f"source {self._share.places[rows[at]]} comes out as "
                f"{tuple(windows[at].tolist())} and another as {self._size}; "
                "give the Transform a crop or an exact resize"
            )

    def take_batch(self) -> Batch:
        """Closes the gaps that bad items left."""
        if self._size is None:
            self._size, self._hold = (0, 0), MemoryHold(self._runtime, self._stream)
        outcomes, transform = self._outcomes, self._spec.transform
        gaps = sorted(outcomes.failures)
        kept = self._count - len(gaps)
        if gaps and kept > gaps[0]:
            self._close_gaps(gaps, kept)
        self._hold.written = self._stream.record()  # guard: batch-written
        shape, dtype = transform.shape_of(kept, *self._size), transform.values.dtype
        return Batch(self._hold, self._address, shape, dtype, outcomes.results, outcomes.keys)

    def _close_gaps(self, gaps: list[int], kept: int) -> None:
        device, stream, size = self._runtime.device, self._stream, self._item_bytes
        with Scratch(device, [(kept - gaps[0]) * size], stream) as (packed,):
            at = packed
            for gap, next_gap in zip(gaps, [*gaps[1:], self._count], strict=True):
                if length := (next_gap - gap - 1) * size:
                    device.copy(at, self._address + (gap + 1) * size, length, stream)
                    at += length
            device.copy(self._address + gaps[0] * size, packed, at - packed, stream)
