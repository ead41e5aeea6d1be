"""Folds crops and flips into a neighbouring resize, wherever the bytes stay the same.

A resize cuts its box out first, and has a window on its result, which it may reverse. Those cost it
nothing, while each op of its own would be one more pass over the image. A flip before a resize
stays, as the weights need not be symmetric to the last bit.
"""

import numpy as np

from warmpix.device.base import Ints
from warmpix.ops.geometry import crop, flip
from warmpix.ops.op import PADDINGS
from warmpix.ops.resize.views import Views, is_of_values
from warmpix.pipeline.table import Entry, PixelOps, Resizes

_CONSTANT = PADDINGS.index("constant")


def corners_of(crops: PixelOps) -> Ints:
    """Lists each crop's (top, left)."""
    corners = np.empty_like(crops.size)
    corners[:, 0], corners[:, 1] = crops.values[:2]
    return corners


def _places(rows: Ints, resizes: Resizes) -> Ints | None:
    """Finds the views of these rows, if all have one."""
    if resizes.rows[-1] < len(resizes.rows):  # they count from zero
        return rows if rows[-1] < len(resizes.rows) else None
    places = resizes.rows.searchsorted(rows)
    return places if np.array_equal(resizes.rows.take(places, mode="clip"), rows) else None


def _is_within(corners: Ints, sizes: Ints, sides: Ints) -> bool:
    return bool(corners.min() >= 0 and (corners + sizes <= sides).all())


def _fold_before(before: Entry, resizes: Resizes) -> bool:
    """Makes a crop the resize's box. What a box takes from outside its image is black."""
    if isinstance(before, Resizes) or before.op is not crop:
        return False
    if (at := _places(before.rows, resizes)) is None:
        return False
    axes, corners = resizes.views["axes"], corners_of(before)
    is_black = (before.variant == _CONSTANT) & (before.fill == 0)
    if (of_values := is_of_values(resizes.views)[at]).any():  # where black need not be zero
        is_black = is_black & ~of_values
    if is_black is not True:
        is_inside = ((corners >= 0) & (corners + before.size <= before.sides)).all(axis=1)
        if not (is_black | is_inside).all():
            return False
    if not _is_within(axes["box_start"][at], axes["box"][at], before.size):
        return False
    axes["box_start"][at] += corners
    axes["image"][at] = before.sides
    return True


def _narrow(axes: Views, at: Ints, corners: Ints, sizes: Ints) -> bool:
    """Makes a part of the window the whole of it."""
    window = axes["window"][at]
    if not _is_within(corners, sizes, window):
        return False
    axes["window_start"][at] += np.where(axes["reverse"][at], window - sizes - corners, corners)
    axes["window"][at] = sizes
    return True


def _fold_after(resizes: Resizes, after: Entry) -> bool:
    """Makes a flip, a crop, or a view that only crops, part of the resize before it."""
    if isinstance(after, PixelOps) and after.op is not flip and after.op is not crop:
        return False
    if (at := _places(after.rows, resizes)) is None:
        return False
    axes = resizes.views["axes"]
    if isinstance(after, Resizes):
        own = after.views["axes"]
        changes = after.views["grey"] | after.views["has_region"]
        if changes.any() or (own["resized"] != own["box"]).any():
            return False
        corners, sizes = own["window_start"], own["window"]
        is_plain = _is_within(corners, sizes, own["box"])
        return is_plain and _narrow(axes, at, own["box_start"] + corners, sizes)
    if after.op is crop:
        return _narrow(axes, at, corners_of(after), after.size)
    axes["reverse"][at, after.variant] ^= 1
    return True


def fuse(entries: list[Entry]) -> list[Entry]:
    """Gives entries that make the same bytes. It leaves the given ones as they are."""
    if len(entries) < 2:
        return entries
    fused: list[Entry] = []
    for entry in entries:
        if fused and isinstance(fused[-1], Resizes) and _fold_after(fused[-1], entry):
            continue
        if isinstance(entry, Resizes):
            entry = Resizes(entry.rows, entry.views.repeat(1))  # `copy` goes field by field
            while fused and _fold_before(fused[-1], entry):
                fused.pop()
        fused.append(entry)
    return fused
