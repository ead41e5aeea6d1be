"""The request behind `Engine.batch`: images are transformed into place as they become available."""

import math
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from warmpix.arrays import Batch, Claim, check_output, view_of_output
from warmpix.cache import Entry
from warmpix.device import Scratch, Stream, switch_stream
from warmpix.engine.requests import Admit, AdmitPeak, Context, Reporting, admit_all
from warmpix.errors import InvalidArgumentError, TooLargeError, detached
from warmpix.settings import EngineSettings
from warmpix.transform.host import work_bytes
from warmpix.transform.items import Ints, Items
from warmpix.transform.plan import Plan, make_plan
from warmpix.transform.spec import Transform

_LONGEST_SIDE = 1 << 20  # the weights of one side are worked out by one thread block
_LONGEST_RESIZED = 1 << 24  # takes a JPEG's longest sliver to a shorter side of 256


def _as_array(numbers: Sequence[int]) -> Ints:
    """Several times quicker than np.array."""
    return np.frombuffer(struct.pack(f"{len(numbers)}q", *numbers), np.int64)


class Part(NamedTuple):
    """Where a call's items stand in a larger batch, whose size and numbering count."""

    places: Sequence[int]
    whole: int


class Order(NamedTuple):
    spec: Transform
    items: Items
    out: object = None
    admit: Admit = admit_all
    part: Part | None = None


