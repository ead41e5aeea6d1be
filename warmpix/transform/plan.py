"""The geometry of each item, with torchvision's rounding. Pairs are (height, width)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmpix.transform.items import Ints
from warmpix.transform.spec import Transform


class Plan(NamedTuple):
    """One row per item. The box is resized, and a window of the result is the output."""

    image: Ints
    box_start: Ints
    box: Ints
    resized: Ints
    window_start: Ints  # negative where the window is padded
    window: Ints
    flip: NDArray[np.bool_]

    def part(self, rows: slice | NDArray[np.bool_]) -> "Plan":
        return Plan._make(column[rows] for column in self)


def with_shorter_side(sizes: Ints, side: int) -> Ints:
    return np.asarray(side * sizes // np.minimum(sizes[:, :1], sizes[:, 1:]))


def make_plan(spec: Transform, sizes: Ints, boxes: Ints, flips: NDArray[np.bool_]) -> Plan:
    box = resized = boxes[:, 2:]
    if isinstance(spec.resize, int):
        resized = with_shorter_side(box, spec.resize)
    elif spec.resize is not None:
        resized = np.full_like(box, spec.resize)
    window = resized if spec.crop is None else np.full_like(box, spec.crop)
    spare = resized - window
    # A crop rounds a half to even. Padding puts the odd pixel after the image.
    start = np.where(spare >= 0, np.rint(spare / 2).astype(np.int64), -(-spare // 2))
    return Plan(sizes, boxes[:, :2], box, resized, start, window, flips)


REDUCTION = Transform(filter="bilinear")


def reduction_plan(shapes: Sequence[tuple[int, ...]], side: int) -> Plan:
    """Scales each image down to a shorter side of `side`. A smaller one stays as it is."""
    sizes = np.array(shapes)[:, :2]
    zeros, resized = np.zeros_like(sizes), np.minimum(with_shorter_side(sizes, side), sizes)
    return Plan(sizes, zeros, sizes, resized, zeros, resized, np.zeros(len(sizes), bool))
