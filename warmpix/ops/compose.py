"""The ops that bring in a second image."""

import numpy as np
from PIL import Image

from warmpix.core.images import CHANNELS
from warmpix.ops.op import Checkpoint, Floats, pixel_op
from warmpix.ops.pixels import as_image, as_pixels, ink_of, input_of


def _input_image(op: np.void, number: int, height: int, width: int, mode: str) -> Image.Image:
    return as_image(input_of(op, number, height, width, Image.getmodebands(mode)), mode)


def _bytes_of(sides: Floats, op: np.void) -> tuple[int, int]:
    """Measures an image of those sides in the op's mode, and one in mode L."""
    pixels = int(sides[0]) * int(sides[1])
    return pixels * CHANNELS.item(op["modes"][0]), pixels


@pixel_op(input_sizes=lambda op: _bytes_of(op["sides"], op)[:1], probes=((0, (1.6,)),))
def blend(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Goes from its input, of the same size and mode, towards the image, as far as its value."""
    other = _input_image(op, 0, image.height, image.width, image.mode)
    return Image.blend(other, image, float(op["values"][0]))


@pixel_op(takes_indices=True, input_sizes=lambda op: _bytes_of(op["values"][2:4], op))
def paste(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Pastes into the box (top, left, height, width), which may reach outside the image.

    Its first input is an image in the same mode, without which it pastes `fill`. Its second, if
    any, is a mask in mode L. Both have the box's size.
    """
    top, left, height, width = op["values"][:4].astype(int).tolist()
    (has_image, has_mask), result = op["inputs"], image.copy()
    above = _input_image(op, 0, height, width, image.mode) if has_image else None
    mask = _input_image(op, 1, height, width, "L") if has_mask else None
    result.paste(above or ink_of(op["fill"], image), (left, top, left + width, top + height), mask)
    return result


@pixel_op(takes_indices=True, input_sizes=lambda op: _bytes_of(op["sides"], op)[1:])
def put_band(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Replaces the channel that its value names by its input, an image in mode L."""
    pixels = as_pixels(image).copy()
    pixels[..., int(op["values"][0])] = input_of(op, 0, image.height, image.width)
    return as_image(pixels, image.mode)
