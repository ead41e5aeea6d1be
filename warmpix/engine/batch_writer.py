"""The work behind `Engine.batch`: each chunk's images go through an op table into the output."""

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol, Self

import numpy as np

from warmpix.api.outputs import Allocator, open_output
from warmpix.api.tensors import Batch, MemoryRef
from warmpix.cache.columns import originals_of
from warmpix.core.admit import Admit, AdmitPeak, admit_all, check_bytes, check_pixels
from warmpix.core.images import ADDRESS, CHANNELS, IMAGE_WORDS, MODE, SIDES, bytes_of
from warmpix.device import Scratch, Stream
from warmpix.device.base import Ints, aligned
from warmpix.engine.outcomes import Outcomes
from warmpix.engine.resolution import Chunk
from warmpix.engine.runtime import Runtime
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.arrangement import (
    Arrangement,
    misfit,
    other_channels,
    other_size,
    stored_shape,
)
from warmpix.frontends.items import Items, Share
from warmpix.frontends.program import Program, in_each_copy
from warmpix.frontends.transform import Transform
from warmpix.ops.convert import UNCHANGED
from warmpix.ops.seeds import Words
from warmpix.pipeline.table import OpTable
from warmpix.pipeline.tracing import geometry_table
from warmpix.pipeline.work import Cost, WorkLimit, cost_of


class BatchSpec(NamedTuple):
    transform: Transform
    items: Items
    out: object = None
    admit: Admit = admit_all
    share: Share | None = None
    views: int = 1  # of each source; the items are those of one view after another
    parts: Sequence[int] = ()  # lengths of runs of sources that each become a batch; not arranged


class _Trace:
    """Keeps what the geometry of `count` outputs follows from, until someone asks for it."""

    def __init__(self, program: Program, count: int) -> None:
        self._program, self._count = program, count
        self.seen: list[tuple[Ints, Ints]] = []  # outputs, and the layouts of their sources
        self.tables: list[tuple[Ints, OpTable]] = []
        self._all: Ints | None = None

    def geometry(self, sources: Ints, first_output: int) -> Ints:
        if self._all is None:
            originals, program = np.ones((self._count, 2), np.int64), self._program
            for outputs, layouts in self.seen:
                originals[outputs] = originals_of(layouts)
            kinds = program.has_steps, program.has_geometry
            self._all = geometry_table(originals, self.tables, *kinds)
        return self._all[sources + first_output]


