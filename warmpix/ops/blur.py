"""Blurs and convolution. kernels/blur.cuh states their arithmetic."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from warmpix.ops.geometry import padded_places
from warmpix.ops.op import KERNEL_SOURCE, Checkpoint, Floats, pixel_op
from warmpix.ops.pixels import as_image, as_pixels, input_of

MAX_BLUR_REACH = KERNEL_SOURCE.constant("MAX_BLUR_REACH")

_SIGMAS = 6.5  # beyond which a tap weighs less than 2^-30 of the centre's
_LARGEST_RADIUS = 1000  # of Pillow's blurs, as the kernel reads each tap of a box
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
    """torchvision's Gaussian blur, with the values of `blur_values`."""
    (ratio, down, across), pixels = op["values"][:3].tolist(), as_pixels(image).copy()
    columns = np.empty(pixels.swapaxes(0, 1).shape, np.float32)
    for band, blurred in _blurred_lines(pixels, ratio, int(across), checkpoint):
        columns[:, band] = blurred
    for band, blurred in _blurred_lines(columns, ratio, int(down), checkpoint):
        pixels[:, band] = np.rint(blurred)
    return as_image(pixels, image.mode)


def _box(radius: Any) -> tuple[Any, Any]:
    """Works out the reach and weight of a box. As in Pillow, its radius is a float32, or many."""
    return np.floor(radius), np.floor((1 << 24) / (2 * radius + 1))


def _gaussian_box(sigma: Any) -> tuple[Any, Any]:
    """Like `_box`, for each of the three that make a Gaussian blur."""
    variance = sigma * sigma / 3
    whole = np.floor((np.float32(np.sqrt(12 * np.float64(variance) + 1)) - 1) / 2)
    part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance)
    return _box(whole + part / (6 * (variance - (whole + 1) * (whole + 1))))


def pillow_blur_values(sigmas: Any) -> tuple[Any, ...]:
    """Gives `pillow_blur`'s values for an array of round Gaussian blurs."""
    sigmas = np.minimum(abs(sigmas), _LARGEST_RADIUS).astype(np.float32)
    return 3, *(sigmas, *_gaussian_box(sigmas)) * 2


def _values_of_one(
    boxes: int, box_of: Callable[[Any], tuple[Any, Any]], across: float, down: float
) -> tuple[float, ...] | None:
    if not (0 <= across <= _LARGEST_RADIUS and 0 <= down <= _LARGEST_RADIUS):
        return None
    first = across, *map(int, box_of(np.float32(across)))
    second = first if down == across else (down, *map(int, box_of(np.float32(down))))
    return boxes, *first, *second


def gaussian_blur_values(across: float, down: float) -> tuple[float, ...] | None:
    """Gives `pillow_blur`'s values for a GaussianBlur, or None for radii that it does not take."""
    return _values_of_one(3, _gaussian_box, across, down)


def box_blur_values(across: float, down: float) -> tuple[float, ...] | None:
    """Gives `pillow_blur`'s values for a BoxBlur, or None for radii that it does not take."""
    return _values_of_one(1, _box, across, down)


@pixel_op(
    spare=1,
    taps=lambda *values: values[0] * (2 * (values[2] + values[5]) + 6),
    probes=((0, pillow_blur_values(1.7)),),
)
def pillow_blur(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Pillow's GaussianBlur or BoxBlur.

    Its values are the boxes for each axis, and then a radius, reach and weight across, and down.
    """
    boxes, across, _, _, down, *_ = op["values"].tolist()
    kind = ImageFilter.BoxBlur if boxes == 1 else ImageFilter.GaussianBlur
    return image.filter(kind((across, down)))


@pixel_op(
    taps=lambda side, *_: side * side,
    input_sizes=lambda op: (4 * int(op["values"][0]) ** 2,),
    probes=((0, (5, 13, 0)),),
)
def convolve(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Pillow's ImageFilter.Kernel, with the values (side, divisor, offset). The side is 3 or 5.

    Its input has the weights, as float32.
    """
    side, (divisor, offset) = int(op["values"][0]), op["values"][1:3].tolist()
    weights = input_of(op, 0, side * side, dtype=np.float32).tolist()
    return image.filter(ImageFilter.Kernel((side, side), weights, divisor, offset))
