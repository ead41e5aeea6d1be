"""Groups a table's ops into stages, each of which takes a few launches for all of its rows.

Stages are numbered so that chains of pixel ops are odd and resizes even. Each op goes into the
first that it can. So the longest list decides how many there are, and the number of rows does not.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmpix.core.images import CHANNELS, MODES
from warmpix.device.base import Ints, aligned
from warmpix.ops.chains import plan_chains
from warmpix.ops.op import OP, Records
from warmpix.ops.resize.views import Views, is_of_values
from warmpix.pipeline.table import Entry, OpTable, PixelOps, Resizes

Mask: TypeAlias = NDArray[np.bool_]

_PALETTE = MODES.index("P")


class ChainStage(NamedTuple):
    rows: Ints
    sizes: Ints  # of the scratch that each row needs
    chains: Records
    ops: Records


class ResizeStage(NamedTuple):
    """A view that needs no scratch writes its row's output."""

    rows: Ints
    sizes: Ints
    views: Views


Stage: TypeAlias = ChainStage | ResizeStage


def _records(entries: list[PixelOps], wanted: Mask | None) -> tuple[Ints, Records]:
    """Lists the ops that are needed, and the row of each."""
    owners = np.concatenate([entry.rows for entry in entries])
    ops, counts, start = np.zeros(len(owners), OP), [len(entry.rows) for entry in entries], 0
    ops["kind"] = np.repeat([entry.op.kind for entry in entries], counts)
    ops["sides"] = np.concatenate([entry.sides for entry in entries])
    ops["size"] = np.concatenate([entry.size for entry in entries])
    ops["modes"][:, 0] = modes = np.concatenate([entry.modes[0] for entry in entries])
    ops["modes"][:, 1] = np.concatenate([entry.modes[1] for entry in entries])
    values, variants, fills = ops["values"], ops["variant"], ops["fill"]
    for entry, count in zip(entries, counts, strict=True):
        part, op = slice(start, start := start + count), entry.op
        for place, value in enumerate(entry.values):
            values[part, place] = value
        variants[part], fills[part] = entry.variant, entry.fill
        if entry.inputs is not None:
            ops["inputs"][part] = entry.inputs
        if op.spare or op.taps:
            ops["spare"][part] = op.spare
            ops["taps"][part] = op.taps(*entry.values) if op.taps else 0
    needed = None if wanted is None else wanted[owners]
    if _PALETTE in modes:
        apply = np.repeat([entry.op.takes_indices for entry in entries], counts)
        apply |= modes != _PALETTE
        needed = apply if needed is None else needed & apply
    return (owners, ops) if needed is None else (owners[needed], ops.compress(needed))


def _sort_into(
    stages: defaultdict[int, list[tuple[Ints, Records]]],
    numbers: Ints,
    rows: Ints,
    records: Records,
) -> None:
    if len(distinct := set(numbers.tolist())) == 1:
        stages[distinct.pop()].append((rows, records))
    for number in distinct:
        stages[number].append((rows[numbers == number], records.compress(numbers == number)))


def _joined(parts: list[tuple[Ints, Records]]) -> tuple[Ints, Records]:
    if len(parts) == 1:
        return parts[0]
    rows, records = zip(*parts, strict=True)
    # As bytes, or NumPy would compare the fields of each pair.
    joined = np.concatenate([part.view(np.uint8) for part in records]).view(records[0].dtype)
    return np.concatenate(rows), joined


def stages_of(table: OpTable, fused: list[Entry], wanted: Mask | None) -> list[Stage]:
    """Plans the stages of those rows, or of all, from the table's fused entries."""
    last = np.zeros(len(table.rows), np.int64)  # each row's stage
    parts = defaultdict[int, list[tuple[Ints, Records]]](list)
    for kind, entries in itertools.groupby(fused, type):
        if kind is PixelOps:
            owners, ops = _records(list(entries), wanted)  # type: ignore[arg-type]
            last[owners] = numbers = last[owners] | 1
            _sort_into(parts, numbers, owners, ops)
            continue
        for entry in entries:
            assert isinstance(entry, Resizes)
            rows, views = entry
            if wanted is not None:
                rows, views = rows[wanted[rows]], views.compress(wanted[rows])
            last[rows] = numbers = (last[rows] | 1) + 1
            _sort_into(parts, numbers, rows, views)

    stages: list[Stage] = []
    for number in sorted(parts):
        rows, records = _joined(parts[number])
        if number % 2:
            counts, ops = np.bincount(rows), records.take(rows.argsort(kind="stable"))
            rows = counts.nonzero()[0]
            chains, sizes = plan_chains(ops, counts[rows])
            stages.append(ChainStage(rows, sizes, chains, ops))
            continue
        # A last resize converts as well, unless its image is yet to be padded or cut up.
        sizes = (last[rows] - number) | table.outputs["cells"][rows]
        if sizes.any():
            assert not sizes[is_of_values(records)].any()
            window = records["axes"]["window"]
            sizes = aligned(window[:, 0] * window[:, 1] * CHANNELS[records["mode"]]) * (sizes > 0)
        stages.append(ResizeStage(rows, sizes, records))
    return stages
