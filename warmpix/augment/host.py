"""Augmentation of images in host memory: by Pillow itself where it is the reference."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from warmpix.augment.layout import KINDS, PADDINGS, SAMPLINGS, Records
from warmpix.device import Stream
from warmpix.device.base import View
from warmpix.device.host import as_array
from warmpix.transform.seeds import words_from

_LEVELS = np.arange(256)
_ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
    "sharpness": ImageEnhance.Sharpness,
}
_TABLES: dict[str, Callable[[float], NDArray[Any]]] = {
    "posterize": lambda bits: _LEVELS & 0xFF00 >> int(bits),
    "solarize": lambda threshold: np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS),
    "solarize_add": lambda more: np.where(_LEVELS < 128, np.clip(_LEVELS + more, 0, 255), _LEVELS),
}


def _fill_of(op: np.void) -> tuple[int, ...]:
    return tuple(int(op["fill"]).to_bytes(3, "little"))


def _places(first: int, count: int, length: int, mode: Any) -> NDArray[Any]:
    """Along a padded axis. Where the padding is a constant, they are `length`."""
    before, after = max(-first, 0), max(first + count - length, 0)
    more = {"constant_values": length} if mode == "constant" else {}
    return np.pad(np.arange(length), (before, after), mode, **more)[first + before :][:count]


def _crop(image: Image.Image, op: np.void) -> Image.Image:
    pixels, corner = np.asarray(image), op["values"][:2].astype(int).tolist()
    for axis in (op["size"] / pixels.shape[:2]).argsort().tolist():  # any that shrinks goes first
        count, mode = int(op["size"][axis]), PADDINGS[op["mode"]]
        places = _places(corner[axis], count, pixels.shape[axis], mode)
        outside, pixels = places == pixels.shape[axis], pixels.take(places, axis, mode="clip")
        pixels.swapaxes(0, axis)[outside] = _fill_of(op)
    return Image.fromarray(pixels)


def _warp(image: Image.Image, op: np.void) -> Image.Image:
    size = tuple(op["size"].tolist()[::-1]) if op["size"][0] else image.size
    sampling, matrix = Image.Resampling[SAMPLINGS[op["mode"]].upper()], op["values"].tolist()
    return image.transform(size, Image.Transform.AFFINE, matrix, sampling, fillcolor=_fill_of(op))


def _hue(image: Image.Image, op: np.void) -> Image.Image:
    table = [*((_LEVELS + int(op["values"][0])) % 256).tolist(), *range(256), *range(256)]
    return image.convert("HSV").point(table).convert("RGB")


def _blur(image: Image.Image, op: np.void) -> Image.Image:
    """As kernels/blur.cuh has it."""
    (ratio, *reaches), pixels = op["values"][:3].tolist(), np.asarray(image, np.float32)
    for axis, reach in ((1, int(reaches[1])), (0, int(reaches[0]))):
        heights = np.cumprod([1, *np.cumprod([ratio, *[ratio * ratio] * reach])[:reach]])
        weights = (heights / np.cumsum([1, *2 * heights[1:]])[-1]).astype(np.float32)
        length, total = pixels.shape[axis], np.zeros_like(pixels)
        places = _places(-reach, length + 2 * reach, length, "reflect")
        for tap in range(2 * reach + 1):
            total += weights[abs(tap - reach)] * pixels.take(places[tap : tap + length], axis)
        pixels = total
    return Image.fromarray(np.rint(pixels).astype(np.uint8))


_FLIPS = Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT
_OTHERS: dict[str, Callable[[Image.Image, Any], Image.Image]] = {
    "autocontrast": lambda image, op: ImageOps.autocontrast(image),
    "equalize": lambda image, op: ImageOps.equalize(image),
    "hue": _hue,
    "flip": lambda image, op: image.transpose(_FLIPS[op["mode"]]),
    "crop": _crop,
    "warp_pixels": _warp,
    "blur": _blur,
    "pillow_blur": lambda image, op: image.filter(ImageFilter.GaussianBlur(float(op["values"][0]))),
}


def _carry_out(image: Image.Image, op: np.void) -> Image.Image:
    kind, value = KINDS[op["kind"]], float(op["values"][0])
    if kind in _ENHANCERS:
        return _ENHANCERS[kind](image).enhance(value)
    if kind in _TABLES:
        return image.point(_TABLES[kind](value).astype(int).tolist() * 3)
    return _OTHERS[kind](image, op)


def _pixels_at(address: Any, height: int, width: int) -> NDArray[Any]:
    return as_array(View(int(address), (height, width, 3), np.dtype(np.uint8)))


class HostAugmenter:
    def __init__(self, checkpoint: Callable[[], None]) -> None:
        self._checkpoint = checkpoint

    def run_chains(self, chains: Records, ops: Records, stream: Stream) -> None:
        for chain in chains:
            image = Image.fromarray(_pixels_at(chain["source"], *chain["size"].tolist()))
            for op in ops[chain["first_op"] :][: chain["ops"]]:
                self._checkpoint()
                image = _carry_out(image, op)
            _pixels_at(chain["target"], image.height, image.width)[:] = np.asarray(image)

    def erase(self, boxes: Records, shared: Records, tables: NDArray[Any], stream: Stream) -> None:
        size, depth, planar, value_size, _, levels, per_pixel = shared[0].tolist()
        shape = (depth, *size.tolist()) if planar else (*size.tolist(), depth)
        for box in boxes:
            self._checkpoint()
            out = as_array(View(int(box["target"]), shape, np.dtype(f"u{value_size}")))
            (top, left), (height, width) = box["corner"].tolist(), box["size"].tolist()
            sides = (height, width) if per_pixel else (1, 1)
            words = words_from(box["seed"][None], depth * sides[0] * sides[1]).reshape(depth, -1)
            values = np.take_along_axis(tables, (words >> 32) * levels >> 32, axis=1)
            planes = out if planar else out.transpose(2, 0, 1)
            planes[:, top : top + height, left : left + width] = values.reshape(depth, *sides)
