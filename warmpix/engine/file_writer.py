"""The work behind `Engine.encode`: images are transformed into scratch, and encoded together."""

from contextlib import ExitStack

import numpy as np

from warmpix.codecs.jpeg.format import LARGEST_SIDE, JpegFormat, refusal_of
from warmpix.core.admit import Admit, check_pixels
from warmpix.core.images import ADDRESS, CHANNELS, MODE, MODES, SIDES, bytes_of, shape_of
from warmpix.device import Scratch, Stream
from warmpix.device.base import Ints, aligned, runs_within
from warmpix.engine.batch_writer import BatchSpec, BatchWriter
from warmpix.engine.outcomes import Outcomes
from warmpix.engine.runtime import Runtime
from warmpix.errors import TooLargeError, UnsupportedImageError
from warmpix.pipeline.table import OpTable


class FileWriter(BatchWriter):
    """Writes a JPEG file for each source. In its `with` block: `transform` for each chunk, and
    `take_files`. Sizes and channels may differ. `admit_files` is asked for the files' bytes."""

    def __init__(
        self,
        runtime: Runtime,
        spec: BatchSpec,
        outcomes: Outcomes,
        stream: Stream,
        format: JpegFormat,
        admit_files: Admit,
    ) -> None:
        super().__init__(runtime, spec, outcomes, stream, 3)
        self._format, self._budget = format, runtime.round_budget // 4
        self._admit_files = admit_files
        self._files: dict[int, bytes] = {}
        self._waiting: list[tuple[Ints, Ints]] = []  # outputs, and their images in scratch
        self._waiting_bytes, self._waiting_memory = 0, self._scope.enter_context(ExitStack())

    def _prepare(self) -> None:
        if size := self._transform.output_size:
            check_pixels(*size, self._runtime.settings.max_pixels)

    def _check_channels(self, rows: Ints, modes: Ints) -> None:
        """Accepts any mixture."""

    def _write(self, outputs: Ints, table: OpTable) -> None:
        images = self._pictures_of(table)
        rows = table.kept()
        sizes = aligned(bytes_of(images[rows]))
        for run in runs_within(sizes, self._budget):
            self._make(outputs, table, images, rows[run], sizes[run])
        for row, error in table.failures.items():
            self._outcomes.fail(outputs.item(row), error)

    def _pictures_of(self, table: OpTable) -> Ints:
        """Describes each row's image as it is to be stored, and fails those that cannot be."""
        images, pad = table.results(), self._transform.pad
        if self._transform.depth == 1:
            images[:, MODE] = MODES.index("L")
        if isinstance(pad, tuple):
            for row in np.flatnonzero((table.sides > np.array(pad)).any(axis=1)).tolist():
                size = tuple(table.sides[row].tolist())
                table.fail(row, TooLargeError(f"it comes out as {size}, larger than pad, {pad}"))
            images[:, SIDES] = pad
        has_alpha = CHANNELS[images[:, MODE]] % 2 == 0
        for row in (has_alpha | (images[:, SIDES].max(axis=1) > LARGEST_SIDE)).nonzero()[0]:
            table.fail(row, UnsupportedImageError(refusal_of(*shape_of(images[row].tolist()))))
        return images

    def _make(self, outputs: Ints, table: OpTable, images: Ints, rows: Ints, sizes: Ints) -> None:
        """Runs these rows of a table into scratch, where they wait to be encoded."""
        transform, size = self._transform, int(sizes.sum())
        if self._waiting_bytes + size > self._budget:
            self._encode()
        self._waiting_bytes += size
        self._admit_output(self._waiting_bytes)
        scratch = Scratch(self._runtime.device, [size], self._stream)
        start = self._waiting_memory.enter_context(scratch)[0]
        images[rows, ADDRESS] = start + sizes.cumsum() - sizes
        cells = {"cell": transform.pad, "cells": 1} if transform.pad else {}
        channels = CHANNELS[table.modes[rows]]
        for count in set(channels.tolist()):  # apart, since a run erases by one conversion
            alike = rows[channels == count]
            table.forget_stores()
            table.store(alike, images[alike, ADDRESS], transform.conversion(count), **cells)
            self._run(outputs, table)
        if table.failures:
            rows = np.setdiff1d(rows, list(table.failures))
        self._waiting.append((outputs[rows], images[rows]))

    def _encode(self) -> None:
        """Encodes the images that wait. Blocks."""
        if not self._waiting:
            return
        outputs, images = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, self._waiting_bytes = [], 0
        with self._waiting_memory:
            formats = [self._format] * len(images)
            files = self._runtime.encoder.encode(images, formats, self._stream)
        self._admit_files(sum(map(len, files)))
        self._files.update(zip(outputs.tolist(), map(bytes, files), strict=True))

    def take_files(self) -> list[bytes]:
        """Completes the files, and returns them in order, without those of sources that failed."""
        self.flush()
        self._encode()
        return list(map(self._files.__getitem__, sorted(self._files)))
