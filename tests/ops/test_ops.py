"""The op table's ops against the Pillow calls that they stand for."""

import itertools
import platform

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.support.tables import MIXABLE, SIZES, SPREAD, Call, assert_like_pillow, noise, resized
from warmpix.ops import blur, colour, compose, geometry, warp
from warmpix.ops.op import FILTERS, PADDINGS
from warmpix.ops.pixels import pack_colour
from warmpix.pipeline.fuse import fuse

if platform.machine() == "x86_64":  # or a wrong kernel would hide behind the route through Pillow
    pytestmark = pytest.mark.filterwarnings("error:this host's Pillow rounds")


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def any_fill(rng, mode):
    """Gives a record's `fill`, and the same colour as Pillow takes it."""
    rgba = tuple(rng.integers(256, size=4).tolist())
    return pack_colour(rgba), Image.new("RGBA", (1, 1), rgba).convert(mode).getpixel((0, 0))


def lookup(rng, image):
    mode, bands = pick(rng, MIXABLE), image.split()
    origins = rng.integers(len(bands), size=len(mode)).tolist()
    tables = rng.integers(256, size=(len(mode), 256), dtype=np.uint8)
    planes = [bands[at].point(table.tolist()) for at, table in zip(origins, tables, strict=True)]
    return Call(colour.lookup, Image.merge(mode, planes), origins, inputs=[tables])


def grey(rng, image):
    if image.mode in ("RGB", "RGBA"):
        result = image.convert(pick(rng, ["L", "LA"]))
        return Call(colour.recolour, result, variant=colour.RECOLOURINGS.index("grey"))


def to_hsv(rng, image):
    if image.mode == "RGB":
        result = Image.merge("RGB", image.convert("HSV").split())
        return Call(colour.recolour, result, variant=colour.RECOLOURINGS.index("to_hsv"))


def from_hsv(rng, image):
    if image.mode == "RGB":
        result = Image.merge("HSV", image.split()).convert("RGB")
        return Call(colour.recolour, result, variant=colour.RECOLOURINGS.index("from_hsv"))


def transpose(rng, image):
    way = int(rng.integers(2, 7))
    return Call(geometry.transpose, image.transpose(way), variant=way)


def flip(rng, image):
    axis = int(rng.integers(2))
    return Call(geometry.flip, image.transpose(1 - axis), variant=axis)


def crop(rng, image):
    left, top, wider, higher = rng.integers(-4, 5, 4).tolist()
    size = max(image.width + wider, 1), max(image.height + higher, 1)
    fill, ink = any_fill(rng, image.mode)
    result = Image.new(image.mode, size, ink)
    result.paste(image, (-left, -top))
    return Call(geometry.crop, result, (top, left), fill=fill)


def transformed(rng, image, op, method, matrix):
    filter, (fill, ink) = pick(rng, FILTERS[:3]), any_fill(rng, image.mode)
    size, resample = (image.width + 3, image.height + 1), Image.Resampling[filter.upper()]
    result = image.transform(size, method, matrix, resample, fillcolor=ink)
    return Call(op, result, matrix, FILTERS.index(filter), fill)


def affine(rng, image):
    matrix = rng.normal((1, 0, 0, 0, 1, 0), (0.2, 0.2, 2) * 2).tolist()
    return transformed(rng, image, warp.warp, Image.Transform.AFFINE, matrix)


def resize(rng, image):
    return resized(image, tuple(rng.integers(1, 50, 2).tolist()), pick(rng, FILTERS))


def resize_region(rng, image):
    """Some edges are whole numbers, and some regions have the result's size, or no width."""
    edges = np.sort(rng.uniform(-0.2, 1.2, (2, 2)).clip(0, 1), axis=0) * image.size[::-1]
    edges = edges.round(pick(rng, [0, 0, 1, 9]))
    own = np.maximum(edges[1] - edges[0], 1).astype(int)[::-1]
    size = np.where(rng.random(2) < 0.3, own, rng.integers(1, 50, 2))
    return resized(image, tuple(size.tolist()), pick(rng, FILTERS), edges.ravel().tolist())


