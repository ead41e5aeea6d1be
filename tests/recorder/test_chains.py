"""Random chains of calls give under the recorder what Pillow and torch give, errors included."""

import os
import random
import warnings

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from tests.support.recording import MODES, both_ways, opened, torch

F = pytest.importorskip("torchvision.transforms.v2.functional")

CHAINS = int(os.environ.get("WARMPIX_CHAINS", 150))
r = random


def size():
    return r.randint(1, 70), r.randint(1, 70)


def box_in(image, margin=0):
    (left, right), (top, bottom) = (
        sorted(r.sample(range(-margin, side + 1 + margin), 2)) for side in image.size
    )
    return left, top, right, bottom


def fractional_box(image):
    (left, right), (top, bottom) = (sorted(r.uniform(0, s) for _ in "ab") for s in image.size)
    return left, top, right, bottom


def colour(mode):
    levels = tuple(r.randrange(256) for _ in Image.new(mode, (1, 1)).getbands())
    return levels if len(levels) > 1 else levels[0]


def smooth():
    return r.choice([0, 2, 3])


def near_identity(*more):
    values = [one + r.uniform(-0.4, 0.4) for one in (1, 0, 0, 0, 1, 0)]
    return [*values[:2], r.uniform(-9, 9), *values[3:5], r.uniform(-9, 9), *more]


def in_place(change):
    def call(image, other):
        change(image, other)
        return image

    return call


def like(image, other, mode=None):
    return other.convert(mode or image.mode).resize(image.size)


def swapped_bands(image, other):
    bands = [*image.split(), like(image, other, "L")]
    return Image.merge(mode := r.choice(MODES[::3] + MODES[4:]), r.choices(bands, k=len(mode)))


def through_array(image, other):
    array = np.array(image)
    array += r.randrange(256)
    return Image.fromarray(array[r.randrange(3) :, : r.randint(2, 70)])