class BatchWriter:
    """Writes a batch. In its `with` block: `transform` for each chunk, `flush`, `take_batches`.

    It queues its work on `stream`. `channels` is the least that the images are expected to have.
    """

    def __init__(
        self, runtime: Runtime, spec: BatchSpec, outcomes: Outcomes, stream: Stream, channels: int
    ) -> None:
        self._runtime, self._spec, self._outcomes, self._stream = runtime, spec, outcomes, stream
        self._transform, self._program = spec.transform, Program(spec.transform, spec.items)
        self._count, self._sources = spec.items.count, spec.items.count // spec.views
        self._share = spec.share or Share(range(self._sources), self._sources)
        ends = [0, *itertools.accumulate(spec.parts or [self._sources])]
        self._parts = list(map(slice, ends, ends[1:]))
        self._limit = WorkLimit(runtime.settings.max_work, max(spec.parts or [self._share.whole]))
        self._admit_work, self._admit_output = AdmitPeak(spec.admit), AdmitPeak(spec.admit)
        self._depth, self._unseen = spec.transform.depth_for(channels), self._sources
        self._trace = _Trace(self._program, self._count * self._program.copies)
        # Outputs that have been through the program's head: numbers, images and costs.
        self._heads: list[tuple[Ints, ...]] = []
        self._heads_bytes, self._heads_memory, self._scope = 0, ExitStack(), ExitStack()
        self._memory: list[tuple[MemoryRef, int]] = []  # with its address, by view and part
        self._is_callers = not (spec.out is None or isinstance(spec.out, Allocator))
        self._prepare()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._heads_bytes:
            self._scope.push(self._heads_memory)
        self._scope.close()

    def transform(self, rows: Ints, layouts: Ints) -> None:
        """Queues the making of these sources' outputs, from images that are valid on the stream."""
        self._check_channels(rows, layouts[:, MODE])
        program, copies = self._program, self._spec.views * self._program.copies
        outputs, self._unseen = in_each_copy(rows, copies, self._sources), self._unseen - len(rows)
        layouts = layouts if copies == 1 else np.tile(layouts, (copies, 1))
        self._trace.seen.append((outputs, layouts))
        table = self._new_table(outputs, layouts[:, :IMAGE_WORDS])
        program.head(table, table.rows, outputs)
        if not (
            program.has_long_tail and (self._unseen or self._heads) and self._wait(outputs, table)
        ):
            self._complete(outputs, table)

    def _wait(self, outputs: Ints, table: OpTable) -> bool:
        """Runs a head, and leaves its tail for `flush`, if that takes little work and memory."""
        cost, budget = cost_of(table), self._runtime.round_budget
        size = int(bytes_of(table.results()).sum())
        if size > budget or not self._limit.is_slight(cost):
            return False
        if self._heads_bytes + size > budget:
            self.flush()
        self._heads_bytes += size
        rows, images = self._to_scratch(outputs, table, self._heads_memory)
        self._heads.append((outputs[rows], images, cost.reads[rows], cost.pixels[rows]))
        return True

    def flush(self) -> None:
        """Completes the outputs that wait. Sources may fail until this has returned."""
        if not self._heads:
            return
        heads, self._heads = self._heads, []
        outputs, images, reads, pixels = map(np.concatenate, zip(*heads, strict=True))
        with self._heads_memory:
            if len(outputs):
                self._complete(outputs, self._new_table(outputs, images), Cost(reads, pixels))
        self._heads_bytes = 0

    def _new_table(self, outputs: Ints, images: Ints) -> OpTable:
        table = OpTable(images, self._runtime.settings.max_pixels)
        self._trace.tables.append((outputs, table))
        return table

    def _complete(self, outputs: Ints, table: OpTable, earlier: Cost | None = None) -> None:
        self._program.tail(table, table.rows, outputs)
        self._limit.refuse(table, earlier)
        self._write(outputs, table)

    def _run(self, outputs: Ints, table: OpTable) -> None:
        def admit(size: int) -> None:
            self._admit_work(self._heads_bytes + size)

        self._runtime.executor.run(table, self._stream, admit)
        for row, error in table.failures.items():
            self._outcomes.fail(outputs.item(row) % self._sources, error)

    def _to_scratch(self, outputs: Ints, table: OpTable, scope: ExitStack) -> tuple[Ints, Ints]:
        """Runs a table into scratch that lasts for the scope. Returns the rows and their images."""
        images = table.results()
        if len(rows := table.kept()):
            sizes = aligned(bytes_of(images[rows]))
            scratch = Scratch(self._runtime.device, [int(sizes.sum())], self._stream)
            images[rows, ADDRESS] = scope.enter_context(scratch)[0] + sizes.cumsum() - sizes
            table.store(rows, images[rows, ADDRESS], UNCHANGED)
        self._run(outputs, table)
        return table.kept(), images[table.kept()]

    def _check_channels(self, rows: Ints, modes: Ints) -> None:
        if self._transform.depth == 1 or (self._depth == 3 and not np.count_nonzero(modes)):
            return
        channels, seen = CHANNELS[modes], self._trace.seen
        if not seen:
            self._depth = channels.item(0)
        for at in (channels != self._depth).nonzero()[0]:
            first = self._source_of((seen[0][0] if seen else rows)[0])
            raise other_channels((first, self._depth), (self._source_of(rows[at]), channels[at]))

    def _source_of(self, output: int) -> int:
        """Finds the place of an output's source in the whole batch."""
        return self._share.places[output % self._sources]

    def _check_output(self, size: int, sides: tuple[int, int], whole: int = 0) -> None:
        """Holds the output to the limits: its bytes here, or in the `whole` batch if that has more,
        and the pixels of one image."""
        if not self._is_callers:
            check_bytes(whole or size, self._runtime.settings.max_output_size)
        if not self._is_callers or self._transform.is_arranged:
            check_pixels(*sides, self._runtime.settings.max_pixels)
            self._admit_output(size)

    def _open(self, shape: tuple[int, ...]) -> int:
        """Takes the next batch's memory, and returns its address."""
        runtime, transform, stream = self._runtime, self._transform, self._stream
        if self._spec.out is None:
            size = math.prod(shape) * transform.values.itemsize
            memory = Scratch(runtime.device, [max(size, 1)], stream)
            ref, address = MemoryRef(runtime, stream, memory, memory.free), memory.addresses[0]
        else:
            opening = open_output(self._spec.out, runtime.device, stream, shape, transform)
            out = self._scope.enter_context(opening)
            ref, address = MemoryRef(runtime, stream, out), out.address
        self._memory.append((ref, address))
        return address

    def _prepare(self) -> None:
        """Checks the limits as far as the transform alone tells. Takes no memory."""
        raise NotImplementedError

    def _write(self, outputs: Ints, table: OpTable) -> None:
        """Runs a table whose lists lack only their stores."""
        raise NotImplementedError

    def _finish(self, kept: list[Ints]) -> list[tuple[int, ...]]:
        """Queues what is left to do for each part's sources. Returns their stored shapes."""
        raise NotImplementedError

    def take_batches(self) -> list[Batch]:
        """Completes the output, and returns a Batch for each part of each view."""
        outcomes, kept = self._outcomes, [np.arange(part.start, part.stop) for part in self._parts]
        if outcomes.failures:  # perhaps in another writer
            kept = [np.setdiff1d(own, list(outcomes.failures)) for own in kept]
        parts = list(zip(self._parts, kept, self._finish(kept), strict=True))
        written, batches = self._stream.record(), []
        memory = iter(self._memory or itertools.repeat((MemoryRef(self._runtime, self._stream), 0)))
        for view, (part, own, shape) in itertools.product(range(self._spec.views), parts):
            ref, address = next(memory)
            ref.written = written  # guard: batch-written
            table = functools.partial(self._trace.geometry, own, view * self._sources)
            results = functools.partial(outcomes.results, part)
            described = results, outcomes.keys[part], table, outcomes.decoded_by
            batches.append(Batch(ref, address, shape, self._transform, *described))
        return batches


