"""Two Gaussian blurs. kernels/blur.cuh states their arithmetic."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from warmpix.ops.geometry import padded_places
from warmpix.ops.op import KERNEL_SOURCE, Checkpoint, Floats, pixel_op
from warmpix.ops.pixels import as_image, as_pixels

MAX_BLUR_REACH = KERNEL_SOURCE.constant("MAX_BLUR_REACH")

_SIGMAS = 6.5  # beyond which a tap weighs less than 2^-30 of the centre's
_LARGEST_SIGMA = 1000
_BAND = 1 << 16  # pixels that NumPy works on at once


def blur_values(sigmas: Floats, size: tuple[int, int]) -> tuple[Any, ...]:
    """Works out the ratio of the weights, and the reach down and across, for a kernel's size."""
    reach = np.ceil(_SIGMAS * sigmas).astype(np.int64)
    return np.exp(-0.5 / sigmas**2), *(np.minimum(reach, side // 2) for side in size)


def _blurred_lines(
    lines: NDArray[Any], ratio: float, reach: int, checkpoint: Checkpoint
) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Blurs each line along its length. Gives a band of them at a time, transposed."""
    heights = np.cumprod([1, *np.cumprod([ratio, *[ratio * ratio] * reach])[:reach]])
    weights = (heights / np.cumsum([1, *2 * heights[1:]])[-1]).astype(np.float32)
    count, length, _ = lines.shape
    places = padded_places(-reach, length + 2 * reach, length, "reflect")
    step = max(_BAND // len(places), 1)
    for start in range(0, count, step):
        band = slice(start, start + step)
        padded = np.ascontiguousarray(lines[band].swapaxes(0, 1)[places], np.float32)
        total = np.zeros_like(padded[:length])
        for tap in range(2 * reach + 1):
            checkpoint()
            total += weights[abs(tap - reach)] * padded[tap : tap + length]
        yield band, total


@pixel_op(spare=4, taps=lambda ratio, down, across, *_: 2 * (down + across + 1))
def blur(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """torchvision's, with the values of `blur_values`."""
    (ratio, down, across), pixels = op["values"][:3].tolist(), as_pixels(image).copy()
    columns = np.empty(pixels.swapaxes(0, 1).shape, np.float32)
    for band, blurred in _blurred_lines(pixels, ratio, int(across), checkpoint):
        columns[:, band] = blurred
    for band, blurred in _blurred_lines(columns, ratio, int(down), checkpoint):
        pixels[:, band] = np.rint(blurred)
    return as_image(pixels, image.mode)


def pillow_blur_values(sigmas: Any) -> tuple[Any, ...]:
    """Works out sigma, and the reach and weight of each box. All is in float, as in Pillow."""
    sigmas = np.minimum(abs(sigmas), _LARGEST_SIGMA).astype(np.float32)
    variance = sigmas * sigmas / 3  # of one box
    length = np.sqrt(12 * variance.astype(np.float64) + 1).astype(np.float32)
    whole = np.floor((length - 1) / 2)
    part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance)
    radius = whole + part / (6 * (variance - (whole + 1) * (whole + 1)))
    return sigmas, radius.astype(np.int64), np.trunc(np.float32(1 << 24) / (2 * radius + 1))


@pixel_op(
    spare=1,
    taps=lambda sigma, reach, weight, *_: 6 * (2 * reach + 3),
    probes=((0, pillow_blur_values(1.7)),),
)
def pillow_blur(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Pillow's, with the values of `pillow_blur_values`."""
    return image.filter(ImageFilter.GaussianBlur(float(op["values"][0])))