ENHANCERS = [
    getattr(ImageEnhance, name) for name in ["Brightness", "Color", "Contrast", "Sharpness"]
]
KERNELS = [
    getattr(ImageFilter, name) for name in ["SMOOTH", "BLUR", "EMBOSS", "FIND_EDGES", "SHARPEN"]
]
ON_IMAGES = [
    lambda x, y: x.copy(),
    lambda x, y: x.crop(box_in(x, 9)),
    lambda x, y: x.crop(fractional_box(x)),
    lambda x, y: x.resize(size(), r.randrange(6)),
    lambda x, y: x.resize(size(), r.randrange(6), fractional_box(x)),
    lambda x, y: x.resize(size(), r.randrange(6), box_in(x), r.choice([None, 1, 2])),
    lambda x, y: x.reduce((r.randint(1, 5), r.randint(1, 5)), r.choice([None, box_in(x)])),
    lambda x, y: x.transpose(r.randrange(7)),
    lambda x, y: x.rotate(r.uniform(-99, 99), smooth(), r.random() < 0.5, fillcolor=colour(x.mode)),
    lambda x, y: x.transform(size(), Image.AFFINE, near_identity(), smooth()),
    lambda x, y: x.transform(size(), Image.EXTENT, box_in(x, 5), smooth()),
    lambda x, y: x.transform(x.size, Image.PERSPECTIVE, near_identity(0.002, -0.003), smooth()),
    lambda x, y: x.convert(r.choice(MODES)),
    lambda x, y: x.convert("HSV").point(lambda level: level // 2).convert("RGB"),
    lambda x, y: x.point([r.randint(-9, 299) for _ in range(256 * len(x.getbands()))]),
    lambda x, y: x.getchannel(r.randrange(len(x.getbands()))),
    swapped_bands,
    through_array,
    lambda x, y: r.choice(ENHANCERS)(x).enhance(r.uniform(0, 2)),
    lambda x, y: r.choice(ENHANCERS)(x).enhance(r.uniform(0, 2)),
    lambda x, y: x.filter(r.choice(KERNELS)),
    lambda x, y: x.filter(
        r.choice([ImageFilter.GaussianBlur, ImageFilter.BoxBlur])(r.random() * 3)
    ),
    lambda x, y: r.choice([ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert])(x),
    lambda x, y: ImageOps.solarize(ImageOps.posterize(x, r.randint(1, 8)), r.randrange(256)),
    lambda x, y: ImageOps.expand(x, r.randint(0, 9), colour(x.mode)),
    lambda x, y: ImageOps.pad(x, size(), color=colour(x.mode)),
    lambda x, y: ImageOps.fit(x, size()),
    lambda x, y: Image.blend(x, like(x, y), r.uniform(-0.5, 1.5)),
    lambda x, y: Image.composite(x, like(x, y), like(x, y, r.choice(["L", "LA", "RGBA"]))),
    lambda x, y: F.adjust_hue(x, r.uniform(-0.5, 0.5)),
    lambda x, y: F.rgb_to_grayscale(x, 3),
    in_place(lambda x, y: x.thumbnail(size(), reducing_gap=r.choice([None, 2]))),
    in_place(lambda x, y: x.paste(y, (r.randint(-9, 40), r.randint(-9, 40)))),
    in_place(lambda x, y: x.paste(colour(x.mode), box_in(x, 5))),
    in_place(lambda x, y: x.paste(colour(x.mode), (3, 2), y.convert("L"))),
    in_place(lambda x, y: x.putalpha(r.choice([like(x, y, "L"), 77]))),
]
ON_THE_HOST = [
    lambda x, y: ImageChops.difference(x, like(x, y)),
    lambda x, y: x.filter(ImageFilter.MedianFilter),
    lambda x, y: ImageOps.autocontrast(x, cutoff=5),
    in_place(lambda x, y: ImageDraw.Draw(x).line(box_in(x), colour(x.mode))),
    in_place(lambda x, y: x.load().__setitem__((0, 0), colour(x.mode))),
]


def attempt(call, *arguments):
    """Gives the result, or else the error's type."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return call(*arguments)
    except Exception as error:
        return type(error)


def chain(pool, calls, kind):
    """Applies calls to members of the pool, and adds their results. Returns the errors."""
    errors = []
    for _ in range(r.randint(1, 7)):
        made = attempt(r.choice(calls), r.choice(pool[-2:]), r.choice(pool))
        (pool if isinstance(made, kind) else errors).append(made)
    return errors


def sources():
    return [opened(r.randrange(3), r.choice(MODES + MODES[:1] * 3)) for _ in range(2)]


def chain_of_images(calls):
    pool = sources()
    errors = chain(pool, calls, Image.Image)
    described = [(one.mode, one.size, one.getpalette()) for one in pool[-2:]]
    return [F.pil_to_tensor(one) for one in pool[-2:]], described, errors


def part(x):
    top, left = r.randrange(x.shape[-2]), r.randrange(x.shape[-1])
    return x[..., top : top + r.randint(1, 50), left : left + r.randint(1, 50)]


def fitted(x, y):
    return F.resize(y[..., :1, :, :], x.shape[-2:], F.InterpolationMode.NEAREST_EXACT).to(x.dtype)


def on_canvas(x, y):
    canvas = r.choice([torch.zeros((2, 4, 80, 80), dtype=x.dtype), x.new_full((2, 4, 80, 80), 7)])
    for place, one in zip(canvas, (x, y), strict=True):
        place[: len(one), : one.shape[1], : one.shape[2]].copy_(one)
    return canvas[r.randrange(2), :3]


def per_channel(x):
    return [r.uniform(0.1, 1) for _ in range(x.shape[-3])]


def method():
    return r.choice(list(F.InterpolationMode)[:4])


DTYPES = [torch.uint8, torch.float32, torch.float32, torch.float64, torch.float16, torch.int64]
ON_TENSORS = [
    lambda x, y: part(x),
    lambda x, y: x[r.randrange(len(x))][None],
    lambda x, y: x.transpose(-1, -2),
    lambda x, y: x.contiguous(),
    lambda x, y: x.flatten().view(x.shape),
    lambda x, y: x.flip(r.sample(range(3), r.randint(1, 2))),
    lambda x, y: x[[2, 1, 0]],
    lambda x, y: x.expand(3, -1, -1).clone(),
    lambda x, y: x.roll(3, -1),
    lambda x, y: F.to_dtype(x, r.choice(DTYPES[:5]), scale=True),
    lambda x, y: x.clamp(0, 255).to(r.choice(DTYPES)),
    lambda x, y: x / r.choice([255, 3.7]),
    lambda x, y: x * r.uniform(0, 1) + r.randrange(9),
    lambda x, y: 1 - x,
    lambda x, y: F.normalize(x, per_channel(x), per_channel(x), inplace=r.random() < 0.5),
    lambda x, y: F.resize(x, size(), method()),
    lambda x, y: F.resize(x, size(), method()),
    lambda x, y: F.pad(x, [r.randrange(5) for _ in "abcd"], 9, r.choice(["constant", "reflect"])),
    lambda x, y: F.center_crop(x, size()),
    lambda x, y: F.adjust_brightness(x, r.uniform(0, 2)),
    lambda x, y: F.adjust_saturation(x, r.uniform(0, 2)),
    lambda x, y: F.adjust_contrast(x, r.uniform(0, 2)),
    lambda x, y: F.adjust_hue(x, r.uniform(-0.5, 0.5)),
    lambda x, y: F.adjust_sharpness(x, r.uniform(0, 2)),
    lambda x, y: F.gaussian_blur(x, 5, r.uniform(0.1, 2)),
    lambda x, y: F.rotate(x, r.uniform(-40, 40), method()),
    lambda x, y: r.choice([F.autocontrast, F.equalize, F.invert])(x),
    lambda x, y: F.solarize(x, 0.5),
    lambda x, y: F.posterize(x, 3),
    lambda x, y: F.rgb_to_grayscale(x, r.choice([1, 3])),
    lambda x, y: F.pil_to_tensor(F.to_pil_image(x.clamp(0, 1)).rotate(9)),
    lambda x, y: x + torch.randn_like(x),
    lambda x, y: x * 0.3 + fitted(x, y) * 0.7,
    lambda x, y: torch.add(x, fitted(x, y), alpha=3),
    lambda x, y: torch.cat([x, fitted(x, y), torch.ones_like(x)])[:3],
    lambda x, y: torch.stack([x, x.flip(-1)]).float().div(7)[r.randrange(2)],
    lambda x, y: torch.where(x > 99, x, fitted(x, y)),
    lambda x, y: x - x.min(),
    on_canvas,
    in_place(lambda x, y: x.mul_(2)),
    in_place(lambda x, y: part(x).zero_()),
    in_place(lambda x, y: (view := part(x)).copy_(fitted(view, y))),
    in_place(lambda x, y: x.__setitem__(x > 128, 5)),
    in_place(lambda x, y: x.unsqueeze_(0).squeeze_(0)),
    in_place(lambda x, y: part(x).uniform_()),
    in_place(lambda x, y: x.numpy().__setitem__((0, 0), 3)),
]


def chain_of_tensors():
    pool = [r.choice([F.pil_to_tensor, F.pil_to_tensor, F.to_image])(one) for one in sources()]
    errors = chain(pool, ON_TENSORS, torch.Tensor)
    return pool, errors


@pytest.fixture(autouse=True, scope="module")
def files():
    for seed in range(3):
        for mode in MODES:
            opened(seed, mode)


def test_chains_of_pillows_calls(engine):
    decoded_on_host = 0
    for seed in range(CHAINS):
        _, counts = both_ways(engine, lambda: chain_of_images(ON_IMAGES), seed)
        decoded_on_host += counts.on_host
    assert decoded_on_host < CHAINS / 2  # of twice as many files; as for dithering, or a draft


def test_chains_that_need_pixels_on_the_way(engine):
    for seed in range(CHAINS):
        both_ways(engine, lambda: chain_of_images(ON_IMAGES + ON_THE_HOST * 3), seed)


def test_chains_of_torchs_calls(engine):
    for seed in range(2 * CHAINS):
        both_ways(engine, chain_of_tensors, seed)
