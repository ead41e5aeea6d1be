"""Pillow's operations on colours.

`lookup` and `recolour` may change the mode. The others take one value, or none, and keep alpha.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from warmpix.core.images import CHANNELS, MODES
from warmpix.ops.op import KERNEL_SOURCE, Checkpoint, PixelOp, pixel_op
from warmpix.ops.pixels import as_image, as_pixels, input_of

RECOLOURINGS = tuple(name.lower() for name in KERNEL_SOURCE.enum("Recolouring"))

_LEVELS = np.arange(256)


def _colour_op(probe: float | None = None) -> Callable[[Callable[..., Image.Image]], PixelOp]:
    """Declares a function of an image in mode L or RGB, and of the op's value."""

    def declare(change: Callable[..., Image.Image]) -> PixelOp:
        @functools.wraps(change)
        def reference(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
            if not image.mode.endswith("A"):
                return change(image, float(op["values"][0]))
            result = reference(image.convert(image.mode[:-1]), op, checkpoint)
            result.putalpha(image.getchannel("A"))
            return result

        return pixel_op(probes=() if probe is None else ((0, (probe,)),))(reference)

    return declare


def _mapped(image: Image.Image, table: Any) -> Image.Image:
    return image.point(table.astype(int).tolist() * len(image.getbands()))


@_colour_op(probe=1.6)
def brightness(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


@_colour_op(probe=1.6)
def contrast(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(factor)


@_colour_op(probe=1.6)
def saturation(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Color(image).enhance(factor)


@_colour_op(probe=1.6)
def sharpness(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Sharpness(image).enhance(factor)


@_colour_op(probe=25)
def hue(image: Image.Image, shift: float) -> Image.Image:
    """Adds to the hue's byte."""
    if image.mode == "L":
        return image
    table = [*((_LEVELS + int(shift)) % 256).tolist(), *range(256), *range(256)]
    return image.convert("HSV").point(table).convert("RGB")


@_colour_op()
def posterize(image: Image.Image, bits: float) -> Image.Image:
    return _mapped(image, _LEVELS & 0xFF00 >> int(bits))


@_colour_op()
def solarize(image: Image.Image, threshold: float) -> Image.Image:
    return _mapped(image, np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS))


@_colour_op()
def solarize_add(image: Image.Image, more: float) -> Image.Image:
    return _mapped(image, np.where(_LEVELS < 128, np.clip(_LEVELS + more, 0, 255), _LEVELS))


@_colour_op()
def autocontrast(image: Image.Image, _: float) -> Image.Image:
    return ImageOps.autocontrast(image)


@_colour_op()
def equalize(image: Image.Image, _: float) -> Image.Image:
    return ImageOps.equalize(image)


@pixel_op(probes=tuple((RECOLOURINGS.index(way), ()) for way in ("to_hsv", "from_hsv")))
def recolour(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Converts RGB or RGBA to L or LA, or between RGB and HSV, which has the mode RGB here.

    Its variant is a place in RECOLOURINGS.
    """
    way = RECOLOURINGS[op["variant"]]
    if way == "grey":
        return image.convert(MODES[op["modes"][1]])
    if way == "to_hsv":
        return as_image(as_pixels(image.convert("HSV")), "RGB")
    return as_image(as_pixels(image), "HSV").convert("RGB")


@pixel_op(takes_indices=True, input_sizes=lambda op: (256 * CHANNELS[op["modes"][1]],))
def lookup(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Makes each channel of the result by a table, from the source's channel that its value names.

    Its input has 256 bytes for each channel of the result.
    """
    pixels, mode = as_pixels(image), op["modes"][1]
    tables, origins = input_of(op, 0, CHANNELS.item(mode), 256), op["values"].astype(int)
    planes = [table[pixels[..., origin]] for table, origin in zip(tables, origins, strict=False)]
    return as_image(np.dstack(planes), mode)
