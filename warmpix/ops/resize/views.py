"""The view table: a row for each resize, as `View` in kernels/view.cuh.

Pairs are (height, width).
"""

import math
from typing import Any, TypeAlias

import numpy as np
import PIL
from numpy.typing import NDArray

from warmpix.core.images import ADDRESS, CHANNELS, IMAGE_WORDS, MODE, MODES, SIDES
from warmpix.device.base import Ints
from warmpix.errors import TooLargeError
from warmpix.native import has_native
from warmpix.ops.op import ARITHMETICS, FILTERS, KERNEL_SOURCE, Floats
from warmpix.ops.resize.sizing import resized_sizes
from warmpix.ops.resize.spec import ResizeSpec

VIEW = KERNEL_SOURCE.struct("View")
SUPPORTS = {"nearest": 0, "box": 0.5, "bilinear": 1, "hamming": 1, "bicubic": 2, "lanczos": 3}

Views: TypeAlias = NDArray[Any]

_REACHES = np.ceil([SUPPORTS[name] for name in FILTERS]).astype(np.int64)
TORCH_VALUES = ARITHMETICS.index("torch_values")

_NEAREST, _PILLOW = FILTERS.index("nearest"), ARITHMETICS.index("pillow")
_LONGEST_SIDE = 1 << 20  # the weights of one side are worked out by one thread block
_LONGEST_RESIZED = 1 << 24  # takes a JPEG's longest sliver to a shorter side of 256
_SERIAL_TAP = 4096  # the taps of one position are taken in turn, however few pixels share them
_TILE = KERNEL_SOURCE.constant("TILE")
# The order of the passes changes the rounding, and Pillow's choice depends on its version.
_VERSION = tuple(map(int, PIL.__version__.split(".")[:2]))
_PASS_RULE = (_VERSION >= (12, 2)) + (_VERSION >= (13, 0))


