"""The view table: a row for each output, as `View` in kernels/view.cuh.

The rounding is torchvision's. Pairs are (height, width).
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import PIL
from numpy.typing import NDArray

from warmpix.device import Program
from warmpix.device.base import Ints
from warmpix.device.native import leaf
from warmpix.transform.spec import Filter, Transform

PROGRAM = Program(Path(__file__).parent / "kernels", ("view.cuh", "weights.cu", "passes.cu"))
VIEW = PROGRAM.struct("View")
SUPPORTS = {name.lower(): support for support, name in enumerate(PROGRAM.enum("Filter"))}
REDUCTION = Transform(filter="bilinear")  # of `store_size`

Views: TypeAlias = NDArray[Any]

_TILE = PROGRAM.constant("TILE")
# The order of the passes changes the rounding, and Pillow's choice depends on its version.
_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))
_PASS_RULE = (_PILLOW >= (12, 2)) + (_PILLOW >= (13, 0))


class Geometry(NamedTuple):
    """A transform's sizes as whole numbers. Zero stands for none."""

    resize_height: int
    resize_width: int
    shorter_side: int
    only_shrink: int
    crop_height: int
    crop_width: int
    support: int
    pass_rule: int


@functools.lru_cache(64)
def _geometry(resize: Any, crop: Any, filter: Filter, only_shrink: bool) -> Ints:
    sides = (0, 0, resize) if isinstance(resize, int) else (*(resize or (0, 0)), 0)
    return np.array((*sides, only_shrink, *(crop or (0, 0)), SUPPORTS[filter], _PASS_RULE))


def _tiles_of(sides: Ints) -> Ints:
    return np.asarray((-(-sides // _TILE)).prod(axis=1))


@leaf
def plan_views(views: Views, sides: Ints, boxes: Ints | None, geometry: Ints) -> int:
    """Fills in all but the source, the target and the flips. Returns the longest side of any box,
    resized image or window."""
    given = Geometry(*geometry.tolist())
    views[:] = 0
    axes, shares = views["axes"], views["starts"]
    box_start, box = (0, sides) if boxes is None else (boxes[:, :2], boxes[:, 2:])
    resized = np.full_like(box, given[:2]) if given.resize_height else box
    if given.shorter_side:
        resized = given.shorter_side * box // box.min(axis=1, keepdims=True)
    if given.only_shrink:
        resized = np.minimum(resized, box)
    window = np.full_like(box, given[4:6]) if given.crop_height else resized
    spare = resized - window
    # A crop rounds a half to even. Padding puts the odd pixel after the image.
    window_start = np.where(spare >= 0, np.rint(spare / 2).astype(np.int64), -(-spare // 2))
    axes["image"], axes["box_start"], axes["box"], axes["resized"] = sides, box_start, box, resized
    axes["window_start"], axes["window"] = window_start, window

    scale = box / resized
    reach = given.support * np.maximum(scale, 1) + 1  # a little more than the taps' reach
    start = box_start + window_start * scale
    first_used = np.minimum(np.maximum(start - reach, 0).astype(np.int64), sides - 1)
    end_used = (start + window * scale + reach + 1).astype(np.int64)
    used = np.maximum(np.minimum(end_used, sides) - first_used, 1)
    words = (((np.minimum(2 * reach, sides).astype(np.int64) + 3) & -4) + 2) * window
    axes["first_used"], axes["used"], axes["table"][:, 1] = first_used, used, words[:, 0]

    (height, width), (new_height, new_width) = box.T, resized.T
    tall = False, height > 100 * width, height - new_height > 2 * (width - new_width)
    down_first = views["down_first"] = tall[given.pass_rule] & (new_height < height)
    between = np.where(down_first[:, None] == (True, False), window, used)
    shares["weights"], shares["between"] = words.sum(axis=1), between.prod(axis=1)
    shares["tiles"] = np.column_stack([_tiles_of(between), _tiles_of(window)])
    return int(max(box.max(), resized.max(), window.max()))


def plan(sides: Ints, boxes: Ints | None, transform: Transform) -> tuple[Views, int]:
    """A view of each image, and the longest side that any has. The arrays must be C-ordered."""
    views = np.empty(len(sides), VIEW)
    geometry = _geometry(transform.resize, transform.crop, transform.filter, False)
    return views, plan_views(views, sides, boxes, geometry)


def plan_reduction(sides: Ints, side: int) -> Views:
    """Scales each image down to a shorter side of `side`. A smaller one stays as it is."""
    views = np.empty(len(sides), VIEW)
    plan_views(views, sides, None, _geometry(side, None, REDUCTION.filter, True))
    return views
