"""Makes views of images in host memory: by Pillow itself where it is the reference."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from warmpix.core import interrupts
from warmpix.core.images import CHANNELS, MODES
from warmpix.device.base import Bytes, Ints
from warmpix.ops.convert import Conversion
from warmpix.ops.op import ARITHMETICS, FILTERS, Checkpoint, Floats
from warmpix.ops.pixels import as_image, as_pixels, fill_of, pixels_at, turned_grey
from warmpix.ops.resize.sizing import shrunk_sizes
from warmpix.ops.resize.spec import ResizeSpec
from warmpix.ops.resize.views import (
    Views,
    is_of_values,
    is_wide,
    lay_out,
    oversized,
    pixels_between,
    plan,
)
from warmpix.ops.resize.window import resize_window

_MOST_WASTED = 1 << 21  # pixels that Pillow may make outside the window, beyond as many as in it
_PREMULTIPLIED = {"LA": "La", "RGBA": "RGBa"}


def _crop(image: Image.Image, start: Ints, size: Ints) -> Image.Image:
    """Crops without Pillow's process-wide limit on pixels, which Image.crop would apply."""
    (top, left), (height, width) = start.tolist(), size.tolist()
    if (left, top, width, height) == (0, 0, *image.size):
        return image
    part = Image.new(image.mode, (width, height))
    part.paste(image, (-left, -top))
    return part


def _suits_pillow(view: np.void) -> bool:
    """Tells whether to make the whole resized image, and the whole of that between the passes."""
    box, resized, window = (view["axes"][name].tolist() for name in ("box", "resized", "window"))
    first = int(not view["down_first"])  # the axis that is resized first
    between, shown = resized[first] * box[1 - first], math.prod(map(min, window, resized))
    most = 2 * shown + _MOST_WASTED
    if math.prod(resized) > most:
        return False
    return bool(between <= max(math.prod(box), most) or math.prod(resized) <= 2 * shown)


def _resized_region(image: Image.Image, axes: Views, filter: str) -> Image.Image:
    """Premultiplies first, as Pillow would not if the rounded edges were the image's own."""
    mode, ((top, bottom), (left, right)) = image.mode, axes["region"].tolist()
    if filter != "nearest" and mode in _PREMULTIPLIED:
        image = image.convert(_PREMULTIPLIED[mode])
    size, resample = axes["resized"][::-1].tolist(), Image.Resampling[filter.upper()]
    image = image.resize(size, resample, (left, top, right, bottom))
    return image if image.mode == mode else image.convert(mode)


def _resized(image: Image.Image, view: np.void, checkpoint: Checkpoint) -> Image.Image:
    """Makes what the window shows of the resized image, without its padding."""
    axes, filter, arithmetic = (
        view["axes"],
        FILTERS[view["filter"]],
        ARITHMETICS[view["arithmetic"]],
    )
    resized, start = axes["resized"], np.maximum(axes["window_start"], 0)
    size = np.minimum(axes["window_start"] + axes["window"], resized) - start
    if size.min() <= 0:
        return Image.new(image.mode, (0, 0))
    if view["has_region"]:
        return _crop(_resized_region(image, axes, filter), start, size)
    if (resized == axes["box"]).all():
        return _crop(image, start, size)
    if arithmetic == "pillow" and _suits_pillow(view):
        image = image.resize(resized[::-1].tolist(), Image.Resampling[filter.upper()])
        return _crop(image, start, size)
    mode = working = image.mode
    if arithmetic == "pillow" and filter != "nearest" and mode in _PREMULTIPLIED:
        image = image.convert(working := _PREMULTIPLIED[mode])
    rows, columns = map(range, start.tolist(), (start + size).tolist())
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)
    how = filter, arithmetic, bool(view["down_first"]), checkpoint
    made = resize_window(pixels, tuple(resized.tolist()), (rows, columns), *how)
    if made.dtype != np.uint8:
        made = np.rint(made.clip(0, 255, made), made).astype(np.uint8)
    return as_image(made, mode) if working == mode else as_image(made, working).convert(mode)


def reduced(image: Image.Image, reduction: ResizeSpec) -> Image.Image:
    """Scales an image down as `store_size` says. Nothing on the way is larger than the image."""
    sides = np.array([(image.height, image.width)])
    sizes = shrunk_sizes(sides, reduction)
    if min(image.size) == sizes.min():
        return image
    views, _ = plan(np.array([(0, *sides[0], MODES.index(image.mode))]), reduction, sizes=sizes)
    if errors := oversized(views, max(image.size), image.height * image.width):
        raise errors[0]
    lay_out(views)
    return _resized(image, views[0], interrupts.checkpoint)


def _content(view: np.void, checkpoint: Checkpoint) -> Bytes:
    """Makes a view's window, with its padding but not yet reversed."""
    axes, mode = view["axes"], view["mode"]
    image = as_image(pixels_at(view["source"], axes["image"], mode), mode)
    image = _crop(image, axes["box_start"], axes["box"])
    image = _resized(turned_grey(image) if view["grey"] else image, view, checkpoint)
    window, channels = axes["window"].tolist(), CHANNELS[mode]
    if [image.height, image.width] == window:
        return as_pixels(image)
    pixels = np.full((*window, channels), fill_of(view["fill"], channels), np.uint8)
    if image.width:
        top, left = np.maximum(-axes["window_start"], 0)
        pixels[top : top + image.height, left : left + image.width] = as_pixels(image)
    return pixels


def _resized_values(view: np.void, conversion: Conversion, checkpoint: Checkpoint) -> Floats:
    """Makes the window of a view of values. It and the box have no padding."""
    axes = view["axes"]
    (top, left), (height, width) = axes["box_start"], axes["box"]
    pixels = pixels_at(view["source"], axes["image"], view["mode"])[top:, left:][:height, :width]
    values = conversion.values.view(np.float32)[np.arange(pixels.shape[2]), pixels]
    rows, columns = map(range, axes["window_start"], axes["window_start"] + axes["window"])
    how = FILTERS[view["filter"]], "torch_float", False, checkpoint
    return resize_window(values, tuple(axes["resized"].tolist()), (rows, columns), *how)


def work_bytes(views: Views) -> int:
    """Measures the largest image that is made on the way to any one view."""
    box, resized, window = (
        views["axes"][name].prod(axis=1) for name in ("box", "resized", "window")
    )
    between = pixels_between(views) * np.where(is_wide(views), 4, 1)
    largest = np.max([np.minimum(resized, 2 * window + _MOST_WASTED), box, between], axis=0)
    return int((largest * CHANNELS[views["mode"]]).max())


def on_host(checkpoint: Checkpoint, views: Views, conversions: Sequence[Conversion]) -> None:
    lay_out(views)
    for view, of_values in zip(views, is_of_values(views), strict=True):
        checkpoint()
        conversion, (down, across) = conversions[view["conversion"]], view["axes"]["reverse"]
        if of_values:
            pixels = _resized_values(view, conversion, checkpoint)
        else:
            pixels = conversion.in_order(_content(view, checkpoint))
        pixels = pixels[:: 1 - 2 * down, :: 1 - 2 * across]
        height, width, depth = pixels.shape
        planes = conversion.planes_at(view["target"], 1, depth, 1, height, width)
        if of_values:
            planes[:, 0, 0] = pixels.view(np.uint32).transpose(2, 0, 1)
        else:
            conversion.write(planes, pixels, checkpoint)