class _RowWriter(BatchWriter):
    """Writes images of one size straight into their rows."""

    _size: tuple[int, int] | None = None  # once the output is open
    _row_bytes = 0

    def _prepare(self) -> None:
        if size := self._transform.output_size:
            self._check_rows(size)

    def _check_rows(self, size: tuple[int, int]) -> None:
        row = math.prod(size) * self._depth * self._transform.values.itemsize
        if row != self._row_bytes:
            self._check_output(self._count * row, size, self._share.whole * row)
            self._row_bytes = row

    def _open_rows(self, size: tuple[int, int]) -> None:
        self._check_rows(size)
        shape, addresses = stored_shape(self._transform, self._depth, *size), []
        for part in self._parts * self._spec.views:
            start = self._open((rows := part.stop - part.start, *shape))
            addresses.append(np.arange(start, start + rows * self._row_bytes, self._row_bytes))
        self._addresses = np.concatenate(addresses) if len(addresses) > 1 else addresses[0]
        self._size = size

    def _write(self, outputs: Ints, table: OpTable) -> None:
        if len(rows := table.kept()):
            conversion = self._transform.conversion(self._depth)
            if self._size is None:
                row = rows.item(0)
                self._first = self._source_of(outputs.item(row)), tuple(table.sides[row].tolist())
                self._open_rows(self._first[1])
            if self._transform.output_size is None:
                for row in rows[(table.sides[rows] != self._size).any(axis=1)]:
                    other = self._source_of(outputs[row]), tuple(table.sides[row].tolist())
                    raise other_size(self._first, other)
            own = outputs[rows] if table.failures else outputs
            table.store(rows, self._addresses[own], conversion)
        self._run(outputs, table)

    def _finish(self, kept: list[Ints]) -> list[tuple[int, ...]]:
        if self._size is None and (size := self._transform.output_size):
            self._open_rows(size)
        if self._outcomes.failures:
            rows = [own - part.start for own, part in zip(kept, self._parts, strict=True)]
            for (_, address), own in zip(self._memory, itertools.cycle(rows)):
                self._close_gaps(address, own)
        shape = stored_shape(self._transform, self._depth, *self._size or (0, 0))
        return [(len(own), *shape) for own in kept]

    def _close_gaps(self, address: int, rows: Ints) -> None:
        """Moves later rows up over those of skipped sources."""
        device, stream, size = self._runtime.device, self._stream, self._row_bytes
        if not len(moved := rows[rows > np.arange(len(rows))]):
            return
        with Scratch(device, [len(moved) * size], stream) as (packed,):
            at = packed
            for run in np.split(moved, (np.diff(moved) > 1).nonzero()[0] + 1):
                device.copy(at, address + run.item(0) * size, len(run) * size, stream)
                at += len(run) * size
            device.copy(address + (len(rows) - len(moved)) * size, packed, at - packed, stream)