def perspective(rng, image):
    tilt = pick(rng, [0, 0.2, 2]) / max(image.size)  # the last may bring the horizon in
    matrix = rng.normal((1, 0, 0, 0, 1, 0, 0, 0), (*(0.2, 0.2, 2) * 2, tilt, tilt)).tolist()
    return transformed(rng, image, warp.perspective, Image.Transform.PERSPECTIVE, matrix)


def reduce(rng, image):
    factors = 1, 1, 2, 2, 3, 3, 4, 5, 7, 23, 100
    down = pick(rng, factors)
    across = pick(rng, [down, pick(rng, factors)])
    return Call(geometry.reduce, image.reduce((across, down)), (down, across))


def any_radii(rng, image):
    radii = [0, 1, 2, *rng.uniform(0, 4, 4).tolist(), 0.01 if image.size == SPREAD else 70.3]
    across = pick(rng, radii)
    return across, pick(rng, [across, pick(rng, radii), pick(rng, radii)])


def gaussian_blur(rng, image):
    radii = any_radii(rng, image)
    result = image.filter(ImageFilter.GaussianBlur(radii))
    return Call(blur.pillow_blur, result, blur.gaussian_blur_values(*radii))


def box_blur(rng, image):
    radii = any_radii(rng, image)
    result = image.filter(ImageFilter.BoxBlur(radii))
    return Call(blur.pillow_blur, result, blur.box_blur_values(*radii))


def convolve(rng, image):
    """Tenths give many sums that are nearly whole, where the order of the terms shows."""
    side = pick(rng, [3, 5])
    own = ImageFilter.Kernel((side, side), rng.integers(-2, 4, side * side).tolist(), 10, 0.5)
    named = ImageFilter.SMOOTH_MORE, ImageFilter.EMBOSS, ImageFilter.DETAIL, ImageFilter.BLUR
    kernel = pick(rng, [own, pick(rng, named)])
    (side, _), divisor, offset, weights = kernel.filterargs
    inputs = [np.array(weights, np.float32)]
    return Call(blur.convolve, image.filter(kernel), (side, divisor, offset), inputs=inputs)


def blend(rng, image):
    other, alpha = noise(rng, image.mode, image.size), pick(rng, [0, 1, 0.3, 0.6, -0.7, 1.6])
    return Call(compose.blend, Image.blend(other, image, alpha), [alpha], inputs=[other])


