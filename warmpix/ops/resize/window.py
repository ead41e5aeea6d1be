"""Part of a resized image, without the rest, in NumPy.

It serves the libraries that need not be installed, and Pillow's slivers: Pillow makes a resized
image whole, and a sliver's is huge when its shorter side is scaled up.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmpix.core import interrupts
from warmpix.ops.resize import taps
from warmpix.ops.resize.taps import PRECISION, Taps

Terms: TypeAlias = Iterator[tuple[NDArray[Any], NDArray[Any]]]  # each tap's values and weights

_BAND = 1 << 18  # values that are summed at once
_MAKERS = {
    "pillow": taps.pillow_taps,
    "torch": taps.torch_taps,
    "torch_float": taps.torch_float_taps,
}


def _terms(lines: NDArray[Any], axis: Taps, checkpoint: Callable[[], None]) -> Terms:
    for places, weights in zip(axis.places.T, axis.weights.T, strict=True):
        checkpoint()
        yield lines[places], weights[:, None, None]


def _in_fixed_point(lines: NDArray[Any], axis: Taps, terms: Terms) -> NDArray[Any]:
    total = np.full((len(axis.places), *lines.shape[1:]), 1 << PRECISION - 1, np.int32)
    for values, weights in terms:
        total += values * weights
    return (total >> PRECISION).clip(0, 255).astype(np.uint8)


def _in_floats(lines: NDArray[Any], axis: Taps, terms: Terms) -> NDArray[Any]:
    assert axis.fused is not None
    total = np.zeros((len(axis.places), *lines.shape[1:]), np.float32)
    for (values, weights), fused in zip(terms, axis.fused.T, strict=True):
        if not fused.any():
            total += values * weights
            continue
        total[fused] = taps.fma(values[fused], weights[fused], total[fused])
        total[~fused] += values[~fused] * weights[~fused]
    return total


def _as_opencv(lines: NDArray[Any], axis: Taps, terms: Terms) -> NDArray[Any]:
    first, second = (values * weights for values, weights in terms)
    if lines.dtype == np.uint8:
        return np.asarray((first + second) >> 4)
    return np.asarray(((first >> 16) + (second >> 16) + 2) >> 2, np.uint8)


def _pass(
    lines: NDArray[Any],
    axis: Taps,
    resample: Callable[[NDArray[Any], Taps, Terms], NDArray[Any]],
    checkpoint: Callable[[], None],
    transposed: bool,
) -> NDArray[Any]:
    """Resizes the first axis, a band at a time, so that only the C-ordered result is large."""
    count, step = len(axis.places), max(_BAND // lines[0].size, 1)
    for start in range(0, count, step):
        band = slice(start, start + step)
        some = Taps._make(None if array is None else array[band] for array in axis)
        made = resample(lines, some, _terms(lines, some, checkpoint))
        if not start:
            sides = (lines.shape[1], count) if transposed else (count, lines.shape[1])
            result = np.empty((*sides, lines.shape[2]), made.dtype)
        (result.swapaxes(0, 1) if transposed else result)[band] = made
    return result


def resize_window(
    pixels: NDArray[Any],
    resized: tuple[int, int],
    wanted: tuple[range, range],
    filter: str,
    arithmetic: str,
    down_first: bool = False,
    checkpoint: Callable[[], None] = interrupts.checkpoint,
) -> NDArray[Any]:
    """The `wanted` rows and columns of `pixels` resized to `resized`.

    All are bytes, but that torch's float arithmetic takes float32 too, and gives it unrounded.
    """
    axes = list(zip(pixels.shape, resized, wanted, strict=False))
    if arithmetic == "opencv":
        both = [taps.opencv_taps(bool(number), *axis) for number, axis in enumerate(axes)]
        resample = _as_opencv
    else:
        both = [_MAKERS[arithmetic](filter, *axis) for axis in axes]
        resample = _in_floats if arithmetic == "torch_float" else _in_fixed_point
    used = [slice(axis.places.min(), axis.places.max() + 1) for axis in both]
    down, across = (axis._replace(places=axis.places - axis.places.min()) for axis in both)
    first, second = (down, across) if down_first else (across, down)
    lines = np.ascontiguousarray(pixels[used[0], used[1]].swapaxes(0, int(not down_first)))
    lines = _pass(lines, first, resample, checkpoint, transposed=True)
    return _pass(lines, second, resample, checkpoint, transposed=down_first)
