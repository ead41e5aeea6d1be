"""The kernels' description of each item: a row of words, as `Item` in kernels/weights.cu."""

import numpy as np
import PIL
from numpy.typing import NDArray

from warmpix.transform.items import Ints
from warmpix.transform.plan import Plan
from warmpix.transform.spec import Filter

SUPPORTS = {"nearest": 0, "bilinear": 1, "bicubic": 2}  # also their numbers in weights.cu

_AXIS_FIELDS = 10
MIRRORED = _AXIS_FIELDS + 6
SOURCE, TARGET, _DOWN_FIRST, AMOUNTS = range(2 * _AXIS_FIELDS, 2 * _AXIS_FIELDS + 4)
WORDS = AMOUNTS + 4

_TILE_BITS = 5
_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))


def down_first_of(plan: Plan) -> NDArray[np.bool_]:
    """The order of the passes changes the rounding, and Pillow's choice depends on its version."""
    (height, width), (new_height, new_width) = plan.box.T, plan.resized.T
    if _PILLOW >= (13, 0):
        tall = height - new_height > 2 * (width - new_width)
    else:
        tall = (height > 100 * width) & (_PILLOW >= (12, 2))
    return np.asarray(tall & (new_height < height))


def rows_of(plan: Plan, filter: Filter) -> Ints:
    """Each row depends on its own item alone. MIRRORED, SOURCE and TARGET are left to be filled.

    The AMOUNTS are words of weights, pixels between the passes, and tiles of each pass.
    """
    scale = plan.box / plan.resized
    reach = SUPPORTS[filter] * np.maximum(scale, 1) + 1  # a little more than the taps' reach
    taps = (np.minimum(2 * reach, plan.image).astype(np.int64) + 3) & -4
    start = plan.box_start + plan.window_start * scale
    first_used = np.minimum(np.maximum(start - reach, 0).astype(np.int64), plan.image - 1)
    end_used = (start + plan.window * scale + reach + 1).astype(np.int64)
    used = np.maximum(np.minimum(end_used, plan.image) - first_used, 1)
    down_first = down_first_of(plan)
    between = used.copy(order="F")
    between[:, 1] = plan.window[:, 1]
    if down_first.any():
        between[down_first] = np.column_stack([plan.window[:, 0], used[:, 1]])[down_first]
    weights = (taps + 2) * plan.window

    rows = np.zeros((len(used), WORDS), np.int64, order="F")
    for field, pair in (*enumerate(plan[:6]), (8, first_used), (9, used)):
        rows[:, field : 2 * _AXIS_FIELDS : _AXIS_FIELDS] = pair
    rows[:, _AXIS_FIELDS + 7], rows[:, _DOWN_FIRST] = weights[:, 0], down_first
    rows[:, AMOUNTS] = weights[:, 0] + weights[:, 1]
    rows[:, AMOUNTS + 1] = between[:, 0] * between[:, 1]
    for column, size in ((AMOUNTS + 2, between), (AMOUNTS + 3, plan.window)):
        tiles = (size + (1 << _TILE_BITS) - 1) >> _TILE_BITS
        rows[:, column] = tiles[:, 0] * tiles[:, 1]
    return np.ascontiguousarray(rows)
