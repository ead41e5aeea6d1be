"""The task that carries a plan out."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from warmpix.core.images import ADDRESS, CHANNELS, IMAGE_WORDS, MODE, SIDES
from warmpix.device import Scratch
from warmpix.device.base import Ints
from warmpix.engine.batch_writer import write_chunk
from warmpix.engine.outcomes import Outcomes
from warmpix.engine.resolution import Chunk, Task
from warmpix.engine.runtime import Runtime
from warmpix.pipeline.plan import FILE, LEVEL, Plan, addresses
from warmpix.sources.keys import Options

_AS_STORED = Options(exif=False, mode="unchanged")


class PlanTask(Task[None]):
    """Queues a plan's work on `stream`, where its data and outputs must be valid.

    `open_memory` readies those, and gives their addresses. `pixels_of` decodes a file that the
    engine refuses, as for one of its limits, or that is not the image that the plan expects.
    """

    def __init__(
        self,
        plan: Plan,
        files: list[Any],
        stream: object,
        open_memory: Callable[[Runtime], tuple[int, list[int]]],
        pixels_of: Callable[[Any], bytes],
    ) -> None:
        super().__init__(files, _AS_STORED, stream)
        self._plan, self._open_memory, self._pixels_of = plan, open_memory, pixels_of
        self._scope, self._is_left = ExitStack(), plan.rows[:, FILE] >= 0

    def adopt_stream(self, runtime: Runtime) -> None:
        self.stream = runtime.stream_for_work(self.stream)

    def open(self, runtime: Runtime, outcomes: Outcomes) -> None:
        super().open(runtime, outcomes)
        self._spaces: Ints | None = None

    def _scratch(self, size: int) -> int:
        return self._scope.enter_context(Scratch(self.runtime.device, [size], self.stream))[0]

    def _addresses(self) -> Ints:
        """Takes the memory as late as it can, since several tasks may be open."""
        if self._spaces is None:
            data, outputs = self._open_memory(self.runtime)
            scratch = self._plan.scratch and self._scratch(self._plan.scratch)
            self._spaces = np.array([0, data, scratch, *outputs], np.int64)
        return self._spaces

    def _run(self, which: Ints, sources: Ints | int) -> None:
        images = self._plan.rows[which, :IMAGE_WORDS]
        images[:, ADDRESS] = sources
        table = self._plan.table(which, images, self._addresses())
        if not table.failures:
            self.runtime.executor.run(table, self.stream)
        if table.failures:
            raise table.failures[min(table.failures)]
        self._is_left[which] = False

    def take(self, chunk: Chunk) -> None:
        write_chunk(chunk, [self], self.stream)

    def transform(self, files: Ints, layouts: Ints) -> None:
        """Runs the rows that start from these files."""
        rows, places = self._plan.rows, np.full(len(self.sources) + 1, -1)
        places[files] = np.arange(len(files))
        which = (places[rows[:, FILE]] >= 0).nonzero()[0]
        expected, own = rows[which], layouts[places[rows[which, FILE]]]
        fits = (own[:, SIDES] == expected[:, SIDES]).all(axis=1)
        fits &= CHANNELS[own[:, MODE]] == CHANNELS[expected[:, MODE]]
        if fits.any():
            self._run(which[fits], own[fits, ADDRESS])

    def finish(self) -> None:
        self.outcomes.check(skip=True)
        rows, spaces = self._plan.rows, self._addresses()
        for file in set(rows[self._is_left, FILE].tolist()):
            pixels = self._pixels_of(self.sources[file])
            with Scratch(self.runtime.device, [len(pixels)], self.stream) as (address,):
                self.runtime.transfers.upload(address, len(pixels), [0], [pixels], self.stream)
                self._run((rows[:, FILE] == file).nonzero()[0], address)
        for level in range(1, rows[:, LEVEL].max(initial=0) + 1):
            if len(which := (rows[:, LEVEL] == level).nonzero()[0]):
                self._run(which, addresses(rows[which, ADDRESS], spaces))

    def close(self) -> None:
        self._scope.close()