class Transforming(Reporting):
    def __init__(
        self, context: Context, settings: EngineSettings, order: Order, stream: Stream
    ) -> None:
        super().__init__(context, len(order.items.flips))
        self._settings, self._order, self._stream = settings, order, stream
        self._part = order.part or Part(range(self._count), self._count)
        self._output = threading.Lock()
        self._over = False
        self._refusal: TooLargeError | None = None  # of the whole batch, and so not to be skipped
        self._size: tuple[int, int] | None = None
        self._claim: Claim | None = None
        self._address, self._admit_peak = 0, AdmitPeak(order.admit)
        self._out = None if order.out is None else view_of_output(order.out, context.cache.device)
        if size := order.spec.output_size:
            self._open(size)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The output is written only in this scope, even if workers report after an interrupt.

        A caller's tensor belongs to their current stream, which need not be the call's.
        """
        home = self._stream if self._out is None else self._context.cache.device.stream(None)
        with switch_stream(home, self._stream):
            try:
                yield
            finally:
                with self._output:
                    self._over = True

    def _open(self, size: tuple[int, int]) -> None:
        spec, stream = self._order.spec, self._stream
        shape = spec.shape_of(self._count, *size)
        self._item_bytes = math.prod(shape[1:]) * spec.values.itemsize
        total = self._count * self._item_bytes
        if self._out is not None:
            check_output(self._out, shape, spec.values.dtype)
            self._address = self._out.address
            self._claim = Claim(self._context.port, stream, self._out)
        elif (whole := self._part.whole * self._item_bytes) > self._settings.max_output_size:
            self._refusal = TooLargeError.of_output(whole, self._settings.max_output_size)
            raise detached(self._refusal)
        elif math.prod(size) > self._settings.max_pixels and spec.output_size:
            raise TooLargeError.of_transform(*size, self._settings.max_pixels)
        else:
            self._order.admit(total)
            memory = Scratch(self._context.cache.device, [max(total, 1)], stream)
            self._address = memory.addresses[0]
            self._claim = Claim(self._context.port, stream, release=memory.free)
        self._size = size

    def _use(self, indices: Sequence[int], entries: Sequence[Entry], cached: bool) -> None:
        cache, stream = self._context.cache, self._stream
        try:
            self._note(indices, entries, cached)
            cache.order_reads(entries, stream)  # guard: batch-after-ready
            with self._output:
                if not self._over:
                    self._write(indices, entries)
        finally:
            cache.release(entries, [stream.record()])  # guard: batch-fenced

    def _write(self, indices: Sequence[int], entries: Sequence[Entry]) -> None:
        (spec, items, *_), resampler = self._order, self._context.resampler
        if isinstance(indices, range):
            places = np.arange(indices.start, indices.stop)
        else:
            places = np.array(indices)
        shapes, flips = [entry.shape for entry in entries], items.flips[places]
        sources = _as_array([entry.address for entry in entries])
        if by_shape := items.boxes is None and spec.output_size is not None:
            targets = self._targets(places)
            if resampler.rerun(shapes, flips, spec, sources, targets, self._stream):
                return
        # Column by column: NumPy is several times slower along rows of two.
        heights, widths, _ = zip(*shapes, strict=True)
        sizes = _as_array(heights + widths).reshape(2, -1).T
        plan = make_plan(spec, sizes, items.boxes_of(places, sizes), flips)
        fits = self._within_limits(plan, indices, entries)
        if not fits.any():
            return
        if not fits.all():
            plan, places, sources = plan.part(fits), places[fits], sources[fits]
        self._check_sizes(plan, places)
        self._admit_intermediates(plan)
        resampler.run(plan, spec, sources, self._targets(places), self._stream, by_shape)

    def _targets(self, places: Ints) -> Ints:
        return self._address + places * self._item_bytes

    def _within_limits(self, plan: Plan, indices: Sequence[int], entries: Sequence[Entry]) -> Any:
        """Boxes and outputs count as images. Of a resized image, only the window is made."""
        limit = self._settings.max_pixels
        longest = max(int(sizes.max()) for sizes in (plan.box, plan.resized, plan.window))
        if longest <= min(math.isqrt(limit), _LONGEST_SIDE):
            return np.ones(len(entries), bool)
        small = np.maximum(plan.window.prod(axis=1), plan.box.prod(axis=1)) <= limit
        short = plan.window.max(axis=1) <= _LONGEST_SIDE
        fits = small & short & (plan.resized.max(axis=1) <= _LONGEST_RESIZED)
        for row in np.flatnonzero(~fits).tolist():
            box, resized, window = (
                f"{sizes[row, 1]}x{sizes[row, 0]}"
                for sizes in (plan.box, plan.resized, plan.window)
            )
            if not small[row]:
                reason = f"making {window} from {box} passes max_pixels, {limit:,}"
            else:
                side = _LONGEST_RESIZED if short[row] else _LONGEST_SIDE
                reason = f"resizing {box} to {resized} passes the longest side, {side:,}"
            self._refuse(indices[row], entries[row].key, TooLargeError(reason))
        return fits

    def _admit_intermediates(self, plan: Plan) -> None:
        if not self._context.cache.device.has_kernels:
            self._admit_peak(work_bytes(plan))

    def _check_sizes(self, plan: Plan, places: Any) -> None:
        if self._size is None:
            self._open(tuple(plan.window[0].tolist()))
        if self._order.spec.output_size is None:
            for row in np.flatnonzero((plan.window != self._size).any(axis=1)):
                raise InvalidArgumentError(
                    f"source {self._part.places[places[row]]} comes out as "
                    f"{tuple(plan.window[row].tolist())} and another as {self._size}; "
                    "give the Transform a crop or an exact resize"
                )

    def take_batch(self) -> Batch:
        """Call once, after `wait`. Closes the gaps that bad items left."""
        if self._refusal:
            raise detached(self._refusal)
        if self._size is None:
            self._size, self._claim = (0, 0), Claim(self._context.port, self._stream)
        claim, self._claim = self._claim, None  # a worker may keep this request for a moment more
        assert claim is not None
        kept = self._count - len(self.errors)
        if self.errors and kept > (first := min(self.errors)):
            self._close_gaps(first, kept)
        claim.written = self._stream.record()  # guard: batch-written
        spec = self._order.spec
        shape = spec.shape_of(kept, *self._size)
        return Batch(claim, self._address, shape, spec.values.dtype, self.reporter())

    def _close_gaps(self, first: int, kept: int) -> None:
        device, stream, size = self._context.cache.device, self._stream, self._item_bytes
        gaps = sorted(self.errors)
        with Scratch(device, [(kept - first) * size], stream) as (packed,):
            at = packed
            for gap, next_gap in zip(gaps, [*gaps[1:], self._count], strict=True):
                if length := (next_gap - gap - 1) * size:
                    device.copy(at, self._address + (gap + 1) * size, length, stream)
                    at += length
            device.copy(self._address + first * size, packed, at - packed, stream)
