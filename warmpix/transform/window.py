"""Part of a resized image, without the rest. kernels/weights.cu gives Pillow's arithmetic.

Pillow makes a resized image whole, and a sliver's is huge when its shorter side is scaled up.
"""

import numpy as np
from numpy.typing import NDArray

from warmpix.device.base import Ints
from warmpix.transform.spec import Filter
from warmpix.transform.views import SUPPORTS

_PRECISION = 22


def _filtered(filter: Filter, x: NDArray[np.float64]) -> NDArray[np.float64]:
    x = np.abs(x)
    if filter == "bilinear":
        return np.maximum(1 - x, 0)
    far = np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)


def _taps(filter: Filter, size: int, resized: int, wanted: range) -> tuple[Ints, Ints]:
    """Places and weights, with a row for each wanted position and a column for each tap."""
    scale = size / resized
    if filter == "nearest":  # Pillow adds its steps up, rounding as it goes
        steps = np.full(wanted.stop, scale)
        steps[0] /= 2
        places = np.cumsum(steps, out=steps)[wanted.start :, None].astype(np.int64)
        return np.minimum(places, size - 1), (places < size).astype(np.int64) << _PRECISION
    stretch = max(scale, 1.0)
    support, centres = SUPPORTS[filter] * stretch, (np.array(wanted)[:, None] + 0.5) * scale
    first = np.maximum((centres - support + 0.5).astype(np.int64), 0)
    end = np.minimum((centres + support + 0.5).astype(np.int64), size)
    places = first + np.arange((end - first).max())
    weights = _filtered(filter, (places - centres + 0.5) * (1 / stretch)) * (places < end)
    weights = weights / np.cumsum(weights, axis=1)[:, -1:] * (1 << _PRECISION)
    return np.minimum(places, size - 1), (weights + np.copysign(0.5, weights)).astype(np.int64)


def resize_window(
    pixels: NDArray[np.uint8],
    resized: tuple[int, int],
    wanted: tuple[range, range],
    filter: Filter,
    down_first: bool,
) -> NDArray[np.uint8]:
    """The `wanted` rows and columns of `pixels` resized to `resized`."""
    taps = [_taps(filter, *axis) for axis in zip(pixels.shape, resized, wanted, strict=False)]
    starts = [int(places.min()) for places, _ in taps]
    pixels = pixels[starts[0] : taps[0][0].max() + 1, starts[1] : taps[1][0].max() + 1]
    for axis in (0, 1) if down_first else (1, 0):
        places, weights = taps[axis]
        lines = pixels.swapaxes(0, axis)
        total = np.full((len(places), *lines.shape[1:]), 1 << _PRECISION - 1, np.int32)
        for place, weight in zip(places.T - starts[axis], weights.T.astype(np.int32), strict=True):
            total += lines[place] * weight[:, None, None]
        pixels = (total >> _PRECISION).clip(0, 255).astype(np.uint8).swapaxes(0, axis)
    return pixels
