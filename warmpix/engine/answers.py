"""A chunk's images as a service wants them: described, or transformed, encoded and fetched.

Many images share the launches and one wait for the device, which would otherwise cost each a change
of thread. What would hold the others up is left to the recipient: it gets a large result as a
Tensor, and without kernels a Lease on the image that it must still transform.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from warmpix.api.results import Result
from warmpix.api.store import HEADROOM, HostArray, Payload, Want
from warmpix.api.tensors import UINT8, Tensor
from warmpix.codecs.jpeg.format import refusal_of
from warmpix.core.admit import Admit, admit_all
from warmpix.core.images import ADDRESS, CHANNELS, IMAGE_WORDS, MODE, MODES, SIDES
from warmpix.device.base import Ints, aligned
from warmpix.engine.batch_writer import write_chunk
from warmpix.engine.copies import lease_of
from warmpix.engine.outcomes import Outcomes, results_of
from warmpix.engine.resolution import Chunk, Task
from warmpix.engine.runtime import Runtime
from warmpix.engine.separate_outputs import Form, SeparateOutputs
from warmpix.errors import (
    DeviceUnavailableError,
    InvalidArgumentError,
    OutOfMemoryError,
    WarmpixError,
    without_traceback,
)
from warmpix.sources.keys import Key, Options

Outcome: TypeAlias = tuple[Result, Tensor | HostArray | None]
Room: TypeAlias = tuple[memoryview, int]  # host memory, and its address

_RGB, _GREY = MODES.index("RGB"), MODES.index("L")


class Recipient:
    """Takes an AnswersTask's outcomes by their sources' rows, chunk by chunk, on its thread.

    This one collects them in `outcomes`, with their pixels in memory of the engine's choice.
    """

    def __init__(self, admit: Admit = admit_all) -> None:
        self._admit = admit
        self.outcomes: dict[int, Outcome] = {}

    def admit_row(self, row: int, size: int) -> None:
        self._admit(size)

    def admit(self, sizes: dict[int, int]) -> dict[int, WarmpixError]:
        """Is asked before memory is taken for the rows' arrays. Returns those that it refuses."""
        refusals = {}
        for row, size in sizes.items():
            try:
                self.admit_row(row, size)
            except WarmpixError as error:
                refusals[row] = without_traceback(error)
        return refusals

    def place(self, sizes: dict[int, int]) -> Sequence[Room | WarmpixError] | None:
        """May give host memory of these sizes for the rows' arrays, or why one can have none."""
        return None

    def report(self, outcomes: dict[int, Outcome]) -> None:
        self.outcomes |= outcomes


