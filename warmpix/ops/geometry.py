"""The ops that move whole pixels, or average cells of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warmpix.ops.op import PADDINGS, Checkpoint, pixel_op
from warmpix.ops.pixels import as_image, as_pixels, fill_of, input_of

_FLIPS = Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT
_LARGEST_CELL = 1 << 24


def padded_places(first: int, count: int, length: int, padding: Any) -> NDArray[Any]:
    """Lists the places that a stretch of a padded axis shows. Constant padding is `length`."""
    before, after = max(-first, 0), max(first + count - length, 0)
    more = {"constant_values": length} if padding == "constant" else {}
    return np.pad(np.arange(length), (before, after), padding, **more)[first + before :][:count]


@pixel_op(takes_indices=True)
def flip(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Reverses the axis that is its variant."""
    return image.transpose(_FLIPS[op["variant"]])


@pixel_op(takes_indices=True)
def crop(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Cuts `size` out at (top, left). Its variant is the padding beyond the image."""
    pixels, corner = as_pixels(image), op["values"][:2].astype(int).tolist()
    for axis in (op["size"] / pixels.shape[:2]).argsort().tolist():  # any that shrinks goes first
        count, padding = int(op["size"][axis]), PADDINGS[op["variant"]]
        places = padded_places(corner[axis], count, pixels.shape[axis], padding)
        outside, pixels = places == pixels.shape[axis], pixels.take(places, axis, mode="clip")
        pixels.swapaxes(0, axis)[outside] = fill_of(op["fill"], pixels.shape[2])
    return as_image(pixels, image.mode)


@pixel_op(takes_indices=True, input_sizes=lambda op: tuple(4 * op["size"]))
def take(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Takes the rows and the columns that its two inputs list, as int32."""
    rows, columns = (input_of(op, at, int(op["size"][at]), dtype=np.int32) for at in range(2))
    return as_image(as_pixels(image)[rows][:, columns], image.mode)


@pixel_op(takes_indices=True)
def transpose(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Turns an image, or mirrors it in a diagonal. Its variant is an `Image.Transpose`, 2 to 6."""
    return image.transpose(Image.Transpose(int(op["variant"])))


@pixel_op(taps=lambda down, across, *_: np.minimum(down * across, _LARGEST_CELL))
def reduce(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Averages cells of (down, across) pixels, which must be fewer than 2^24 within the image.

    Those at the far edges may be partial, so `size` is rounded up.
    """
    down, across = op["values"][:2].astype(int).tolist()
    return image.copy() if down == across == 1 else image.reduce((across, down))
