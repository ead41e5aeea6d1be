"""What `add`, `get`, `read`, `batch`, `views` and `encode` make of their images."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from warmpix.api.outputs import Allocator
from warmpix.api.results import Encoded, Result
from warmpix.api.tensors import Batch, Lease, Tensor
from warmpix.codecs.jpeg.format import JpegFormat
from warmpix.core.admit import Admit, admit_all
from warmpix.device.base import Ints
from warmpix.engine.batch_writer import (
    BatchSpec,
    BatchWriter,
    specs_of_views,
    write_chunk,
    writer_for,
)
from warmpix.engine.copies import copies_of, lease_of
from warmpix.engine.file_writer import FileWriter
from warmpix.engine.outcomes import Outcomes
from warmpix.engine.resolution import Chunk, Task
from warmpix.engine.runtime import Runtime
from warmpix.frontends.transform import OnError, Transform
from warmpix.ops.seeds import Seeds, seeds_of_views
from warmpix.sources.keys import Options, keys_of


class AddTask(Task[list[Result]]):
    def finish(self) -> list[Result]:
        self.outcomes.check(skip=True)
        return self.outcomes.results()


class GetTask(Task[Lease]):
    def adopt_stream(self, runtime: Runtime) -> None:
        self.stream = runtime.device.stream(self.stream)

    def take(self, chunk: Chunk) -> None:
        chunk.keep()
        key, cached = keys_of(self.outcomes.keys)[0], chunk.was_cached(0)
        self._lease = lease_of(self.runtime, chunk.slots, key, cached, self.stream)

    def finish(self) -> Lease:
        self.outcomes.check(skip=False, name_index=False)
        return self._lease


class ReadTask(Task[list[Tensor]]):
    def __init__(self, sources: Any, options: Options, stream: object) -> None:
        super().__init__(sources, options, stream)
        self._copies: list[Tensor] = []
        self._rows: list[Ints] = []  # of each chunk

    def adopt_stream(self, runtime: Runtime) -> None:
        self.stream = runtime.stream_for_work(self.stream)

    def take(self, chunk: Chunk) -> None:
        self._copies += copies_of(self.runtime, chunk, self.stream)
        self._rows.append(chunk.rows)

    def finish(self) -> list[Tensor]:
        self.outcomes.check(skip=False)
        if len(self._rows) < 2:
            return self._copies
        return list(map(self._copies.__getitem__, np.concatenate(self._rows).argsort().tolist()))


class BatchTask(Task[list[Batch]]):
    """Makes a batch for each part of each view of each spec, valid on `stream`."""

    def __init__(
        self,
        sources: list[Any],
        options: Options,
        specs: list[BatchSpec],
        on_error: OnError,
        stream: object = None,
    ) -> None:
        super().__init__(sources, options, stream)
        self.specs, self._skips = specs, on_error == "skip"
        self._order: list[int] | None = None  # of the batches, if it is not that of the specs
        self._writers: list[BatchWriter] = []

    @classmethod
    def of_views(
        cls,
        sources: list[Any],
        options: Options,
        transforms: Sequence[Transform],
        seeds: Seeds,
        on_error: OnError,
        stream: object = None,
        out: Allocator | None = None,
        parts: Sequence[int] = (),
    ) -> Self:
        """The task of `Engine.views`."""
        own_seeds = seeds_of_views(seeds, len(sources), len(transforms))
        specs, places = specs_of_views(list(transforms), own_seeds)
        specs = [spec._replace(out=out, parts=parts) for spec in specs]
        task, each = cls(sources, options, specs, on_error, stream), len(parts) or 1
        task._order = [place * each + part for place in places.tolist() for part in range(each)]
        return task

    @property
    def plain_transform(self) -> Transform | None:
        """Its transform, if that alone decides its rows, so that they can be made with others'."""
        transform, items = self.specs[0][:2]
        has_rows = transform.output_size and not transform.is_arranged
        return transform if has_rows and items.is_plain and self._order is None else None

    def adopt_stream(self, runtime: Runtime) -> None:
        self.stream = runtime.stream_for_work(self.stream)

    def open(self, runtime: Runtime, outcomes: Outcomes) -> None:
        super().open(runtime, outcomes)
        stream, channels = self.stream, 1 if self.options.unchanged else 3
        for spec in self.specs:
            self._writers.append(writer_for(runtime, spec, outcomes, stream, channels))

    def take(self, chunk: Chunk) -> None:
        write_chunk(chunk, self._writers, self.stream)

    def finish(self) -> list[Batch]:
        for writer in self._writers:
            writer.flush()
        self.outcomes.check(skip=self._skips)
        batches = [batch for writer in self._writers for batch in writer.take_batches()]
        return batches if self._order is None else [batches[place] for place in self._order]

    def close(self) -> None:
        if self._writers:
            with self._writers.pop():
                self.close()


class EncodeTask(Task[Encoded]):
    """Makes a JPEG file of each source, on a stream of the engine's."""

    def __init__(
        self,
        sources: list[Any],
        options: Options,
        spec: BatchSpec,
        format: JpegFormat,
        on_error: OnError,
        admit_files: Admit = admit_all,
    ) -> None:
        super().__init__(sources, options)
        self._spec, self._format, self._skips = spec, format, on_error == "skip"
        self._admit_files, self._scope = admit_files, ExitStack()

    def open(self, runtime: Runtime, outcomes: Outcomes) -> None:
        super().open(runtime, outcomes)
        self.stream = runtime.encode_stream
        writer = FileWriter(
            runtime, self._spec, outcomes, self.stream, self._format, self._admit_files
        )
        self._writer = self._scope.enter_context(writer)

    def take(self, chunk: Chunk) -> None:
        write_chunk(chunk, [self._writer], self.stream)

    def finish(self) -> Encoded:
        files = self._writer.take_files()
        self.outcomes.check(skip=self._skips)
        return Encoded(files, self.outcomes.results())

    def close(self) -> None:
        self._scope.close()
