"""The op table's ops against the Pillow calls that they stand for."""

import itertools

import numpy as np
import pytest
from PIL import Image

from tests.support.tables import MIXABLE, SIZES, SPREAD, Call, assert_like_pillow, noise, resized
from warmpix.ops import colour, geometry, warp
from warmpix.ops.op import FILTERS, PADDINGS
from warmpix.ops.pixels import pack_colour
from warmpix.pipeline.fuse import fuse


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


DRAWS = [lookup, grey, to_hsv, from_hsv, transpose, crop, affine]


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