@has_native
def plan_views(
    views: Views, images: Ints, boxes: Ints | None, sizes: Ints | None, numbers: Ints
) -> int:
    """Fills in what each view shows. Returns the longest side of any box, resized image or window.

    `numbers` are a ResizeSpec's. `sizes`, if given, are those to resize to.
    """
    views[:], axes, sides = 0, views["axes"], images[:, SIDES]
    resize, shorter_side, crop, rounding = numbers[:2], numbers[2], numbers[3:5], numbers[5]
    views["source"], views["mode"] = images[:, ADDRESS], images[:, MODE]
    views["filter"], views["arithmetic"], views["grey"], views["fill"] = numbers[6:]
    box_start, box = (0, sides) if boxes is None else (boxes[:, :2], boxes[:, 2:])
    resized = np.full_like(box, resize) if resize[0] else box
    if shorter_side:
        resized = shorter_side * box // box.min(axis=1, keepdims=True)
    if sizes is not None:
        resized = sizes
    window = np.full_like(box, crop) if crop[0] else resized
    spare = resized - window
    truncated = np.trunc(spare / 2)  # padding then has its odd pixel after the image
    even = np.where(spare >= 0, np.rint(spare / 2), truncated)
    axes["image"], axes["box_start"], axes["box"], axes["resized"] = sides, box_start, box, resized
    axes["window_start"], axes["window"] = (even, spare // 2, truncated)[rounding], window
    axes["region"][..., 1] = box
    return int(max(box.max(), resized.max(), window.max()))


def plan(
    images: Ints, spec: ResizeSpec, boxes: Ints | None = None, sizes: Ints | None = None
) -> tuple[Views, int]:
    """Makes a view of each image, and finds the longest side of any. The arrays must be C-ordered.

    `sizes` take the place of the spec's resize.
    """
    views = np.empty(len(images), VIEW)
    if sizes is None and not spec.resizes_plainly:
        sizes = resized_sizes(images[:, SIDES] if boxes is None else boxes[:, 2:], spec)
    longest = plan_views(views, images, boxes, sizes, spec.numbers)
    if step := spec.crop_multiple:
        axes = views["axes"]
        padding = np.maximum(axes["window"] - axes["resized"], 0)
        kept, odd = padding % step, spec.crop_rounding == "floor"
        axes["window_start"] += (padding + odd) // 2 - (kept + odd) // 2
        axes["window"] -= padding - kept
    return views, longest


def set_regions(views: Views, regions: Floats) -> None:
    """Has each view show only (top, left, bottom, right), which must lie within its box."""
    axes, edges = views["axes"], regions.reshape(-1, 2, 2).swapaxes(1, 2)
    axes["region"] = edges
    views["has_region"] = ((edges[..., 0] != 0) | (edges[..., 1] != axes["box"])).any(axis=1)


def _scales(axes: Views) -> Floats:
    """Gives the source's pixels for each resized one."""
    return np.asarray((axes["region"][..., 1] - axes["region"][..., 0]) / axes["resized"])


def axes_for(sides: Any, spec: ResizeSpec) -> Views:
    """Works out the `resized` and the `window` of whole images of these sizes."""
    images = np.zeros((len(sides), IMAGE_WORDS), np.int64)
    images[:, SIDES] = sides
    return plan(images, spec)[0]["axes"]


def is_of_values(views: Views) -> NDArray[np.bool_]:
    """Tells which views resize their conversion's floats, rather than bytes."""
    return np.asarray(views["arithmetic"] == TORCH_VALUES)


def is_wide(views: Views) -> NDArray[np.bool_]:
    """Tells which keep more than bytes between their passes."""
    return np.asarray(views["arithmetic"] >= ARITHMETICS.index("torch_float"))


@has_native
def schedule_views(views: Views, totals: Ints, pass_rule: int) -> int:
    """Fills in how each view is made, and sums their `Shares`. Returns how many are wide.

    A palette's indices cannot be mixed, so they get Pillow's nearest filter.
    """
    palettes, axes, shares = views["mode"] == MODES.index("P"), views["axes"], views["starts"]
    views["filter"][palettes], views["arithmetic"][palettes] = _NEAREST, _PILLOW
    sides, box_start, box, window = (axes[n] for n in ("image", "box_start", "box", "window"))
    scale = _scales(axes)
    reach = _REACHES[views["filter"], None] * np.maximum(scale, 1) + 1  # a little beyond the taps
    start = box_start + axes["region"][..., 0] + axes["window_start"] * scale
    first_used = np.maximum(np.maximum(start - reach, 0).astype(np.int64), box_start)
    first_used = np.minimum(first_used, sides - 1)
    end_used = np.minimum((start + window * scale + reach + 1).astype(np.int64), box_start + box)
    used = np.maximum(np.minimum(end_used, sides) - first_used, 1)
    words = (((np.minimum(2 * reach, sides).astype(np.int64) + 3) & -4) + 2) * window
    axes["first_used"], axes["used"], axes["table"][:, 1] = first_used, used, words[:, 0]

    (height, width), (new_height, new_width) = box.T, axes["resized"].T
    tall = False, height > 100 * width, height - new_height > 2 * (width - new_width)
    down_first = tall[pass_rule] & (new_height < height) & (views["arithmetic"] == _PILLOW)
    between, wide = np.where(down_first[:, None] == (True, False), window, used), is_wide(views)
    own = [words.sum(axis=1), between.prod(axis=1) * np.where(wide, CHANNELS[views["mode"]], 1)]
    own += [(-(-pixels // _TILE)).prod(axis=1) for pixels in (between, window)]
    starts, totals[:] = np.cumsum(own, axis=1) - own, np.sum(own, axis=1)
    views["down_first"], shares["tiles"] = down_first, starts[2:].T
    shares["weights"], shares["between"] = starts[:2]
    return int(wide.sum())


def lay_out(views: Views) -> tuple[list[int], int]:
    """Readies views to be made together. Returns their `Shares`, and how many are wide."""
    totals = np.empty(4, np.int64)
    wide = schedule_views(views, totals, _PASS_RULE)
    return totals.tolist(), wide


def pixels_between(views: Views) -> Floats:
    """Counts the pixels of each view's image between the two passes. What a box takes from outside
    its image counts, although only the host makes that."""
    lay_out(views)
    axes = views["axes"]
    box, window = axes["box"], axes["window"]
    spanned = np.minimum(np.ceil(window * _scales(axes)), box)
    down, across = (np.maximum(spanned, axes["used"]) * window[:, ::-1]).T
    return np.asarray(np.where(views["down_first"], across, down))


def reads_of(views: Views) -> Floats:
    """Estimates the pixels that making each view reads, on any device."""
    box, resized, window = (views["axes"][n].T.astype(float) for n in ("box", "resized", "window"))
    between, scales = pixels_between(views), _scales(views["axes"]).T
    passes = np.maximum(box[0] * box[1], between) + np.maximum(between, window[0] * window[1])
    taps = 2 * np.maximum(_REACHES[views["filter"]], 1)  # for each pixel of a pass's larger image
    return np.asarray(taps * (passes + _SERIAL_TAP * scales.sum(axis=0)) + resized.sum(axis=0))


def most_reads(longest: int) -> float:
    """Bounds `reads_of` for views of which no side is longer, whatever their filters."""
    return 6 * (2.0 * longest**2 + _SERIAL_TAP * 2 * longest) + 2 * longest


def oversized(views: Views, longest: int, limit: int) -> dict[int, TooLargeError]:
    """Refuses views, by their places. Boxes, outputs and what lies between the passes count as
    images, of up to `limit` pixels. Of a resized image, only the window is made."""
    errors: dict[int, TooLargeError] = {}
    if longest <= min(math.isqrt(limit), _LONGEST_SIDE):
        return errors
    sides = box, resized, window = [views["axes"][name] for name in ("box", "resized", "window")]
    small = np.maximum(window.prod(axis=1, dtype=float), box.prod(axis=1)) <= limit
    short = np.maximum(window, box * (resized < box)).max(axis=1) <= _LONGEST_SIDE
    between = pixels_between(views)
    fits = small & short & (resized.max(axis=1) <= _LONGEST_RESIZED) & (between <= limit)
    for at in np.flatnonzero(~fits).tolist():
        before, whole, after = (f"{pairs[at, 1]}x{pairs[at, 0]}" for pairs in sides)
        if not small[at]:
            reason = f"making {after} from {before} passes max_pixels, {limit:,}"
        elif not short[at] or between[at] <= limit:
            side = _LONGEST_RESIZED if short[at] else _LONGEST_SIDE
            reason = f"resizing {before} to {whole} passes the longest side, {side:,}"
        else:
            reason = (
                f"resizing {before} to {whole} makes {between[at]:,.0f} pixels between its two "
                f"passes; max_pixels is {limit:,}"
            )
        errors[at] = TooLargeError(reason)
    return errors
