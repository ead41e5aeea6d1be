"""A chunk's images as a service wants them: described, or transformed, encoded and fetched.

Many images share the launches and one wait for the device, which would otherwise cost each a change
of thread. What would hold the others up is left to the caller: it gets a large result as a Tensor,
and without kernels a Lease on the image that it must still transform.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from warmpix.api.results import Result
from warmpix.api.store import HEADROOM, HostArray, Place
from warmpix.api.tensors import UINT8, Tensor
from warmpix.codecs.jpeg.format import JpegFormat, refusal_of
from warmpix.core.admit import Admit, admit_all
from warmpix.core.images import ADDRESS, IMAGE_WORDS, MODES, shape_of
from warmpix.device.base import Ints, aligned
from warmpix.engine.batch_writer import write_chunk
from warmpix.engine.copies import lease_of
from warmpix.engine.outcomes import results_of
from warmpix.engine.resolution import Chunk, Task
from warmpix.engine.runtime import Runtime
from warmpix.engine.separate_outputs import SeparateOutputs
from warmpix.errors import (
    DeviceUnavailableError,
    InvalidArgumentError,
    OutOfMemoryError,
    WarmpixError,
    without_traceback,
)
from warmpix.frontends.transform import Transform
from warmpix.sources.keys import Key, Options


class Payload(enum.Enum):
    NOTHING = enum.auto()
    TENSOR = enum.auto()  # on the device
    PIXELS = enum.auto()  # in host memory


class Want(NamedTuple):
    payload: Payload
    transform: Transform | None = None
    admit: Admit = admit_all
    place: Place | None = None
    jpeg: JpegFormat | None = None  # with kernels, PIXELS then come as such a file


Outcome: TypeAlias = tuple[Result, Tensor | HostArray | None]
Report: TypeAlias = Callable[[dict[int, Outcome]], None]  # by the sources' places


_Picture: TypeAlias = tuple[int, int, int, int]  # a row as in core/images.py


class _Row(NamedTuple):
    """An array in device memory that somebody else keeps valid."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int


