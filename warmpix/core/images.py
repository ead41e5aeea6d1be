"""An image in a device's memory, as a row of whole numbers.

Its bytes lie at `ADDRESS` without gaps, in the order (y, x, channel). The cache's layouts begin
with these words.
"""

import numpy as np
from numpy.typing import NDArray

ADDRESS, HEIGHT, WIDTH, MODE, IMAGE_WORDS = range(5)
SIDES = slice(HEIGHT, WIDTH + 1)

MODES = ("RGB", "L", "P", "LA", "RGBA")  # Pillow's. P has the indices alone, without the palette.
CHANNELS = np.array([3, 1, 1, 2, 4])  # of each mode

CUDA_HIGH_BYTE = "cuda_high_byte"  # the decoder of deep greyscale that the kernels made 8 bits


def bytes_of(images: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns the size of each row's pixels."""
    return np.asarray(images[:, HEIGHT] * images[:, WIDTH] * CHANNELS[images[:, MODE]])


def shape_of(image: list[int]) -> tuple[int, int, int]:
    """Returns one row's height, width and channels."""
    return image[HEIGHT], image[WIDTH], CHANNELS.item(image[MODE])
