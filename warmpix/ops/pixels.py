"""Images in host memory, as the ops' references read and write them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from warmpix.core.images import CHANNELS, MODES
from warmpix.device.base import Bytes, View
from warmpix.device.host import as_array


def pixels_at(address: Any, sides: Any, mode: Any) -> Bytes:
    """Views an image's memory as (y, x, channel)."""
    shape = (*sides.tolist(), int(CHANNELS[mode]))
    return as_array(View(int(address), shape, np.dtype(np.uint8)))


def input_of(op: np.void, number: int, *shape: int, dtype: Any = np.uint8) -> NDArray[Any]:
    """Views one of an op's further inputs."""
    return as_array(View(int(op["inputs"][number]), shape, np.dtype(dtype)))


def as_image(pixels: Bytes, mode: Any) -> Image.Image:
    """Takes a mode's number or name. The image may share the array's memory."""
    name, size = mode if isinstance(mode, str) else MODES[mode], pixels.shape[1::-1]
    return Image.frombuffer(name, size, np.ascontiguousarray(pixels), "raw", name, 0, 1)


def as_pixels(image: Image.Image) -> Bytes:
    return np.atleast_3d(np.asarray(image))


def grey_of(red: Any, green: Any, blue: Any) -> Any:
    """Converts as Pillow does to mode L."""
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16


def turned_grey(image: Image.Image) -> Image.Image:
    """Puts the grey into each colour, and keeps the mode."""
    grey = {"RGB": "L", "RGBA": "LA"}.get(image.mode)
    return image.convert(grey).convert(image.mode) if grey else image


def pack_colour(colour: Any) -> int:
    """Makes a record's `fill` of red, green, blue and alpha. Without alpha it is transparent."""
    return int.from_bytes(bytes(colour), "little")


def fill_of(packed: Any, channels: int) -> tuple[int, ...]:
    """Gives the pixel that a record's `fill` stands for: in a grey image, the colour's grey."""
    *colour, alpha = int(packed).to_bytes(4, "little")
    return (*(colour if channels >= 3 else [grey_of(*colour)]), alpha)[:channels]


def ink_of(packed: Any, image: Image.Image) -> int | tuple[int, ...]:
    """Gives a record's `fill` as Pillow takes a colour for that image."""
    fill = fill_of(packed, len(image.getbands()))
    return fill if len(fill) > 1 else fill[0]
