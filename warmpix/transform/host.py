"""The transform by Pillow itself, for images in host memory."""

import numpy as np
from PIL import Image

from warmpix.device import Stream
from warmpix.device.base import View
from warmpix.device.host import as_array
from warmpix.transform.items import Ints
from warmpix.transform.plan import Plan
from warmpix.transform.spec import Transform


def _crop(image: Image.Image, start: Ints, size: Ints) -> Image.Image:
    """Image.crop would apply Pillow's process-wide limit on pixels."""
    (top, left), (height, width) = start.tolist(), size.tolist()
    if (left, top, width, height) == (0, 0, *image.size):
        return image
    part = Image.new("RGB", (width, height))
    part.paste(image, (-left, -top))
    return part


def apply_plan(image: Image.Image, plan: Plan, row: int, spec: Transform) -> Image.Image:
    image = _crop(image, plan.box_start[row], plan.box[row])
    image = image.resize(plan.resized[row, ::-1].tolist(), Image.Resampling[spec.filter.upper()])
    image = _crop(image, plan.window_start[row], plan.window[row])
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if plan.flip[row] else image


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
            pixels = np.asarray(apply_plan(Image.fromarray(stored), plan, row, spec))
            shape = spec.shape_of(1, *pixels.shape[:2])[1:]
            out = as_array(View(target, shape, spec.values.dtype))
            planes = out if spec.layout == "NCHW" else out.transpose(2, 0, 1)
            for channel in range(3):
                levels = pixels[..., channel if spec.channels == "RGB" else 2 - channel]
                planes[channel] = spec.values[channel][levels]
