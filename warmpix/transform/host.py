"""The transform by Pillow itself, for images in host memory."""

import numpy as np
from PIL import Image

from warmpix.device import Stream
from warmpix.device.base import Bytes, View
from warmpix.device.host import as_array
from warmpix.transform.items import Ints
from warmpix.transform.plan import Plan, reduction_plan
from warmpix.transform.spec import Filter, Transform
from warmpix.transform.table import down_first_of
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
    size = reduction_plan([(image.height, image.width)], side).resized[0, ::-1]
    return image.resize(size.tolist(), Image.Resampling.BILINEAR)


def _content(stored: Bytes, plan: Plan, row: int, filter: Filter) -> tuple[Bytes, Ints]:
    """What the window shows of the resized image, and where in the window that begins."""
    image = _crop(Image.fromarray(stored), plan.box_start[row], plan.box[row])
    resized, start = plan.resized[row], np.maximum(plan.window_start[row], 0)
    size = np.minimum(plan.window[row], resized)
    if resized.prod() > 2 * size.prod() + _MOST_WASTED:
        rows, columns = map(range, start.tolist(), (start + size).tolist())
        down_first = bool(down_first_of(plan.part(slice(row, row + 1)))[0])
        pixels = resize_window(
            np.asarray(image), tuple(resized.tolist()), (rows, columns), filter, down_first
        )
    else:
        image = image.resize(resized[::-1].tolist(), Image.Resampling[filter.upper()])
        pixels = np.asarray(_crop(image, start, size))
    return pixels, start - plan.window_start[row]


def work_bytes(plan: Plan) -> int:
    """Of the largest image that is made on the way to any one item."""
    whole = np.minimum(plan.resized.prod(axis=1), 2 * plan.window.prod(axis=1) + _MOST_WASTED)
    return 3 * int(max(whole.max(), plan.box.prod(axis=1).max()))


class HostResampler:
    """Has CudaResampler's methods. It remembers nothing: planning is little of its time."""

    def rerun(self, *arguments: object) -> bool:
        return False

    def run(
        self,
        plan: Plan,
        spec: Transform,
        sources: Ints,
        targets: Ints,
        stream: Stream,
        remember: bool = False,
    ) -> None:
        for row, (source, target) in enumerate(
            zip(sources.tolist(), targets.tolist(), strict=True)
        ):
            stored = as_array(View(source, (*plan.image[row].tolist(), 3), np.dtype(np.uint8)))
            pixels, (top, left) = _content(stored, plan, row, spec.filter)
            window = plan.window[row].tolist()
            out = as_array(View(target, spec.shape_of(1, *window)[1:], spec.values.dtype))
            planes = out if spec.layout == "NCHW" else out.transpose(2, 0, 1)
            planes = planes[..., ::-1] if plan.flip[row] else planes
            if list(pixels.shape[:2]) != window:
                planes[:] = spec.values[:, :1, None]
                planes = planes[:, top : top + pixels.shape[0], left : left + pixels.shape[1]]
            for channel in range(3):
                levels = pixels[..., channel if spec.channels == "RGB" else 2 - channel]
                planes[channel] = spec.values[channel][levels]