class _Fetch:
    """Adds the payloads to a chunk's `results`. Its arrays are known by their places in the chunk.

    Each that has a form is valid at its address, and is yet to be given or failed.
    """

    def __init__(
        self,
        runtime: Runtime,
        chunk: Chunk,
        wants: list[Want],
        results: list[Result],
        recipient: Recipient,
    ) -> None:
        self._runtime, self._chunk, self._recipient = runtime, chunk, recipient
        self._wants, self._results, self._rows = wants, results, chunk.rows.tolist()
        self._stream = runtime.answer_stream
        self._forms: dict[int, Form] = {}
        self.payloads: list[Tensor | HostArray | None] = [None] * len(wants)

    def transform(self, rows: Ints, layouts: Ints) -> None:
        """Blocks until the pixels are copied."""
        runtime, wants, has_kernels = self._runtime, self._wants, self._runtime.device.has_kernels
        wanted = [at for at, want in enumerate(wants) if want.payload is not Payload.NOTHING]
        transforms = {at: spec for at in wanted if (spec := wants[at].transform) is not None}
        self._addresses = dict(enumerate(layouts[:, ADDRESS].tolist()))
        if len(transforms) < len(wanted):
            sides, depths = layouts[:, SIDES].tolist(), CHANNELS[layouts[:, MODE]].tolist()
            for at in wanted:
                if at not in transforms:
                    (height, width), depth = sides[at], depths[at]
                    self._forms[at] = (height, width, depth), UINT8, height * width * depth
        outputs = None  # which keeps their memory
        if transforms and has_kernels:
            outputs = SeparateOutputs(runtime, layouts[:, :IMAGE_WORDS], transforms)
            self._forms |= outputs.forms
        else:
            for at in transforms:
                self._lease(at)
        forms, largest = self._forms, runtime.transfers.largest_piece - aligned(HEADROOM)
        sizes = {self._rows[at]: form[2] for at, form in forms.items()}
        for row, refusal in self._recipient.admit(sizes).items():
            self._fail(self._rows.index(row), refusal)
        if outputs:
            self._make(outputs, largest)
        encoded = []
        for at, (shape, dtype, size) in list(forms.items()):
            payload, spec, jpeg = wants[at]
            if payload is Payload.PIXELS and jpeg is not None and has_kernels:
                encoded.append(at)
            elif payload is not Payload.PIXELS or size > largest:
                del forms[at]
                if outputs and spec is not None:
                    self.payloads[at] = Tensor(outputs.refs[at], self._addresses[at], shape, dtype)
                else:
                    self._lease(at)
        if encoded:
            self._encode(encoded)
        if forms:
            self._download()

    def _fail(self, at: int, error: WarmpixError) -> None:
        self._forms.pop(at, None)
        self._results[at] = Result.failure(self._results[at].key, without_traceback(error))

    def _make(self, outputs: SeparateOutputs, largest: int) -> None:
        """Makes the admitted outputs. Those of up to `largest` bytes share one allocation."""
        sizes = {at: form[2] for at, form in outputs.forms.items() if at in self._forms}
        if small := [at for at, size in sizes.items() if size <= largest]:
            outputs.make(small, self._stream)
        for at, size in sizes.items():
            if size > largest:
                outputs.make([at], self._stream)
        self._addresses |= outputs.addresses
        for at, error in outputs.failures.items():
            self._fail(at, error)

    def _lease(self, at: int) -> None:
        runtime, slot, result = self._runtime, self._chunk.slots[at : at + 1], self._results[at]
        home = runtime.device.stream(None)
        runtime.cache.share(slot)
        self.payloads[at] = lease_of(runtime, slot, Key(result.key), result.cached, home)

    def _encode(self, places: list[int]) -> None:
        pictures = {}
        for at in places:
            height, width, channels = shape = self._forms.pop(at)[0]
            if refusal := refusal_of(height, width, channels):
                self._fail(at, InvalidArgumentError(refusal))
                continue
            pictures[at] = self._addresses[at], height, width, _GREY if channels == 1 else _RGB
            key, _, *rest = self._results[at]
            self._results[at] = Result._make((key, shape, *rest))
        files = self._files_of(pictures) if pictures else {}
        rooms = self._rooms({at: len(file) for at, file in files.items()})
        for at, file in files.items():
            if rooms is None:
                self.payloads[at] = HostArray.of_files([file])
            elif at in rooms:
                rooms[at][0][HEADROOM:] = file
                self.payloads[at] = HostArray(rooms[at][0], HEADROOM, (len(file),), UINT8)

    def _files_of(
        self, pictures: dict[int, tuple[int, int, int, int]]
    ) -> dict[int, bytes | memoryview]:
        """Encodes pictures together, or one by one if that fails, as for want of room."""
        runtime, formats = self._runtime, [f for at in pictures if (f := self._wants[at].jpeg)]
        try:
            with runtime.device.translating:
                made = runtime.encoder.encode(np.array([*pictures.values()]), formats, self._stream)
            return dict(zip(pictures, made, strict=True))
        except (OutOfMemoryError, DeviceUnavailableError) as error:  # the latter in compiling
            if len(pictures) == 1:
                self._fail(min(pictures), error)
                return {}
        files: dict[int, bytes | memoryview] = {}
        for at, picture in pictures.items():
            files |= self._files_of({at: picture})
        return files

    def _rooms(self, sizes: dict[int, int]) -> dict[int, Room] | None:
        """Asks the recipient for memory, with headroom, and fails those that get none."""
        asked = {self._rows[at]: HEADROOM + size for at, size in sizes.items()}
        if (given := self._recipient.place(asked)) is None:
            return None
        rooms = {}
        for at, room in zip(sizes, given, strict=True):
            if isinstance(room, WarmpixError):
                self._fail(at, room)
            else:
                rooms[at] = room
        return rooms

    def _download(self) -> None:
        forms, addresses, transfers = self._forms, self._addresses, self._runtime.transfers
        if (rooms := self._rooms({at: form[2] for at, form in forms.items()})) is None:
            parts = [(addresses[at], form[2]) for at, form in forms.items()]
            memories = transfers.download_many(parts, HEADROOM, self._stream)
        else:
            copies = [(rooms[at][1] + HEADROOM, addresses[at], forms[at][2]) for at in forms]
            transfers.download_to(copies, self._stream)
            memories = [rooms[at][0] for at in forms]
        for (at, (shape, dtype, _)), memory in zip(forms.items(), memories, strict=True):
            self.payloads[at] = HostArray(memory, HEADROOM, shape, dtype)


class AnswersTask(Task[None]):
    """Reports each source's outcome as soon as it is known, with the payload that is wanted.

    `keys` has those of files that the caller has hashed, and zeros in the other rows.
    """

    def __init__(
        self,
        sources: list[Any],
        options: Options,
        wants: list[Want],
        recipient: Recipient,
        keys: Ints | None = None,
    ) -> None:
        super().__init__(sources, options)
        self._wants, self._recipient, self._keys = wants, recipient, keys
        self.knows_keys = keys is not None

    def open(self, runtime: Runtime, outcomes: Outcomes) -> None:
        super().open(runtime, outcomes)
        if self._keys is not None:
            outcomes.keys |= self._keys

    def take(self, chunk: Chunk) -> None:
        """Blocks until pixels are copied."""
        runtime, rows, keys = self.runtime, chunk.rows.tolist(), self.outcomes.keys
        results = results_of(runtime.cache, keys.take(chunk.rows, 0), chunk.layouts, chunk.statuses)
        wants = [self._wants[row] for row in rows]
        fetch = _Fetch(runtime, chunk, wants, results, self._recipient)
        if any(want.payload is not Payload.NOTHING for want in wants):
            write_chunk(chunk, [fetch], runtime.answer_stream)
        chunk.release()
        outcomes = zip(results, fetch.payloads, strict=True)
        self._recipient.report(dict(zip(rows, outcomes, strict=True)))

    def note_failures(self) -> None:
        failures = self.outcomes.failures
        self._recipient.report({row: (failures.pop(row), None) for row in list(failures)})

    def finish(self) -> None:
        pass
