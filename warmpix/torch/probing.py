"""Generated images, with which a Processor is compared with the real one."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from warmpix.api.keys import Colour
from warmpix.errors import InvalidArgumentError
from warmpix.transform.arrangement import misfit
from warmpix.transform.spec import Transform
from warmpix.transform.views import plan

_SIZES = (401, 277), (23, 37), (90, 331)  # for most models: shrunk, enlarged, and too wide
_LARGEST_PROBE = 1 << 22  # pixels


def _sizes_for(spec: Transform) -> list[tuple[int, int]]:
    """Those that can share a batch."""
    step = spec.patches.size * spec.patches.merge if spec.patches else 16
    wide = np.array([(300, width) for width in range(400, 432)])
    axes = plan(wide, None, spec)[0]["axes"]
    odd = (axes["resized"] - axes["window"])[:, 1] % 4 == 3  # where the crop roundings differ
    (largest,) = plan(np.array([(30_000, 40_000)]), None, spec)[0]["axes"]["resized"]
    beyond = largest * 13 // 10 + 1  # so that the others shrink too, or meet their cap
    is_needed = largest.min() >= min(_SIZES[0]) and beyond.prod() <= _LARGEST_PROBE
    sizes = np.array([wide[odd.argmax()], *_SIZES, (step, step), *[beyond] * int(is_needed)])
    windows = plan(sizes, None, spec)[0]["axes"]["window"]
    return [
        tuple(size)
        for size, window in zip(sizes.tolist(), windows, strict=True)
        if (not misfit(spec, window[None]) if spec.is_arranged else (window == windows[0]).all())
    ]


def images_for(spec: Transform) -> list[Image.Image]:
    """Noise, on which any other rounding shows."""
    if not (sizes := _sizes_for(spec)):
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
    """Some releases of transformers put transparent pixels on white, and some drop the alpha."""
    clear, white = (
        processor([image])["pixel_values"]
        for image in (Image.new("RGBA", size), Image.new("RGB", size, "white"))
    )
    return (255, 255, 255) if torch.equal(clear, white) else None


def difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """The first, in words."""
    if set(ours) != set(theirs):
        return f"it returns {sorted(theirs)}, where {sorted(ours)} were expected"
    for name in ours:
        expected, got = ours[name].cpu(), torch.as_tensor(theirs[name]).cpu()
        forms = [f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in (got, expected)]
        if forms[0] != forms[1]:
            return f"its {name} is {forms[0]}, where {forms[1]} was expected"
        if wrong := int((got != expected).sum()):
            return f"{wrong:,} of the {got.numel():,} values in its {name} differ"
    return None