class _ArrangingWriter(BatchWriter):
    """Pads images, cuts them up or joins them. Their places depend on all their sizes, so they
    wait in scratch, and one last table stores them all."""

    def _prepare(self) -> None:
        self._images = np.zeros((self._count * self._program.copies, IMAGE_WORDS), np.int64)
        empty = self._arrange(np.arange(0))
        self._check_output(0, empty.largest_image, self._share.whole * empty.entry_bytes)

    def _arrange(self, items: Ints) -> Arrangement:
        """Arranges the items so far, and checks the limits early, as the output only grows."""
        arrangement = Arrangement(self._transform, self._images[items, SIDES], self._depth)
        self._check_output(arrangement.nbytes, arrangement.largest_image)
        return arrangement

    def _write(self, outputs: Ints, table: OpTable) -> None:
        rows = table.kept()
        if wrong := misfit(self._transform, table.sides[rows]):
            source = self._source_of(outputs[rows[wrong[0]]])
            raise InvalidArgumentError(f"source {source} {wrong[1]}")
        self._images[outputs[rows]] = table.results()[rows]
        self._arrange(self._images[: self._count, ADDRESS].nonzero()[0])
        rows, images = self._to_scratch(outputs, table, self._scope)
        self._images[outputs[rows]] = images

    def _finish(self, kept: list[Ints]) -> list[tuple[int, ...]]:
        (items,) = kept
        arrangement = self._arrange(items)
        # As for any other transform, `out` has rows for the skipped sources too.
        spare = self._is_callers and self._transform.has_row_for_each
        address = self._open((self._count, *arrangement.shape[1:]) if spare else arrangement.shape)
        if len(items):
            outputs = in_each_copy(items, self._program.copies, self._count)
            table = OpTable(self._images[outputs], self._runtime.settings.max_pixels)
            arrangement.store(table, table.rows, address)
            self._run(outputs, table)
        return [arrangement.shape]


def specs_of_views(transforms: list[Transform], seeds: Words) -> tuple[list[BatchSpec], Ints]:
    """Groups equal views, to be made together. Also returns the place of each view's batch among
    those of the specs."""
    alike: dict[object, list[int]] = {}
    for view, transform in enumerate(transforms):
        alike.setdefault(view if transform.is_arranged else transform, []).append(view)
    specs = []
    for views in alike.values():
        own = seeds[views].reshape(-1)
        specs.append(BatchSpec(transforms[views[0]], Items(len(own), seeds=own), views=len(views)))
    return specs, np.concatenate([*alike.values()]).argsort()


class Writer(Protocol):
    def transform(self, rows: Ints, layouts: Ints) -> None: ...


def write_chunk(chunk: Chunk, writers: Sequence[Writer], stream: Stream) -> None:
    try:
        chunk.order_reads(stream)  # guard: batch-after-ready
        for writer in writers:
            writer.transform(chunk.rows, chunk.layouts)
    finally:
        chunk.release(stream.record())  # guard: batch-fenced


def writer_for(
    runtime: Runtime, spec: BatchSpec, outcomes: Outcomes, stream: Stream, channels: int = 3
) -> BatchWriter:
    kind = _ArrangingWriter if spec.transform.is_arranged else _RowWriter
    return kind(runtime, spec, outcomes, stream, channels)
