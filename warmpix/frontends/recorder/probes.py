"""Finds out whether this process's torch rounds as the op table does.

That depends on its release and build, on the processor, and on the kernels that oneDNN and MKL
choose. Sums are compared as floats, since rounding to bytes would hide nearly all differences.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from warmpix.core.images import MODES
from warmpix.core.interrupts import checkpoint
from warmpix.device.base import address_of
from warmpix.frontends.recorder.pictures import Picture
from warmpix.frontends.recorder.scope import on_host
from warmpix.ops import tensors
from warmpix.ops.chains import run_references
from warmpix.ops.op import FILTERS, OP, PixelOp
from warmpix.ops.resize.window import resize_window

SIZE = 37, 45
MATRIX = 0.866, -0.5, 3.14, 0.45, 0.9, -2.7


@functools.cache
def _noise() -> Any:
    """Makes pixels of which some have a grey that is a whole number, and so rounds either way."""
    pixels = np.random.default_rng(0).integers(9, 250, (1 << 19, 3), np.uint8)
    whole = pixels[pixels @ [2989, 5870, 1140] % 10000 == 0]
    return np.vstack([whole, pixels])[: SIZE[0] * SIZE[1]].reshape(*SIZE, 3)


def _floats() -> Iterator[tuple[Any, Any]]:
    """Gives an image as pixels and as a batch, in both orders of memory."""
    pixels = _noise() / np.float32(7)
    batch = torch.from_numpy(pixels[None]).permute(0, 3, 1, 2)
    yield from ((pixels, batch), (pixels, batch.contiguous()))


def _are_same(pixels: Any, planes: Any) -> bool:
    return np.array_equal(pixels, planes.permute(1, 2, 0).numpy())


@functools.cache
def resizes_floats(filter: str) -> bool:
    """Tells whether the antialiased resize of float32 is the op table's."""
    with on_host():
        return filter in ("bilinear", "bicubic") and all(
            _are_same(
                resize_window(
                    pixels, size, (range(size[0]), range(size[1])), filter, "torch_float"
                ),
                functional.interpolate(batch, size, mode=filter, antialias=True)[0],
            )
            for pixels, batch in _floats()
            for size in ((7, 19), (50, 91))
        )


@functools.cache
def convolves(height: int, width: int) -> bool:
    """Tells whether three channels are convolved as by `tensor_blur`, for a kernel's size."""
    weights = np.random.default_rng(0).random((height, width), np.float32)
    reaches = (width // 2,) * 2 + (height // 2,) * 2
    with on_host():
        kernel = torch.from_numpy(weights).expand(3, 1, -1, -1)
        return all(
            _are_same(
                tensors.convolved(pixels, weights),
                functional.conv2d(functional.pad(batch, reaches, "reflect"), kernel, groups=3)[0],
            )
            for pixels, batch in _floats()
        )


@functools.cache
def warps(make_grid: Any) -> bool | None:
    """Tells whether `tensor_warp` must fuse to sample as torch does on such grids. None if it
    differs either way."""

    def is_same(is_fused: bool, size: tuple[int, int]) -> bool:
        op, (pixels, batch) = np.zeros(1, OP)[0], next(_floats())
        op["size"], op["values"] = size, tensors.warp_values(MATRIX, SIZE, "between", is_fused)
        grid = make_grid(torch.tensor(MATRIX, device="cpu").view(1, 2, 3), *SIZE[::-1], *size[::-1])
        made = functional.grid_sample(batch, grid, align_corners=False)
        return _are_same(tensors.sampled(pixels, op), made[0])

    with on_host():
        sizes = (11, 13), (40, 48), (131, 127)
        return next((way for way in (True, False) if all(is_same(way, s) for s in sizes)), None)


class Layout(NamedTuple):
    """What torch may look at in an image's strides, to choose a loop and the result's layout."""

    channels: int
    channel_stride: int | None  # None between planes
    column_stride: int
    has_row_gaps: bool
    has_plane_gaps: bool


def layout_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    (channels, height, width), (channel, row, column) = shape, strides
    gaps = row > width * column, channel > height * row
    return Layout(channels, channel if channel < 2 else None, column, *gaps)


def _by_op_table(picture: Picture, pixels: Any) -> Any:
    """Does a picture's last op."""
    if not isinstance(picture.op, PixelOp):
        rows, columns = map(range, picture.size)
        filter = FILTERS[picture.variant]
        made = resize_window(pixels, picture.size, (rows, columns), filter, picture.op)
        return np.rint(made.clip(0, 255))
    op = (ops := np.zeros(1, OP))[0]
    op["kind"], op["variant"], op["fill"] = picture.op.kind, picture.variant, picture.fill
    op["modes"] = [
        MODES.index("RGB" if one.channels > 1 else "L") for one in (picture.source, picture)
    ]
    op["sides"], op["size"], op["values"][: len(picture.values)] = (
        SIZE,
        picture.size,
        picture.values,
    )
    inputs = [np.frombuffer(data, np.uint8) for data in picture.inputs if isinstance(data, bytes)]
    op["inputs"][: len(inputs)] = list(map(address_of, inputs))
    return run_references(pixels, ops, checkpoint)


def order_if_same(
    picture: Picture, step: Callable[[Any], Any], layout: Layout
) -> tuple[int, ...] | None:
    """Compares a step on bytes with a picture's last op, which takes an image of SIZE.

    If the step makes a new tensor with the same bytes, it gives the order of its dimensions.
    """
    row = (SIZE[1] + layout.has_row_gaps) * layout.column_stride
    plane = (SIZE[0] + layout.has_plane_gaps) * row
    strides = plane if layout.channel_stride is None else layout.channel_stride, row
    with on_host():
        memory = torch.from_numpy(np.zeros(3 * plane, np.uint8))
        image = memory.as_strided((layout.channels, *SIZE), (*strides, layout.column_stride))
        for channel, own in enumerate(image):
            own.copy_(torch.from_numpy(_noise()[..., channel]))
        ours, theirs = _by_op_table(picture, image.permute(1, 2, 0).numpy()), step(image)
        if theirs is image or not _are_same(ours, theirs):
            return None
    if theirs.is_contiguous():
        return 0, 1, 2
    return (1, 2, 0) if theirs.permute(1, 2, 0).is_contiguous() else None