def paste(rng, image):
    sides = np.array(image.size)
    width, height = size = tuple(rng.integers(1, sides + 5).tolist())
    left, top = rng.integers(-sides // 2, sides // 2 + 2).tolist()
    inputs = [pick(rng, [None, noise(rng, mode, size)]) for mode in (image.mode, "L")]
    (fill, ink), result = any_fill(rng, image.mode), image.copy()
    result.paste(inputs[0] or ink, (left, top, left + width, top + height), inputs[1])
    return Call(compose.paste, result, (top, left, height, width), fill=fill, inputs=inputs)


def put_band(rng, image):
    bands, channel = list(image.split()), int(rng.integers(len(image.mode)))
    bands[channel] = band = noise(rng, "L", image.size)
    return Call(compose.put_band, Image.merge(image.mode, bands), [channel], inputs=[band])


DRAWS = [lookup, grey, to_hsv, from_hsv, transpose, crop, affine, perspective, reduce]
DRAWS += [gaussian_blur, box_blur, convolve, blend, paste, put_band, resize_region]


def case_of(rng, image, draws):
    """Leaves out the draws that do not take the mode that they meet."""
    case = [image]
    for draw in draws:
        if call := draw(rng, image):
            case.append(call)
            image = call.result
    return case


@pytest.mark.parametrize("draw", DRAWS)
def test_an_op_in_each_mode_and_size(engine, draw):
    rng = np.random.default_rng(0)
    images = [noise(rng, *kind) for kind in itertools.product(MIXABLE, [*SIZES * 6, SPREAD])]
    cases = [case_of(rng, image, [draw]) for image in images]
    assert_like_pillow(engine, [case for case in cases if len(case) > 1])


@pytest.mark.parametrize("sizes", [SIZES * 30, [SPREAD, SIZES[-1]] * 3], ids=["small", "spread"])
def test_ops_and_resizes_follow_a_change_of_mode(engine, sizes):
    rng, cases = np.random.default_rng(1), []
    for size in sizes:
        draws = [pick(rng, [*DRAWS, flip, resize, lookup]) for _ in range(rng.integers(6))]
        draws.insert(rng.integers(len(draws) + 1), lookup)
        cases.append(case_of(rng, noise(rng, pick(rng, MIXABLE), size), draws))
    assert_like_pillow(engine, cases)


def test_a_large_image_is_reduced(engine):
    image = noise(np.random.default_rng(2), "LA", (1501, 751))
    assert_like_pillow(engine, [[image, Call(geometry.reduce, image.reduce(2), (2, 2))]])


def test_a_palettes_indices_are_looked_up(engine):
    rng = np.random.default_rng(2)
    image, tables = noise(rng, "P", (9, 7)), rng.integers(256, size=(3, 256), dtype=np.uint8)
    image.putpalette(tables.T.tobytes())
    coloured = Call(colour.lookup, image.convert("RGB"), inputs=[tables])
    assert_like_pillow(engine, [[image, coloured, grey(rng, coloured.result)]])


def test_a_crop_and_a_flip_with_columns_fold_into_a_resize(engine):
    rng, cases = np.random.default_rng(3), []
    for mode, is_inside in itertools.product(MIXABLE, (True, False)):
        image, left = noise(rng, mode, (40, 30)), 3 if is_inside else -3
        how = (PADDINGS.index("edge"), 77) if is_inside else (PADDINGS.index("constant"), 0)
        cut = Call(geometry.crop, image.crop((left, 2, 31, 25)), (2, left), *how)
        cases.append([image, cut, *case_of(rng, cut.result, [resize, flip])[1:]])
    assert len(fuse(assert_like_pillow(engine, cases).entries)) == 1


def test_a_region_keeps_to_the_crop_that_folds_into_its_resize(engine):
    rng, cases = np.random.default_rng(4), []
    for mode, left in itertools.product(MIXABLE * 8, (3, -3)):
        image = noise(rng, mode, (40, 30))
        cut = Call(geometry.crop, image.crop((left, 2, 31, 25)), (2, left))
        cases.append([image, cut, *case_of(rng, cut.result, [resize_region, flip])[1:]])
    assert len(fuse(assert_like_pillow(engine, cases).entries)) == 1


@pytest.mark.parametrize("right", [20, 20 - 1e-9, 19.5])
def test_a_region_that_keeps_the_size_is_not_taken_for_a_copy(engine, right):
    rng, cases = np.random.default_rng(5), []
    for mode, filter in itertools.product(MIXABLE, FILTERS):
        first = resized(image := noise(rng, mode, (31, 9)), (20, 12), "nearest")
        cases.append([image, first, resized(first.result, (20, 12), filter, (0, 0, 12, right))])
    assert_like_pillow(engine, cases)


def test_regions_of_tall_images_take_pillows_order_of_passes(engine):
    rng = np.random.default_rng(6)
    images = [noise(rng, mode, (5, 900)) for mode in MIXABLE * 8]
    assert_like_pillow(engine, [[image, resize_region(rng, image)] for image in images])


@pytest.mark.parametrize("values_of", [blur.gaussian_blur_values, blur.box_blur_values])
def test_blurs_have_plain_values_or_none(values_of):
    assert {type(value) for value in values_of(1.5, 1000.0)} == {int, float}
    for radius in -1.0, 1001.0, float("inf"), float("nan"):
        assert values_of(radius, 1.0) is values_of(1.0, radius) is None


def test_ops_with_inputs_go_through_a_pillow_that_rounds_otherwise(kernels, monkeypatch):
    usual = Image.blend
    monkeypatch.setattr(Image, "blend", lambda *args: usual(*args).point(lambda level: level | 1))
    rng, cases = np.random.default_rng(7), []
    for mode, draw in itertools.product(MIXABLE * 3, [lookup, convolve, paste, put_band, grey]):
        cases.append(case_of(rng, noise(rng, mode, (13, 8)), [draw, blend, draw]))
    with pytest.warns(RuntimeWarning, match="Pillow rounds .*blend.* otherwise"):
        assert_like_pillow(kernels, cases)
