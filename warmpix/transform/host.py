"""The transform by Pillow itself, for images in host memory."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from warmpix.device import Stream
from warmpix.device.base import Bytes, Ints, View
from warmpix.device.host import as_array
from warmpix.transform.spec import Filter, Transform
from warmpix.transform.views import Views, plan_reduction
from warmpix.transform.window import resize_window

_MOST_WASTED = 1 << 21  # pixels that Pillow may make outside the window, beyond as many as in it


def _crop(image: Image.Image, start: Ints, size: Ints) -> Image.Image:
    """Image.crop would apply Pillow's process-wide limit on pixels."""
    (top, left), (height, width) = start.tolist(), size.tolist()
    if (left, top, width, height) == (0, 0, *image.size):
        return image
    part = Image.new("RGB", (width, height))
    part.paste(image, (-left, -top))
    return part


def reduced(image: Image.Image, side: int) -> Image.Image:
    """Scaled down as `store_size` says."""
    (view,) = plan_reduction(np.array([(image.height, image.width)]), side)
    return image.resize(view["axes"]["resized"][::-1].tolist(), Image.Resampling.BILINEAR)


def _content(view: np.void, filter: Filter) -> tuple[Bytes, Ints]:
    """What the window shows of the resized image, and where in the window that begins."""
    axes = view["axes"]
    stored = as_array(View(int(view["source"]), (*axes["image"].tolist(), 3), np.dtype(np.uint8)))
    image = _crop(Image.fromarray(stored), axes["box_start"], axes["box"])
    resized, start = axes["resized"], np.maximum(axes["window_start"], 0)
    size = np.minimum(axes["window"], resized)
    if resized.prod() > 2 * size.prod() + _MOST_WASTED:
        rows, columns = map(range, start.tolist(), (start + size).tolist())
        pixels = resize_window(
            np.asarray(image), tuple(resized.tolist()), (rows, columns), filter, view["down_first"]
        )
    else:
        image = image.resize(resized[::-1].tolist(), Image.Resampling[filter.upper()])
        pixels = np.asarray(_crop(image, start, size))
    return pixels, start - axes["window_start"]


def work_bytes(views: Views) -> int:
    """Of the largest image that is made on the way to any one view."""
    box, resized, window = (
        views["axes"][name].prod(axis=1) for name in ("box", "resized", "window")
    )
    return 3 * int(max(np.minimum(resized, 2 * window + _MOST_WASTED).max(), box.max()))


class HostResampler:
    def __init__(self, checkpoint: Callable[[], None]) -> None:
        self._checkpoint = checkpoint

    def run(self, views: Views, spec: Transform, stream: Stream) -> None:
        for view in views:
            self._checkpoint()
            pixels, (top, left) = _content(view, spec.filter)
            window = view["axes"]["window"].tolist()
            shape = spec.shape_of(1, *window)[1:]
            out = as_array(View(int(view["target"]), shape, spec.values.dtype))
            planes = out if spec.layout == "NCHW" else out.transpose(2, 0, 1)
            planes = planes[..., ::-1] if view["axes"]["reverse"][1] else planes
            if list(pixels.shape[:2]) != window:
                planes[:] = spec.values[:, :1, None]
                planes = planes[:, top : top + pixels.shape[0], left : left + pixels.shape[1]]
            for channel in range(3):
                levels = pixels[..., channel if spec.channels == "RGB" else 2 - channel]
                planes[channel] = spec.values[channel][levels]
