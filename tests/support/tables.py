"""Runs op tables on Pillow's images, with every argument of an op as a column."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.support.images import assert_same
from warmpix.core.images import CHANNELS, MODES, bytes_of
from warmpix.device import Scratch
from warmpix.ops.convert import UNCHANGED
from warmpix.ops.op import FILTERS, PixelOp
from warmpix.ops.resize.spec import ResizeSpec
from warmpix.pipeline.table import OpTable

MIXABLE = "L", "LA", "RGB", "RGBA"
SIZES = (1, 1), (2, 7), (9, 1), (5, 5), (61, 47), (33, 40)
SPREAD = 701, 403  # has several thread blocks


class Call(NamedTuple):
    """An op for one image, with what Pillow makes. `inputs` are images, arrays or None."""

    op: PixelOp
    result: Image.Image
    values: tuple = ()
    variant: int = 0
    fill: int = 0
    inputs: tuple = ()


class Resize(NamedTuple):
    result: Image.Image
    filter: str
    region: tuple | None = None


def noise(rng, mode, size):
    """A third of its values are 0 or 255, which alpha and masks treat apart."""
    levels = rng.integers(-64, 320, size[0] * size[1] * CHANNELS[MODES.index(mode)])
    return Image.frombytes(mode, size, levels.clip(0, 255).astype(np.uint8).tobytes())


def resized(image, size, filter, region=None):
    box = region and tuple(region[at] for at in (1, 0, 3, 2))
    return Resize(image.resize(size, Image.Resampling[filter.upper()], box), filter, region)


def _described(image):
    return image.height, image.width, MODES.index(image.mode)


def _add(table, rows, calls, place):
    described = np.array([_described(call.result) for call in calls])
    sizes, first = described[:, :2].copy(), calls[0]
    if isinstance(first, Resize):
        filters = np.array([FILTERS.index(call.filter) for call in calls])
        regions = first.region and np.array([call.region for call in calls], float)
        table.resize(rows, ResizeSpec(), sizes=sizes, filters=filters, regions=regions)
        return
    table.add(
        rows,
        first.op,
        *np.array([(*call.values, *[0] * 8)[:8] for call in calls], float).T,
        size=sizes,
        mode=described[:, 2],
        variant=np.array([call.variant for call in calls]),
        fill=np.array([call.fill for call in calls]),
        inputs=np.array([[*map(place, call.inputs), 0, 0][:2] for call in calls]),
    )


def assert_like_pillow(engine, cases):
    """Runs one table, and returns it. A case is an image, followed by its calls."""
    with engine._runtime.call() as runtime, ExitStack() as memory:
        stream = runtime.fallback.stream

        def allocate(size):
            return memory.enter_context(Scratch(runtime.device, [int(size)], stream))[0]

        def place(data):
            if data is None:
                return 0
            array, lead = np.frombuffer(data.tobytes(), np.uint8), isinstance(data, Image.Image)
            address = allocate(-(-(array.size + lead) // 4) * 4) + lead
            runtime.transfers.upload_array(address, array, stream)
            return address

        table = OpTable(np.array([(place(c[0]), *_described(c[0])) for c in cases]), 1 << 30)
        for turn in range(1, max(map(len, cases))):
            alike = {}
            for row, case in enumerate(cases):
                for call in case[turn : turn + 1]:
                    kind = call.op.name if isinstance(call, Call) else bool(call.region)
                    alike.setdefault(kind, []).append(row)
            for rows in alike.values():
                _add(table, np.array(rows), [cases[row][turn] for row in rows], place)
        sizes = bytes_of(table.results())
        targets = np.array([allocate(size) for size in sizes])
        table.store(table.rows, targets, UNCHANGED)
        runtime.executor.run(table, stream)
        assert not table.failures
        for (image, *calls), target, size in zip(cases, targets.tolist(), sizes, strict=True):
            runtime.transfers.download(got := np.empty(size, np.uint8), target, stream)
            note = [image, *(call._replace(result=call.result.size) for call in calls)]
            assert_same(got, np.frombuffer(calls[-1].result.tobytes(), np.uint8), str(note))
    return table
