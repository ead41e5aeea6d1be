"""Transforms images that each have a transform and an output of their own, and each fail alone.

One op table takes them all, so a service's requests share their launches.
"""

import itertools
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from warmpix.api.tensors import MemoryRef
from warmpix.core.admit import check_pixels
from warmpix.core.images import CHANNELS, MODE
from warmpix.device import Scratch, Stream
from warmpix.device.base import Ints, aligned
from warmpix.engine.runtime import Runtime
from warmpix.errors import (
    InvalidArgumentError,
    OutOfMemoryError,
    TooLargeError,
    WarmpixError,
    without_traceback,
)
from warmpix.frontends.arrangement import Arrangement, misfit
from warmpix.frontends.items import Items
from warmpix.frontends.program import Program
from warmpix.frontends.transform import Transform
from warmpix.ops.convert import Conversion
from warmpix.pipeline.table import OpTable
from warmpix.pipeline.work import WorkLimit

Form: TypeAlias = tuple[tuple[int, ...], np.dtype[Any], int]  # an array's shape, type and bytes


class _Alike(NamedTuple):
    """Images with one transform and number of channels."""

    places: list[int]
    rows: range  # in the table: theirs, and then any thumbnails'
    conversion: Conversion


class SeparateOutputs:
    """Plans and then makes what `Batch.split` would give for each image, C-ordered.

    `transforms` has the images that are to be made, by their places. Each gets an entry in `forms`
    or in `failures`, and `make` may add further failures.
    """

    def __init__(self, runtime: Runtime, images: Ints, transforms: dict[int, Transform]) -> None:
        self._runtime, self._settings = runtime, runtime.settings
        self.forms: dict[int, Form] = {}
        self.failures: dict[int, WarmpixError] = {}
        self.addresses: dict[int, int] = {}
        self.refs: dict[int, MemoryRef] = {}  # which keep those valid
        self._groups: list[_Alike] = []
        self._arrangements: dict[int, Arrangement] = {}
        # By identity: requests with one query have one object, and comparing would take too long.
        alike: dict[tuple[int, int], list[int]] = {}
        channels = CHANNELS[images[:, MODE]].tolist()
        for place, transform in transforms.items():
            alike.setdefault((id(transform), channels[place]), []).append(place)
        groups = [(p, Program(transforms[p[0]], Items(len(p)))) for p in alike.values()]
        self._places = [place for places, program in groups for place in places * program.copies]
        table = self._table = OpTable(images[self._places], self._settings.max_pixels)
        spans, start = [], 0
        for places, program in groups:
            end = start + len(places) * program.copies
            for sample in program.head, program.tail:
                sample(table, table.rows[start:end], table.rows[: end - start])
            spans.append((places, range(start, start := end)))
        WorkLimit(self._settings.max_work, 1).refuse(table)
        self._note_failures()
        for places, rows in spans:
            self._plan(places, rows, transforms[places[0]], channels[places[0]])
        for place, (_, _, size) in self.forms.items():
            if size > (most := self._settings.max_output_size):
                self.failures.setdefault(place, TooLargeError.of_output(size, most))
        for place in self.failures:
            self.forms.pop(place, None)

    def _note_failures(self) -> None:
        for row, error in sorted(self._table.failures.items()):
            self.failures.setdefault(self._places[row], error)

    def _plan(self, places: list[int], rows: range, transform: Transform, channels: int) -> None:
        try:
            conversion = transform.conversion(channels)
        except WarmpixError as error:
            self.failures = dict.fromkeys(places, without_traceback(error)) | self.failures
            return
        self._groups.append(_Alike(places, rows, conversion))
        depth, dtype, is_planar = conversion.depth, conversion.values.dtype, conversion.planar
        sides = zip(places, self._table.sides[rows.start : rows.stop].tolist(), strict=False)
        if not transform.is_arranged:
            unit = depth * dtype.itemsize
            self.forms |= {
                place: ((depth, h, w) if is_planar else (h, w, depth), dtype, h * w * unit)
                for place, (h, w) in sides
            }
            return
        for place, window in sides:
            try:
                if place not in self.failures:
                    shape = self._arrange(place, transform, np.array([window]), depth)
                    self.forms[place] = shape, dtype, math.prod(shape) * dtype.itemsize
            except WarmpixError as error:
                self.failures[place] = without_traceback(error)

    def _arrange(self, place: int, transform: Transform, sides: Ints, depth: int) -> Any:
        """Plans an image's padding, tiles or patches, and returns their shape."""
        if wrong := misfit(transform, sides):
            raise InvalidArgumentError(f"the image {wrong[1]}")
        arrangement = self._arrangements[place] = Arrangement(transform, sides, depth)
        check_pixels(*arrangement.largest_image, self._settings.max_pixels)
        return arrangement.shape_of_item(0)

    def make(self, places: list[int], stream: Stream) -> None:
        """Makes outputs in one allocation, or one by one if the device has no room for that.

        It queues the work on `stream`, where the images must be valid.
        """
        try:
            with self._runtime.device.translating:
                self._make_together(places, stream)
        except OutOfMemoryError as error:
            if len(places) == 1:
                self.failures[places[0]] = without_traceback(error)
                return
        else:
            return
        for place in places:
            self.make([place], stream)

    def _make_together(self, places: list[int], stream: Stream) -> None:
        runtime, table = self._runtime, self._table
        sizes = aligned(np.array([self.forms[place][2] for place in places])).tolist()
        memory = Scratch(runtime.device, [sum(sizes)], stream)
        ref = MemoryRef(runtime, stream, release=memory.free)
        starts = itertools.accumulate(sizes, initial=memory.addresses[0])
        addresses = dict(zip(places, starts, strict=False))
        table.forget_stores()
        for own, rows, conversion in self._groups:
            plain = []
            for number, place in enumerate(own):
                if place in addresses and place in self._arrangements:
                    copies = np.array(rows[number :: len(own)])
                    self._arrangements[place].store(table, copies, addresses[place])
                elif place in addresses:
                    plain.append((rows[number], addresses[place]))
            if plain:
                stored, targets = np.array(plain).T
                table.store(stored, targets, conversion)
        runtime.executor.run(table, stream)
        ref.written = stream.record()
        self._note_failures()
        self.addresses |= addresses
        self.refs |= dict.fromkeys(places, ref)
