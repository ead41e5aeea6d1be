"""Ops take images of every mode, and give what their libraries give for that mode."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import warmpix
from tests.support.images import assert_same, picture, save
from tests.support.masks import image_in, png_in, values_of
from tests.support.models import import_torch
from warmpix import Patches, Tiles, Transform
from warmpix.core.images import MODES

IMAGES = [image_in(mode, seed, 45 + seed, 37) for seed, mode in enumerate(MODES)]
FILES = [png_in(mode, seed, 45 + seed, 37) for seed, mode in enumerate(MODES)]
BICUBIC = Image.Resampling.BICUBIC


def each(engine, spec, **more):
    batches = (engine.batch(data, spec, mode="unchanged", **more) for data in FILES)
    return zip((batch.numpy()[0] for batch in batches), IMAGES, strict=True)


@pytest.mark.parametrize("size", [(20, 31), (70, 50), (3, 60), (37, 45)])
@pytest.mark.parametrize("filter", ["nearest", "box", "bilinear", "bicubic", "lanczos"])
def test_a_resize_is_pillows(engine, filter, size):
    for got, image in each(engine, Transform(resize=size, filter=filter)):
        expected = image.resize(size[::-1], Image.Resampling[filter.upper()])
        assert_same(got, values_of(expected), image.mode)


def test_a_box_outside_the_image_is_black_and_transparent(engine):
    spec = Transform(resize=(20, 20), filter="bicubic")
    for got, image in each(engine, spec, boxes=[(-5, 30, 31, 40)], flips=[True]):
        expected = ImageOps.mirror(image.crop((30, -5, 70, 26)).resize((20, 20), BICUBIC))
        assert_same(got, values_of(expected), image.mode)


def test_a_sliver_with_alpha_is_premultiplied_too(engine, on_device):
    image, spec = image_in("RGBA", 0, 3, 400), Transform(resize=(30_000, 200), crop=(9, 200))
    got = engine.transform(on_device(values_of(image)), spec)
    assert_same(got.numpy()[0], values_of(image.resize((200, 30_000), 2))[14_996:15_005])


@pytest.mark.parametrize("arithmetic", ["torch", "torch_float", "opencv"])
def test_other_libraries_resize_each_channel_alone(engine, arithmetic):
    def resized(pixels):
        if arithmetic == "opencv":
            return np.atleast_3d(pytest.importorskip("cv2").resize(pixels, (31, 20)))
        torch = import_torch()
        tensor = torch.from_numpy(pixels).permute(2, 0, 1)[None]
        tensor = tensor.float() if arithmetic == "torch_float" else tensor
        made = torch.nn.functional.interpolate(tensor, (20, 31), mode="bilinear", antialias=True)
        return made[0].permute(1, 2, 0).float().round().byte().numpy()

    for got, image in each(engine, Transform(resize=(20, 31), arithmetic=arithmetic)):
        nearest = values_of(image.resize((31, 20), Image.Resampling.NEAREST))
        assert_same(got, nearest if image.mode == "P" else resized(values_of(image)), image.mode)


def on_colours(change):
    def changed(image):
        if image.mode in ("L", "RGB"):
            return change(image)
        return Image.merge(
            image.mode, [*change(image.convert(image.mode[:-1])).split(), image.split()[-1]]
        )

    return changed


def turned(filter):
    def change(image):
        fill = {"RGB": (9, 9, 9), "RGBA": (9, 9, 9, 0), "LA": (9, 0)}.get(image.mode, 9)
        return image.rotate(21, Image.Resampling[filter.upper()], expand=True, fillcolor=fill)

    step = {"step": "rotate", "amount": 21, "expand": True, "filters": [filter], "fill": (9,) * 3}
    return step, change


COLOUR_STEPS = [
    ({"step": "brightness", "amount": 1.3}, lambda i: ImageEnhance.Brightness(i).enhance(1.3)),
    ({"step": "contrast", "amount": 1.3}, lambda i: ImageEnhance.Contrast(i).enhance(1.3)),
    ({"step": "saturation", "amount": 0.3}, lambda i: ImageEnhance.Color(i).enhance(0.3)),
    ({"step": "sharpness", "amount": 1.9}, lambda i: ImageEnhance.Sharpness(i).enhance(1.9)),
    ({"step": "posterize", "amount": 3}, on_colours(lambda i: ImageOps.posterize(i, 3))),
    ({"step": "solarize", "amount": 99}, on_colours(lambda i: ImageOps.solarize(i, 99))),
    ({"step": "autocontrast"}, on_colours(ImageOps.autocontrast)),
    ({"step": "equalize"}, on_colours(ImageOps.equalize)),
    ({"step": "hue"}, on_colours(lambda i: i.convert("RGB").convert("HSV").convert(i.mode))),
    ({"step": "pillow_blur", "amount": 1.5}, lambda i: i.filter(ImageFilter.GaussianBlur(1.5))),
]
MOVING_STEPS = [
    ({"step": "flip", "vertical": True}, ImageOps.flip),
    ({"step": "crop", "padding": (1, 2, 1, 2)}, lambda i: ImageOps.expand(i, (2, 1))),
    *map(turned, ("nearest", "bilinear", "bicubic")),
]


@pytest.mark.parametrize(("step", "pillows"), COLOUR_STEPS + MOVING_STEPS)
def test_a_step_is_pillows_and_leaves_classes_alone(engine, step, pillows):
    moves = any(step is one for one, _ in MOVING_STEPS)
    for got, image in each(engine, Transform(augment=[step])):
        expected = pillows(image) if moves or image.mode != "P" else image
        assert_same(got, values_of(expected), image.mode)


def test_values_layouts_and_orders(engine):
    spec = Transform(mean=0.5, std=0.25, dtype="float32", layout="NCHW", channels="BGR")
    for got, image in each(engine, spec):
        pixels = values_of(image)
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if "RGB" in image.mode else pixels
        assert_same(got, ((np.float32(pixels) / 255 - 0.5) / 0.25).transpose(2, 0, 1), image.mode)


@pytest.mark.parametrize("grey", ["before_resize", "after_resize"])
def test_one_channel_joins_all_modes_in_a_batch(engine, grey):
    spec = Transform(resize=(9, 14), channels="L", grey=grey)
    batch = engine.batch(FILES, spec, mode="unchanged").numpy()
    for got, image in zip(batch, IMAGES, strict=True):
        mode = {"RGB": "L", "RGBA": "LA"}.get(image.mode, image.mode)
        early = image.convert(mode) if grey == "before_resize" else image
        assert_same(got, values_of(early.resize((14, 9), 2).convert(mode))[..., :1], image.mode)


@pytest.mark.parametrize(
    "fields",
    [
        {"crop": 50, "fill": 7},
        {"pad": (40, 60), "fill": 7},
        {"ragged": True, "layout": "NCHW"},
        {"tiles": Tiles(8, most=4)},
        {"resize": (8, 12), "patches": Patches(4, frames=2, count=9), "layout": "NCHW"},
        {"dtype": "float16", "erase": [{"p": 1, "count": (2, 2), "value": [0.5]}]},
    ],
)
def test_a_grey_image_comes_out_as_a_third_of_its_rgb(engine, fields):
    files, spec = [png_in("L", seed, 45, 37) for seed in range(2)], Transform(**fields)
    grey = engine.batch(files, spec, mode="unchanged", seeds=[1, 2])
    expected = engine.batch(files, Transform(**fields, channels="L"), seeds=[1, 2])
    assert_same(grey.numpy(), expected.numpy())
    assert [part.shape for part in grey.split()] == [part.shape for part in expected.split()]


@pytest.mark.parametrize("fields", [{"crop": (37, 55)}, {"pad": (37, 55)}])
def test_padding_is_transparent(engine, fields):
    for got, image in each(engine, Transform(**fields, fill=(200, 100, 0))):
        expected = {"RGB": [200, 100, 0], "RGBA": [200, 100, 0, 0], "LA": [118, 0]}
        assert got[0, -1].tolist() == expected.get(image.mode, [118])


@pytest.mark.parametrize("cached", [0, 1])
def test_a_mismatch_names_both_sources_whichever_came_first(open_engine, cached):
    for files, fields, words in [
        ([png_in("L", 0), png_in("RGBA", 0)], {"crop": 4}, r"1 has 4 .* source 0 has 1;"),
        ([save(picture(0, n, n), "PNG") for n in (5, 6)], {}, r"1 .* \(6, 6\) .* 0 as \(5, 5\)"),
    ]:
        engine = open_engine("cpu")
        engine.add(files[cached], mode="unchanged")
        with pytest.raises(warmpix.InvalidArgumentError, match=words):
            engine.batch(files, Transform(**fields), mode="unchanged")


def test_what_does_not_suit_the_channels_is_named(engine):
    rgb, grey, palette = FILES[:3]
    size = {"resize": (4, 4), "dtype": "float32"}
    assert engine.batch([grey, palette], Transform(**size), mode="unchanged").shape == (2, 4, 4, 1)
    for files, fields, words in [
        ([grey, rgb], {}, r"source 1 has 3 channel\(s\) and source 0 has 1"),
        ([rgb, rgb, grey], {"ragged": True}, r"source 2 has 1 channel\(s\) and source [01] has 3"),
        ([grey], {"mean": (0.1, 0.2, 0.3)}, "mean must be one number"),
        ([grey], {"erase": [{"value": (1, 2, 3)}]}, "each of 1 channel"),
    ]:
        with pytest.raises(warmpix.InvalidArgumentError, match=words):
            engine.batch(files, Transform(**size, **fields), mode="unchanged")
