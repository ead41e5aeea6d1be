"""Generated images, with which a Processor is compared with the real one."""

import io
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from warmpix.device.base import Ints
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.arrangement import Arrangement, misfit
from warmpix.frontends.transform import Transform
from warmpix.ops.resize.views import axes_for
from warmpix.sources.keys import Colour

_SIZES = (401, 277), (23, 37), (90, 331)  # for most models: shrunk, enlarged, and too wide
_LARGEST_PROBE = 1 << 22  # pixels
_LARGEST_BLANK = 1 << 25


def _beyond(spec: Transform) -> Ints:
    """A size that the transform shrinks, or at which it meets its cap."""
    largest: Ints = axes_for(np.array([(30_000, 40_000)]), spec)["resized"][0]
    return largest * 13 // 10 + 1


def _sizes_for(spec: Transform) -> list[tuple[int, int]]:
    """The sizes of the test images, which must be able to share a batch."""
    step = spec.patches.size * spec.patches.merge if spec.patches else 16
    wide = np.array([(300, width) for width in range(400, 432)])
    axes = axes_for(wide, spec)
    odd = (axes["resized"] - axes["window"])[:, 1] % 4 == 3  # where the crop roundings differ
    beyond = _beyond(spec)
    is_needed = beyond.min() > min(_SIZES[0]) * 13 // 10 and beyond.prod() <= _LARGEST_PROBE
    sizes = np.array([wide[odd.argmax()], *_SIZES, (step, step), *[beyond] * int(is_needed)])
    windows = axes_for(sizes, spec)["window"]
    return [
        tuple(size)
        for size, window in zip(sizes.tolist(), windows, strict=True)
        if (not misfit(spec, window[None]) if spec.is_arranged else (window == windows[0]).all())
    ]


def images_for(spec: Transform, is_tiled: bool) -> list[Image.Image]:
    """Makes test images of noise, on which any other rounding shows. Tiles are costly, so they get
    only a tall one and a wide one."""
    if not (sizes := _SIZES[::2] if is_tiled else _sizes_for(spec)):
        raise InvalidArgumentError("the processor's pad_size is less than its resize gives")
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]


def with_alpha(image: Image.Image) -> Image.Image:
    return Image.merge("RGBA", [*image.split(), image.getchannel(0).rotate(180)])


def encoded(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=0)
    return file.getvalue()


def background_of(processor: Callable[..., Any], size: tuple[int, int]) -> Colour | None:
    """Finds the colour that the processor puts behind transparent pixels, if it has one."""
    made = (
        processor([image])["pixel_values"]
        for image in (Image.new("RGBA", size), Image.new("RGB", size, "white"))
    )
    clear, white = (pixels if type(pixels) is list else [pixels] for pixels in made)
    return (255, 255, 255) if all(map(torch.equal, clear, white)) else None


def difference_at_cap(spec: Transform, processor: Callable[..., Any]) -> str | None:
    """Compares a `max_area` too large for noise, by the patches of a blank image past it."""
    if not spec.max_area or _beyond(spec).prod() <= _LARGEST_PROBE:
        return None
    side = math.isqrt(min(spec.max_area, _LARGEST_BLANK)) * 21 // 20
    windows = axes_for(np.array([(side, side)]), spec)["window"]
    inputs = processor([Image.new("RGB", (side, side))], do_rescale=False, do_normalize=False)
    got, expected = len(inputs["pixel_values"]), Arrangement(spec, windows, spec.depth).shape[0]
    if got == expected:
        return None
    return f"it cuts {side}x{side} pixels into {got:,} patches, where {expected:,} were expected"


def difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """Describes the first difference between two results, if there is one."""
    if set(ours) != set(theirs):
        return f"it returns {sorted(theirs)}, where {sorted(ours)} were expected"
    for name, value in ours.items():
        pairs = zip(value, theirs[name], strict=True) if type(value) is list else None
        for own, other in pairs or [(value, theirs[name])]:
            expected, got = torch.as_tensor(own).cpu(), torch.as_tensor(other).cpu()
            forms = [f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in (got, expected)]
            if forms[0] != forms[1]:
                return f"its {name} is {forms[0]}, where {forms[1]} was expected"
            if wrong := int((got != expected).sum()):
                return f"{wrong:,} of the {got.numel():,} values in its {name} differ"
    return None
