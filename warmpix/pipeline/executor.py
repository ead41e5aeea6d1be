"""Carries op tables out, with the kernels or on the host."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from warmpix.core.admit import Admit, admit_all
from warmpix.core.images import ADDRESS
from warmpix.device import Scratch, Stream, Transfers
from warmpix.device.base import Ints, runs_within
from warmpix.device.dtypes import name_of
from warmpix.errors import TooLargeError
from warmpix.ops import chains, erase, pack
from warmpix.ops.convert import UNCHANGED
from warmpix.ops.launcher import Launcher
from warmpix.ops.op import KERNEL_SOURCE, Checkpoint, Records
from warmpix.ops.resize import host, launches
from warmpix.ops.resize.spec import ResizeSpec
from warmpix.ops.rounding import CheckedChains
from warmpix.pipeline.fuse import fuse
from warmpix.pipeline.stages import ChainStage, Mask, Stage, stages_of
from warmpix.pipeline.table import OpTable, Resizes

_MOST_BYTES = 1 << 31  # that the ops make of one image on its way


class _Backend(NamedTuple):
    """The four kinds of work. Each takes a Launcher first, or on the host a checkpoint."""

    chains: Callable[..., None]
    resize: Callable[..., None]
    pack: Callable[..., None]
    erase: Callable[..., None]


class Executor:
    """Runs op tables, for any number of threads. `budget` bounds the scratch of their stages."""

    def __init__(self, transfers: Transfers, budget: int, checkpoint: Checkpoint) -> None:
        self._transfers, self._budget, self._checkpoint = transfers, budget, checkpoint
        device = self._device = transfers.device
        self.kernels = device.load(KERNEL_SOURCE) if device.has_kernels else None
        self._backend = (
            _Backend(CheckedChains(device), launches.on_device, pack.on_device, erase.on_device)
            if device.has_kernels
            else _Backend(chains.on_host, host.on_host, pack.on_host, erase.on_host)
        )

    def run(self, table: OpTable, stream: Stream, admit: Admit = admit_all) -> None:
        """Makes the rows that the table stores, but for any that it adds to the table's failures.

        The work is queued on `stream`, where sources and targets must be valid. On a GPU it does
        not block. On the host, `admit` is asked for the memory that each stage takes in all.
        """
        fused, outputs = fuse(table.entries), table.outputs
        is_plain = len(fused) == 1 and table.is_stored_plainly and not table.erasures
        only = fused[0] if is_plain else None
        if isinstance(only, Resizes) and len(views := only.views) == len(outputs):
            # The usual table, which needs no planning.
            views["target"], views["conversion"] = outputs["target"], outputs["conversion"]
            if self.kernels is None:
                admit(host.work_bytes(views))
            self._backend.resize(self._context(stream), views, list(table.conversions))
            return
        wanted: Mask = outputs["target"] != 0
        stages = stages_of(table, fused, None if wanted.all() else wanted)
        run = functools.partial(self._run, table, stream, admit)
        totals = [int(stage.sizes.sum()) for stage in stages]
        if sum(totals) <= min(self._budget, _MOST_BYTES):
            run(stages, totals, wanted)
            return
        needs = np.zeros(len(wanted), np.int64)
        for stage in stages:
            needs[stage.rows] += stage.sizes
        too_large = needs > _MOST_BYTES
        wanted &= ~too_large
        rows = wanted.nonzero()[0]
        for part in runs_within(needs[rows], self._budget):
            stages = stages_of(table, fused, some := np.isin(table.rows, rows[part]))
            run(stages, [int(stage.sizes.sum()) for stage in stages], some)
        for row in too_large.nonzero()[0]:
            reason = f"augmenting it takes {needs[row]:,} bytes, and the most is {_MOST_BYTES:,}"
            table.failures[int(row)] = TooLargeError(f"{reason}; resize it first")

    def resize(
        self, images: Ints, spec: ResizeSpec, sizes: Ints, targets: Ints, stream: Stream
    ) -> None:
        """Runs a table that only resizes, for sizes that are known to be within the limits."""
        table = OpTable(images, 1 << 62)
        table.resize(table.rows, spec, sizes=sizes)
        table.store(table.rows, targets, UNCHANGED)
        if table.failures:
            raise table.failures[min(table.failures)]
        self.run(table, stream)

    def _context(self, stream: Stream) -> Launcher | Checkpoint:
        if self.kernels is None:
            return self._checkpoint
        return Launcher(self._transfers, self.kernels, stream, self._budget)

    def _run(
        self,
        table: OpTable,
        stream: Stream,
        admit: Admit,
        stages: list[Stage],
        totals: list[int],
        wanted: Mask,
    ) -> None:
        backend, outputs, conversions = self._backend, table.outputs, list(table.conversions)
        context = self._context(stream)
        addresses, unwritten = table.images[:, ADDRESS].copy(), wanted.copy()
        with ExitStack() as memory:
            for stage, total in zip(stages, totals, strict=True):
                self._checkpoint()
                rows, sizes, start = stage.rows, stage.sizes, 0
                if self.kernels is None:
                    work = 0 if isinstance(stage, ChainStage) else host.work_bytes(stage.views)
                    admit(sum(totals) + work)
                if total:
                    (start,) = memory.enter_context(Scratch(self._device, [total], stream))
                if isinstance(stage, ChainStage):
                    chains.place_chains(stage.chains, addresses[rows], start)
                    addresses[rows] = stage.chains["target"]
                    backend.chains(context, stage.chains, stage.ops)
                    continue
                targets, numbers = outputs["target"][rows], outputs["conversion"][rows]
                if total:
                    targets = np.where(sizes, sizes.cumsum() - sizes + start, targets)
                    numbers[sizes > 0] = len(conversions)
                views = stage.views
                views["source"], views["target"] = addresses[rows], targets
                views["conversion"], addresses[rows], unwritten[rows] = numbers, targets, sizes
                backend.resize(context, views, [*conversions, UNCHANGED] if total else conversions)
            if len(rows := unwritten.nonzero()[0]):
                backend.pack(context, _pieces(table, rows, addresses), conversions)
        if table.erasures and (erasures := _erasures(table, wanted)):
            backend.erase(context, *erasures)


def _pieces(table: OpTable, rows: Ints, addresses: Ints) -> Records:
    """Completes the outputs of rows whose last images lie at `addresses`."""
    pieces, sides = table.outputs.take(rows), table.sides[rows]
    pieces["source"], pieces["sides"] = addresses[rows], sides
    pieces["mode"] = table.modes[rows]
    pieces["cell"] = np.where(pieces["cell"], pieces["cell"], sides)
    for name in ("cells", "merge", "frames"):
        pieces[name] = np.maximum(pieces[name], 1)
    return pieces


def _erasures(table: OpTable, wanted: Mask) -> tuple[Records, bytes] | None:
    """Completes the boxes of those rows, each row's together, and joins the tables of values."""
    conversions, parts, tables = list(table.conversions), [], bytearray()
    starts: dict[int, tuple[int, object]] = {}  # by the id of values, which it keeps alive
    for owners, boxes, values_for in table.erasures:
        owners, boxes = owners[wanted[owners]], boxes.compress(wanted[owners])
        if not len(owners):
            continue
        conversion = conversions[table.outputs["conversion"][owners[0]]]
        values = values_for(name_of(conversion.values.dtype), conversion.depth)
        if id(values) not in starts:
            starts[id(values)] = len(tables), values
            tables += values.tobytes() + bytes(-values.nbytes % 8)
        boxes["target"], boxes["sides"] = table.outputs["target"][owners], table.sides[owners]
        boxes["depth"], boxes["levels"] = values.shape
        boxes["planar"], boxes["value_size"] = conversion.planar, values.itemsize
        boxes["table"] = starts[id(values)][0]
        parts.append(boxes)
    if len(parts) < 2:
        return (parts[0], bytes(tables)) if parts else None
    boxes = np.concatenate(parts)
    return boxes.take(boxes["target"].argsort(kind="stable")), bytes(tables)
