"""torchvision's steps on tensors of bytes. kernels/tensors.cuh states their arithmetic.

They take the modes L and RGB, and their variant is a place in APIS. Whether the installed torch
rounds in the same way is for their user to find out.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from warmpix.core.images import CHANNELS
from warmpix.ops.op import KERNEL_SOURCE, Checkpoint, Floats, PixelOp, pixel_op
from warmpix.ops.pixels import as_image, as_pixels, fill_of, input_of
from warmpix.ops.resize.taps import fma

APIS, SAMPLINGS = (
    [name.lower() for name in KERNEL_SOURCE.enum(enum)] for enum in ("Api", "Sampling")
)
MOST_CONTRASTED = (1 << 24) // 255  # pixels

_float, _V2 = np.float32, APIS.index("v2")


def _in_floats(**traits: Any) -> Callable[[Callable[[Floats, np.void], Floats]], PixelOp]:
    """Declares a function of float32 pixels, whose result is clamped and truncated."""

    def declare(change: Callable[[Floats, np.void], Floats]) -> PixelOp:
        @functools.wraps(change)
        def reference(image: Image.Image, op: np.void, checkpoint: Checkpoint) -> Image.Image:
            made, mode = change(as_pixels(image).astype(_float), op), op["modes"][1]
            return as_image(made[..., : CHANNELS[mode]].clip(0, 255).astype(np.uint8), mode)

        return pixel_op(**traits)(reference)

    return declare


def _plus_product(op: np.void, total: Floats, a: float, b: Any) -> Floats:
    return fma(_float(a), b, total) if op["variant"] == _V2 else total + _float(a) * b


def _blend(pixels: Floats, op: np.void, base: Any) -> Floats:
    ratio = op["values"][0]
    return _plus_product(op, _float(ratio) * pixels, 1 - ratio, base)


def _grey(pixels: Floats, op: np.void) -> Floats:
    if pixels.shape[2] == 1:
        return pixels
    red, green, blue = np.dsplit(pixels, 3)
    total = _plus_product(op, _float(0.2989) * red, 0.587, green)
    return np.asarray(np.floor(_plus_product(op, total, 0.114, blue)))


@_in_floats()
def tensor_brightness(pixels: Floats, op: np.void) -> Floats:
    return _blend(pixels, op, _float(0))


@_in_floats()
def tensor_saturation(pixels: Floats, op: np.void) -> Floats:
    return _blend(pixels, op, _grey(pixels, op))


@_in_floats()
def tensor_contrast(pixels: Floats, op: np.void) -> Floats:
    """Takes images of up to MOST_CONTRASTED pixels."""
    grey = _grey(pixels, op)
    return _blend(pixels, op, grey.sum() / _float(grey.size))


@_in_floats()
def tensor_sharpness(pixels: Floats, op: np.void) -> Floats:
    image = as_image(pixels.astype(np.uint8), op["modes"][0])
    base = as_pixels(image.filter(ImageFilter.SMOOTH)).astype(_float)
    if op["variant"] == _V2:
        return _plus_product(op, pixels, 1 - op["values"][0], base - pixels)
    return _blend(pixels, op, base)


@_in_floats()
def tensor_autocontrast(pixels: Floats, op: np.void) -> Floats:
    least, most = pixels.min((0, 1)), pixels.max((0, 1))
    above, span = pixels - least, np.maximum(most - least, 1)
    made = above / (span * _float(1 / 255)) if op["variant"] == _V2 else above * (1 / span * 255)
    return np.where(most == least, pixels, made)


@_in_floats()
def tensor_hue(pixels: Floats, op: np.void) -> Floats:
    """Takes RGB only."""
    is_v2 = op["variant"] == _V2
    units = pixels * _float(1 / 255) if is_v2 else pixels / 255
    v = units.max(2, keepdims=True)
    chroma = v - units.min(2, keepdims=True)
    s = chroma / np.where(chroma, v, 1)
    r, g, b = np.dsplit((v - units) / np.where(chroma, chroma, 1), 3)
    h = np.where(r == 0, b - g, np.where(g == 0, 2 + r - b, 4 + g - r))
    h = (h * _float(1 / 6) if is_v2 else h / 6) + 1
    f, sector = np.modf((h % 1 + _float(op["values"][0])) % 1 * 6)
    rising = s * f + (1 - s) if is_v2 else 1 - s * (1 - f)
    parts = _float(1), 1 - s * f, 1 - s, 1 - s, rising, _float(1)
    return np.asarray(v * np.choose((sector.astype(int) - [0, 2, 4]) % 6, parts) * _float(255.999))


def convolved(pixels: Floats, weights: Floats) -> Floats:
    """Does `tensor_blur`, but for the rounding to bytes."""
    height, width, _ = pixels.shape
    reaches = [(side // 2, side // 2) for side in (*weights.shape, 1)]
    padded, total = np.pad(pixels, reaches, "reflect"), np.zeros_like(pixels)
    for (y, x), weight in np.ndenumerate(weights):
        total = fma(padded[y : y + height, x : x + width], weight, total)
    return total


@_in_floats(
    taps=lambda height, width, *_: height * width,
    input_sizes=lambda op: (4 * int(op["values"][:2].prod()),),
)
def tensor_blur(pixels: Floats, op: np.void) -> Floats:
    weights = input_of(op, 0, *op["values"][:2].astype(int).tolist(), dtype=_float)
    return np.asarray(np.rint(convolved(pixels, weights)))


def warp_values(matrix: Any, sides: tuple[int, int], sampling: str, is_fused: bool) -> list[float]:
    """Gives `tensor_warp`'s values for torchvision's matrix and a source's height and width."""
    scaled = np.array(matrix, _float).reshape(2, 3) / np.array(sides[::-1], _float)[:, None] * 2
    return [*scaled.ravel().tolist(), SAMPLINGS.index(sampling), is_fused]


def sampled(pixels: Floats, op: np.void) -> Floats:
    """Does `tensor_warp`, but for the rounding to bytes."""
    (height, width, channels), values = pixels.shape, op["values"].astype(_float)
    down, across = (np.arange(side, dtype=_float) - (side - 1) / 2 for side in op["size"].tolist())
    sampling = SAMPLINGS[int(values[6])]
    add = fma if values[7] else lambda a, b, total: total + a * b
    u, v = (
        fma(add(down[:, None], b, across * a) + c + 1, side / 2, -0.5).clip(-1, side)
        for (a, b, c), side in ((values[:3], width), (values[3:6], height))
    )
    fill = np.array(fill_of(op["fill"], channels), _float)
    planes = np.pad(np.dstack([pixels, np.ones_like(pixels[..., 0])]), [(0, 2), (0, 2), (0, 0)])
    if sampling == "at_nearest":
        taken = planes[np.rint(v).astype(int), np.rint(u).astype(int)]
        return np.where(taken[..., -1:], taken[..., :-1], fill)
    top, left, total = np.floor(v), np.floor(u), np.zeros((), _float)
    for row, of_row in (top, 1 - (v - top)), (top + 1, v - top):
        for column, of_column in (left, 1 - (u - left)), (left + 1, u - left):
            taken = planes[row.astype(int), column.astype(int)]
            total = fma(taken, (of_row * of_column)[..., None], total)
    made, ones = total[..., :-1], total[..., -1:]
    if sampling == "between":
        return made
    is_v2 = op["variant"] == _V2
    return np.asarray((made - fill) * ones + fill if is_v2 else made * ones + (1 - ones) * fill)


@_in_floats()
def tensor_warp(pixels: Floats, op: np.void) -> Floats:
    return np.asarray(np.rint(sampled(pixels, op)))
