"""Part of a resized image, without the rest, in NumPy.

It serves the libraries that need not be installed, and Pillow's slivers: Pillow makes a resized
image whole, and a sliver's is huge when its shorter side is scaled up.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmpix.transform import taps
from warmpix.transform.spec import Transform
from warmpix.transform.taps import PRECISION, Taps

_MAKERS = {
    "pillow": taps.pillow_taps,
    "torch": taps.torch_taps,
    "torch_float": taps.torch_float_taps,
}


def _terms(lines: NDArray[Any], axis: Taps) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    for places, weights in zip(axis.places.T, axis.weights.T, strict=True):
        yield lines[places], weights[:, None, None]


def _in_fixed_point(lines: NDArray[Any], axis: Taps) -> NDArray[Any]:
    total = np.full((len(axis.places), *lines.shape[1:]), 1 << PRECISION - 1, np.int32)
    for values, weights in _terms(lines, axis):
        total += values * weights
    return (total >> PRECISION).clip(0, 255).astype(np.uint8)


def _in_floats(lines: NDArray[Any], axis: Taps) -> NDArray[Any]:
    assert axis.fused is not None
    total = np.zeros((len(axis.places), *lines.shape[1:]), np.float32)
    for (values, weights), fused in zip(_terms(lines, axis), axis.fused.T, strict=True):
        total[fused] = taps.fma(values[fused], weights[fused], total[fused])
        total[~fused] += values[~fused] * weights[~fused]
    return total


def _as_opencv(lines: NDArray[Any], axis: Taps) -> NDArray[Any]:
    first, second = (values * weights for values, weights in _terms(lines, axis))
    if lines.dtype == np.uint8:
        return np.asarray((first + second) >> 4)
    return np.asarray(((first >> 16) + (second >> 16) + 2) >> 2, np.uint8)


def resize_window(
    pixels: NDArray[np.uint8],
    resized: tuple[int, int],
    wanted: tuple[range, range],
    spec: Transform,
    down_first: bool = False,
) -> NDArray[Any]:
    """The `wanted` rows and columns of `pixels` resized to `resized`.

    They are bytes, but for torch's float arithmetic, whose results have yet to be rounded.
    """
    axes = list(zip(pixels.shape, resized, wanted, strict=False))
    if spec.arithmetic == "opencv":
        both = [taps.opencv_taps(bool(number), *axis) for number, axis in enumerate(axes)]
        resample = _as_opencv
    else:
        both = [_MAKERS[spec.arithmetic](spec.filter, *axis) for axis in axes]
        resample = _in_floats if spec.arithmetic == "torch_float" else _in_fixed_point
    used = [slice(axis.places.min(), axis.places.max() + 1) for axis in both]
    result: NDArray[Any] = pixels[used[0], used[1]]
    for number in (0, 1) if down_first else (1, 0):
        axis = both[number]._replace(places=both[number].places - used[number].start)
        lines = np.ascontiguousarray(result.swapaxes(0, number))
        result = resample(lines, axis).swapaxes(0, number)
    return result
