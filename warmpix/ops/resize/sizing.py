"""The size that each image is resized to, by the rules of several libraries.

They differ only in how they round, so each keeps its library's order of operations in double.
Arrays have a (height, width) in each row.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from warmpix.device.base import Ints
from warmpix.ops.grids import Tiles
from warmpix.ops.op import Floats
from warmpix.ops.resize.spec import ResizeSpec

_SEARCH_START, _SEARCH_END, _SEARCH_WIDTH = 1e-5 / 10, 100.0, 1e-5  # of SigLIP2's scale


def _least(pairs: Floats) -> Floats:
    return np.asarray(np.minimum(pairs[:, :1], pairs[:, 1:]))


def _most(pairs: Floats) -> Floats:
    return np.asarray(np.maximum(pairs[:, :1], pairs[:, 1:]))


def _area(pairs: Floats) -> Floats:
    return np.asarray(pairs[:, :1] * pairs[:, 1:])


def _shorter(sides: Floats, spec: ResizeSpec) -> Floats:
    if isinstance(spec.resize, tuple):
        return np.full_like(sides, spec.resize)
    if spec.resize:
        sides = np.floor(spec.resize * sides / _least(sides))
    if spec.max_size:
        bounded = np.floor(spec.max_size * sides / _most(sides))
        return np.where(_most(sides) > spec.max_size, bounded, sides) if spec.resize else bounded
    return sides


def _detr(sides: Floats, spec: Any) -> Floats:
    short, long = _least(sides), _most(sides)
    too_long = long / short * spec.resize > spec.max_size
    exact = np.where(too_long, spec.max_size * short / long, spec.resize)
    is_short = (sides[:, 1:] < sides[:, :1]) == (False, True)
    resized = np.where(is_short, np.rint(exact), np.floor(exact * long / short))
    return np.where(short == np.rint(exact), sides, resized)


def _inside(sides: Floats, spec: Any) -> Floats:
    return sides * _least(np.asarray(spec.resize) / sides)


def _dpt(sides: Floats, spec: Any) -> Floats:
    """Takes the side's scale that is nearer to 1. The multiple rounds the result."""
    down, across = np.hsplit(np.asarray(spec.resize) / sides, 2)
    return np.asarray(np.where(abs(1 - across) < abs(1 - down), across, down) * sides)


def _patches(sides: Floats, spec: Any) -> Floats:
    """The largest scale at which the patches are few enough, found by halving."""
    patches, step = spec.patches, spec.patches.size * spec.patches.merge
    low, high = (np.full((len(sides), 1), bound) for bound in (_SEARCH_START, _SEARCH_END))
    width = _SEARCH_END - _SEARCH_START
    while width >= _SEARCH_WIDTH:
        scale, width = (low + high) / 2, width / 2
        fits = _area(np.ceil(sides * scale / step)) * patches.merge**2 <= patches.count
        low, high = np.where(fits, scale, low), np.where(fits, high, scale)
    return np.asarray(np.ceil(sides * low / step) * step)


_RULES: dict[str, Callable[[Floats, Any], Floats]] = {
    "shorter": _shorter,
    "detr": _detr,
    "longer": lambda sides, spec: np.rint(_inside(sides, spec)),
    "longer_floor": lambda sides, spec: np.floor(_inside(sides, spec)),
    "sam": lambda sides, spec: np.floor(_inside(sides, spec) + 0.5),
    "timm_longer": lambda sides, spec: np.rint(sides / _most(sides / spec.resize)),
    "timm_shorter": lambda sides, spec: np.rint(sides / _least(sides / spec.resize)),
    "patches": _patches,
    "dpt": _dpt,
}


def _fitted(sides: Floats, bounds: Any) -> Floats:
    """Pillow's `thumbnail`: the free side is rounded whichever way keeps the aspect ratio best."""
    (height, width), aspect = bounds, sides[:, 1] / sides[:, 0]

    def nearest(exact: Floats, ratio_at: Callable[[Floats], Floats]) -> Floats:
        down, up = np.maximum(np.floor(exact), 1), np.ceil(exact)
        return np.where(abs(aspect - ratio_at(down)) <= abs(aspect - ratio_at(up)), down, up)

    is_tall = width / height >= aspect
    heights = np.where(is_tall, height, nearest(width / aspect, lambda side: width / side))
    widths = np.where(is_tall, nearest(height * aspect, lambda side: side / height), width)
    fits = (sides <= bounds).all(axis=1, keepdims=True)
    return np.where(fits, sides, np.column_stack((heights, widths)))


def _to_multiple(sides: Floats, multiple: int, least: int | None, most: int | None) -> Floats:
    """Qwen2-VL's rule."""
    steps = np.rint(sides / multiple)
    rounded, area = _area(steps) * multiple**2, _area(sides)
    if least:
        steps = np.where(rounded < least, np.ceil(sides * np.sqrt(least / area) / multiple), steps)
    if most:
        steps = np.where(rounded > most, np.floor(sides / np.sqrt(area / most) / multiple), steps)
    return np.asarray(np.maximum(steps, 1) * multiple)


@functools.lru_cache(16)
def _grids(least: int, most: int) -> Ints:
    """(rows, columns), with the fewest tiles first, and of those the fewest columns."""
    grids = [(r, c) for c in range(1, most + 1) for r in range(1, most // c + 1) if r * c >= least]
    return np.array(sorted(grids, key=lambda grid: grid[0] * grid[1]))


def _tiled(sides: Floats, tiles: Tiles) -> Floats:
    """Sizes each image to its closest grid: on a tie, the last it covers over half of, else the
    first."""
    grids = _grids(tiles.least, tiles.most)
    distance = np.abs(sides[:, 1:] / sides[:, :1] - grids[:, 1] / grids[:, 0])
    closest = distance == distance.min(axis=1, keepdims=True)
    covered = closest & (_area(sides) > 0.5 * tiles.size**2 * grids.prod(axis=1))
    last = (covered * np.arange(len(grids))).max(axis=1)
    return np.asarray(grids[np.maximum(closest.argmax(axis=1), last)] * tiles.size)


def resized_sizes(sides: Ints, spec: ResizeSpec) -> Ints:
    """A side that would round to nothing becomes one pixel."""
    floats = sides.astype(np.float64)
    if spec.tiles:
        sizes = _tiled(floats, spec.tiles)
    else:
        sizes = _fitted(floats, spec.fit) if spec.fit else _RULES[spec.resize_rule](floats, spec)
    sizes = np.maximum(sizes, 1)
    if spec.multiple:
        sizes = _to_multiple(sizes, spec.multiple, spec.min_area, spec.max_area)
    return np.ascontiguousarray(sizes, np.int64)


def shrunk_sizes(sides: Ints, reduction: Any) -> Ints:
    """Scales sizes down to the reduction's shorter side, for `store_size`. Smaller ones stay."""
    return np.asarray(np.minimum(reduction.resize * sides // _least(sides), sides))
