"""Plans: op tables as flat arrays, which another process can write.

A row has a list of steps, and may start from another row's result, which then has a lower level.
Memory is named by places, which are offsets into numbered spaces, and get their addresses late.
"""

from typing import Any, NamedTuple, get_args

import numpy as np

from warmpix.core.images import IMAGE_WORDS
from warmpix.device.base import Ints
from warmpix.ops.convert import Conversion
from warmpix.ops.op import OPS, Floats
from warmpix.ops.resize.spec import Arithmetic, ResizeSpec
from warmpix.pipeline.table import OpTable

# Spaces: none, the plan's own data, its scratch, and from there on one for each of its outputs.
NOWHERE, DATA, SCRATCH, OUTPUTS = range(4)
SPACE = 1 << 36  # bytes

# A row begins as an image does, with a place for its address. Its file, if any, is that image.
FILE, LEVEL, TARGET, CONVERSION = range(IMAGE_WORDS, IMAGE_WORDS + 4)

# A step. Those of one turn and kind are added to a table together.
ROW, TURN, KIND, VARIANT, MODE, FILL = range(6)
SIZE, INPUTS, VALUES = slice(6, 8), slice(8, 10), slice(10, 18)
# Kinds, besides those of pixel ops.
RESIZES = {"pillow": -1, "torch": -2, "torch_float": -3, "region": -4, "values": -5}

_SPECS = {
    RESIZES[name]: ResizeSpec(arithmetic=name) for name in get_args(Arithmetic) if name in RESIZES
}


class Plan(NamedTuple):
    rows: Ints
    steps: Floats  # in the order of turn, kind and row
    conversions: list[Conversion]
    scratch: int  # bytes

    def table(self, which: Ints, images: Ints, spaces: Ints) -> OpTable:
        """Makes the table of some rows, in rising order. `spaces` has each space's address."""
        table, places = OpTable(images, 1 << 62), np.full(len(self.rows), -1)
        places[which] = table.rows
        owners = places[self.steps[:, ROW].astype(np.int64)]
        steps, owners = self.steps[owners >= 0], owners[owners >= 0]
        whole = steps[:, : VALUES.start].astype(np.int64)
        whole[:, INPUTS] = addresses(whole[:, INPUTS], spaces)
        changes = np.flatnonzero(np.diff(whole[:, TURN : KIND + 1], axis=0, prepend=-1).any(axis=1))
        for start, end in zip(changes, [*changes[1:], len(steps)], strict=False):
            _add(table, owners[start:end], whole[start:end], steps[start:end, VALUES])
        targets, numbers = addresses(self.rows[which, TARGET], spaces), self.rows[which, CONVERSION]
        for number in set(numbers.tolist()):
            rows = (numbers == number).nonzero()[0]
            table.store(rows, targets[rows], self.conversions[number])
        return table


def addresses(places: Ints, spaces: Ints) -> Ints:
    return np.asarray(spaces[places // SPACE] + places % SPACE)


def _add(table: OpTable, rows: Ints, whole: Ints, values: Floats) -> None:
    kind, size, variant = whole.item(0, KIND), whole[:, SIZE].copy(), whole[:, VARIANT]
    if kind in OPS:
        more: dict[str, Any] = {"mode": whole[:, MODE], "fill": whole[:, FILL]}
        table.add(
            rows, OPS[kind], *values.T, size=size, variant=variant, inputs=whole[:, INPUTS], **more
        )
    else:
        regions = values[:, :4].copy() if kind == RESIZES["region"] else None
        spec = _SPECS.get(kind, _SPECS[RESIZES["pillow"]])
        table.resize(rows, spec, None, size, variant, regions, kind == RESIZES["values"])