class _Fetch:
    """Replaces `outcomes`, of which there is one for each place in the chunk."""

    def __init__(
        self, runtime: Runtime, chunk: Chunk, wants: list[Want], outcomes: list[Outcome]
    ) -> None:
        self._runtime, self._chunk, self._wants, self._outcomes = runtime, chunk, wants, outcomes
        self._stream = runtime.answer_stream
        self._largest = runtime.transfers.largest_piece - aligned(HEADROOM)
        self._rows: dict[int, _Row] = {}

    def transform(self, rows: Ints, layouts: Ints) -> None:
        """Blocks until the pixels are copied."""
        transforms = {}
        for at, layout in enumerate(layouts.tolist()):
            payload, transform, admit = self._wants[at][:3]
            if payload is Payload.NOTHING:
                continue
            if transform is None:
                self._take_whole(at, layout)
            elif self._runtime.device.has_kernels:
                transforms[at] = transform, admit
            else:
                self._lease(at)
        tensors = {}  # which keep the memory of their rows
        if transforms:
            given = layouts[:, :IMAGE_WORDS], transforms, self._stream, self._largest
            tensors = SeparateOutputs(self._runtime, *given).made
        for at, made in tensors.items():
            if isinstance(made, WarmpixError):
                self._fail(at, made)
            elif self._is_fetched(at, made.nbytes):
                self._rows[at] = _Row(made._address, made.shape, made.dtype, made.nbytes)
            else:
                self._give(at, made)
        self._encode()
        self._download()

    def _is_fetched(self, at: int, size: int) -> bool:
        want = self._wants[at]
        is_encoded = want.jpeg is not None and self._runtime.device.has_kernels
        return want.payload is Payload.PIXELS and (is_encoded or size <= self._largest)

    def _give(self, at: int, payload: Tensor | HostArray) -> None:
        self._outcomes[at] = self._outcomes[at][0], payload

    def _fail(self, at: int, error: WarmpixError) -> None:
        self._outcomes[at] = (
            Result.failure(self._outcomes[at][0].key, without_traceback(error)),
            None,
        )

    def _take_whole(self, at: int, layout: list[int]) -> None:
        shape = shape_of(layout)
        try:
            self._wants[at].admit(size := math.prod(shape))
        except WarmpixError as error:
            self._fail(at, error)
            return
        if self._is_fetched(at, size):
            self._rows[at] = _Row(layout[ADDRESS], shape, UINT8, size)
        else:
            self._lease(at)

    def _lease(self, at: int) -> None:
        runtime, slot, result = self._runtime, self._chunk.slots[at : at + 1], self._outcomes[at][0]
        home = runtime.device.stream(None)
        runtime.cache.share(slot)
        self._give(at, lease_of(runtime, slot, Key(result.key), result.cached, home))

    def _encode(self) -> None:
        """Takes those out of the rows that are wanted as JPEG files, and gives the files."""
        runtime, wants, pictures, formats = self._runtime, self._wants, {}, []
        if not runtime.device.has_kernels:
            return
        for at, row in list(self._rows.items()):
            if (format := wants[at].jpeg) is None:
                continue
            del self._rows[at]
            if refusal := refusal_of(*row.shape):
                self._fail(at, InvalidArgumentError(refusal))
                continue
            height, width, channels = row.shape
            pictures[at] = row.address, height, width, MODES.index("L" if channels == 1 else "RGB")
            formats.append(format)
            result = self._outcomes[at][0]._replace(shape=(height, width, channels))
            self._outcomes[at] = result, None
        if pictures:
            self._give_files(pictures, formats)

    def _give_files(self, pictures: dict[int, _Picture], formats: list[JpegFormat]) -> None:
        """Encodes pictures together, or one by one if that fails, as for want of room."""
        runtime, images, files = self._runtime, np.array([*pictures.values()]), None
        try:
            with runtime.device.translating:
                files = runtime.encoder.encode(images, formats, self._stream)
        except (OutOfMemoryError, DeviceUnavailableError) as error:  # the latter in compiling
            if len(pictures) == 1:
                self._fail(min(pictures), error)
                return
        for number, at in enumerate(pictures):
            if files is None:
                self._give_files({at: pictures[at]}, formats[number : number + 1])
                continue
            try:
                self._give(at, HostArray.of_files([files[number]], self._wants[at].place))
            except WarmpixError as error:
                self._fail(at, error)

    def _download(self) -> None:
        staged, copies, transfers = {}, [], self._runtime.transfers
        for at, row in self._rows.items():
            if (place := self._wants[at].place) is None:
                staged[at] = row
                continue
            try:
                memory, address = place(HEADROOM + row.nbytes)
            except WarmpixError as error:
                self._fail(at, error)
                continue
            copies.append((address + HEADROOM, row.address, row.nbytes))
            self._give(at, HostArray(memory, HEADROOM, row.shape, row.dtype))
        if copies:
            transfers.download_to(copies, self._stream)
        parts = [(row.address, row.nbytes) for row in staged.values()]
        memories = transfers.download_many(parts, HEADROOM, self._stream)
        for (at, row), memory in zip(staged.items(), memories, strict=True):
            self._give(at, HostArray(memory, HEADROOM, row.shape, row.dtype))


class AnswersTask(Task[None]):
    """Reports each source's outcome as soon as it is known, with the payload that is wanted."""

    def __init__(
        self, sources: list[Any], options: Options, wants: list[Want], report: Report
    ) -> None:
        super().__init__(sources, options)
        self._wants, self._report = wants, report

    def take(self, chunk: Chunk) -> None:
        """Blocks until pixels are copied."""
        runtime, rows, keys = self.runtime, chunk.rows.tolist(), self.outcomes.keys
        results = results_of(runtime.cache, keys.take(chunk.rows, 0), chunk.layouts, chunk.statuses)
        outcomes: list[Outcome] = [(result, None) for result in results]
        wants = [self._wants[row] for row in rows]
        if any(want.payload is not Payload.NOTHING for want in wants):
            write_chunk(chunk, [_Fetch(runtime, chunk, wants, outcomes)], runtime.answer_stream)
        chunk.release()
        self._report(dict(zip(rows, outcomes, strict=True)))

    def note_failures(self) -> None:
        failures = self.outcomes.failures
        self._report({row: (failures.pop(row), None) for row in list(failures)})

    def finish(self) -> None:
        pass
