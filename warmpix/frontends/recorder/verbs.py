"""The methods of Pillow's C image that are recorded.

Each takes a node and Pillow's arguments, and gives the node of the result. It gives None, or fails
on an argument, where Pillow itself must do the work or raise the error.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from warmpix.frontends.recorder import pictures
from warmpix.frontends.recorder.nodes import (
    C_MODULE,
    CHANNELS,
    Node,
    bytes_of,
    changed,
    of_bytes,
    of_module,
)
from warmpix.frontends.recorder.pictures import SAME_LEVELS, Picture, fits, looked_up, packed
from warmpix.frontends.recorder.scope import on_host
from warmpix.ops import blur, colour, compose, geometry, warp
from warmpix.ops.op import FILTERS

_FILTERS = {int(Image.Resampling[name.upper()]): name for name in FILTERS}
_FARTHEST = 1 << 24  # of a coordinate
# Pillow resamples an image with alpha between two conversions. The op table does all three at once,
# so such a node's picture is that of the image with its alpha not multiplied in.
_STRAIGHT = {"La": "LA", "RGBa": "RGBA"}
_BYTES = {**CHANNELS, "HSV": 3}
# Conversions that only pick channels. None is an opaque alpha.
_PICKS = {
    ("RGB", "RGBA"): (0, 1, 2, None),
    ("RGBA", "RGB"): (0, 1, 2),
    ("LA", "L"): (0,),
    ("LA", "RGB"): (0, 0, 0),
    ("LA", "RGBA"): (0, 0, 0, 1),
    ("L", "RGB"): (0, 0, 0),
    ("L", "LA"): (0, None),
    ("L", "RGBA"): (0, 0, 0, None),
}
_OPAQUE = bytes([255] * 256)

MAKING: dict[str, Callable[..., Node | None]] = {}  # by name: those that give a new image,
WRITING: dict[str, Callable[..., Node | None]] = {}  # and those that change theirs


def _verb(verbs: dict[str, Any], modes: Any = _BYTES) -> Callable[[Any], Any]:
    def declare(function: Any) -> Any:
        verbs[function.__name__] = lambda node, *given: (
            function(node, *given) if node.mode in modes else None
        )
        return function

    return declare


def _ints(numbers: Any) -> tuple[int, ...]:
    ints = tuple(map(operator.index, numbers))
    if max(map(abs, ints)) > _FARTHEST:
        raise ValueError
    return ints


def _floats(numbers: Any) -> tuple[float, ...]:
    floats = tuple([math.ldexp(number, 0) for number in numbers])  # `float` would take text
    if not sum(map(abs, floats)) < _FARTHEST:
        raise ValueError
    return floats


def _may_resample(node: Node, filter: int) -> bool:
    if node.mode in _STRAIGHT:
        return bool(filter) and node._make == "convert"
    return not filter or node.mode in ("L", "RGB", "HSV")


def _pixel(mode: str, given: Any) -> tuple[int, ...]:
    """Has Pillow read a colour."""
    with on_host():
        pixel = C_MODULE.fill(mode, (1, 1), given).getpixel((0, 0))
    return pixel if isinstance(pixel, tuple) else (pixel,)


@functools.lru_cache(64)
def all_levels(palette: Any) -> Any:
    """Makes a real P image of each index once, with that palette. Nobody may change it."""
    with on_host():
        return of_bytes("P", (256, 1), SAME_LEVELS, palette)


def new(mode: str, size: Any, given: Any = 0) -> Node | None:
    width, height = size = _ints(size)
    if not (fits(height, width) and (mode in _BYTES or mode in _STRAIGHT)):
        return None
    pixel = _pixel(mode, given)
    picture, given = pictures.of_colour((height, width), pixel), pixel if pixel[1:] else pixel[0]
    return Node(mode, picture, of_module, "fill", mode, size, given)


def blend(base: Node, node: Node, factor: Any) -> Node | None:
    if (
        node.mode == "P"
        or node.mode not in _BYTES
        or (base.mode, base.size) != (node.mode, node.size)
    ):
        return None
    (factor,) = _floats([factor])
    picture = pictures.blended(base.picture, node.picture, factor)
    return Node(node.mode, picture, of_module, "blend", base, node, factor)


def merge(mode: str, *bands: Node) -> Node | None:
    if mode not in _BYTES or any(band.mode != "L" for band in bands):
        return None
    picture = pictures.merged([band.picture for band in bands])
    return Node(mode, picture, of_module, "merge", mode, *bands)


@_verb(MAKING)
def copy(node: Node) -> Node:
    return node


@_verb(MAKING)
def crop(node: Node, box: Any) -> Node | None:
    left, top, right, bottom = box = _ints(box)
    if not fits(*(size := (bottom - top, right - left))):
        return None
    return Node(node.mode, pictures.cropped(node.picture, top, left, size), "crop", node, box)


@_verb(MAKING, {**_BYTES, **_STRAIGHT})
def resize(node: Node, size: Any, filter: Any, box: Any) -> Node | None:
    (width, height), (left, top, right, bottom) = size, box = _ints(size), _floats(box)
    is_inside = 0 <= left < right <= node.size[0] and 0 <= top < bottom <= node.size[1]
    if not (is_inside and fits(height, width) and _may_resample(node, filter)):
        return None
    if not (fits(height, node.size[0]) and fits(node.size[1], width)):  # between the passes
        return None
    region = () if box == (0, 0, *node.size) else (top, left, bottom, right)
    picture = pictures.resized(
        node.picture, "region" if region else "pillow", (height, width), _FILTERS[filter], region
    )
    return Node(node.mode, picture, "resize", node, size, int(filter), box)


@_verb(MAKING, {**_BYTES, **_STRAIGHT})
def reduce(node: Node, factors: Any, box: Any) -> Node | None:
    (across, down), (left, top, right, bottom) = factors, box = _ints(factors), _ints(box)
    is_inside = 0 <= left < right <= node.size[0] and 0 <= top < bottom <= node.size[1]
    if not (is_inside and 0 < min(factors) <= max(factors) <= 256 and _may_resample(node, 1)):
        return None
    part = pictures.cropped(node.picture, top, left, (bottom - top, right - left))
    size = -((top - bottom) // down), -((left - right) // across)
    picture = part.then(geometry.reduce, down, across, size=size)
    return Node(node.mode, picture, "reduce", node, factors, box)


@_verb(MAKING)
def transpose(node: Node, method: Any) -> Node:
    method, picture = int(Image.Transpose(method)), node.picture
    if method <= Image.Transpose.FLIP_TOP_BOTTOM:
        picture = pictures.flipped(picture, 1 - method)
    else:
        size = None if method == Image.Transpose.ROTATE_180 else node.size
        picture = picture.then(geometry.transpose, size=size, variant=method)
    return Node(node.mode, picture, "transpose", node, method)


def _converted(node: Node, mode: str) -> Picture | None:
    picture, both = node.picture, (node.mode, mode)
    if _STRAIGHT.get(mode) == node.mode:
        return picture
    if _STRAIGHT.get(node.mode) == mode:
        return picture if node._make in ("resize", "reduce", _transformed) else None
    if picks := _PICKS.get(both):
        tables = [_OPAQUE if pick is None else SAME_LEVELS for pick in picks]
        return looked_up(picture, [pick or 0 for pick in picks], tables)
    if node.mode in ("RGB", "RGBA") and mode in ("L", "LA"):
        return pictures.greyed(picture, len(mode))
    if both in (("RGB", "HSV"), ("HSV", "RGB")):
        way = "to_hsv" if mode == "HSV" else "from_hsv"
        return picture.then(colour.recolour, variant=colour.RECOLOURINGS.index(way))
    if node.mode == "P" and mode != "P" and (channels := CHANNELS.get(mode)):
        with on_host():
            levels = bytes_of(all_levels(node.palette).convert(mode))
        return looked_up(picture, [0] * channels, [levels[at::channels] for at in range(channels)])
    return None


@_verb(MAKING, {**_BYTES, **_STRAIGHT})
def convert(node: Node, mode: str, dither: Any = None) -> Node | None:
    picture = _converted(node, mode)
    return Node(mode, picture, "convert", node, mode) if picture else None


@_verb(MAKING)
def point(node: Node, levels: Any, mode: str | None) -> Node | None:
    channels, levels = node.picture.channels, list(levels)
    if mode not in (None, node.mode) or len(levels) != 256 * channels:
        return None
    try:
        joined = bytes(levels)
    except ValueError:
        joined = bytes(min(max(level, 0), 255) for level in _ints(levels))
    tables = [joined[at : at + 256] for at in range(0, len(joined), 256)]
    picture = looked_up(node.picture, range(channels), tables)
    return Node(node.mode, picture, "point", node, joined, mode)


@_verb(MAKING)
def getband(node: Node, band: int) -> Node | None:
    if not 0 <= band < node.picture.channels > 1:
        return node if band == 0 else None
    return Node("L", looked_up(node.picture, [band]), "getband", node, band)


@_verb(MAKING, _BYTES.keys() - {"P"})
def filter(node: Node, size: Any, divisor: Any, offset: Any, weights: Any) -> Node | None:
    size, weights, (divisor, offset) = _ints(size), _floats(weights), _floats([divisor, offset])
    if size not in ((3, 3), (5, 5)) or len(weights) != size[0] ** 2 or not divisor:
        return None
    picture = pictures.convolved(node.picture, weights, divisor, offset)
    return Node(node.mode, picture, "filter", node, size, divisor, offset, weights)


def _blurred(node: Node, name: str, radii: Any, values_of: Callable[..., Any]) -> Node | None:
    if min(radii := _floats(radii)) < 0 or (values := values_of(*radii)) is None:
        return None
    return Node(node.mode, node.picture.then(blur.pillow_blur, *values), name, node, radii)


@_verb(MAKING, CHANNELS.keys() - {"P"})
def gaussian_blur(node: Node, radii: Any) -> Node | None:
    return _blurred(node, "gaussian_blur", radii, blur.gaussian_blur_values)


@_verb(MAKING, CHANNELS.keys() - {"P"})
def box_blur(node: Node, radii: Any) -> Node | None:
    return _blurred(node, "box_blur", radii, blur.box_blur_values)


def _transformed(source: Any, canvas: Any, box: Any, *arguments: Any) -> Any:
    return changed(canvas, "transform", box, source, *arguments)


@_verb(WRITING, {**_BYTES, **_STRAIGHT})
def transform(
    canvas: Node, box: Any, node: Node, method: Any, matrix: Any, filter: Any, clears: Any
) -> Node | None:
    ops = {
        Image.Transform.AFFINE: (warp.warp, 6),
        Image.Transform.PERSPECTIVE: (warp.perspective, 8),
    }
    (op, count), matrix, base = ops[method], _floats(matrix), canvas.picture
    is_plain = base.op == "colour" and not (clears and base.fill) and box == (0, 0, *canvas.size)
    if not (is_plain and len(matrix) == count and node.mode == canvas.mode):
        return None
    if not _may_resample(node, filter):
        return None
    variant = FILTERS.index(_FILTERS[filter])
    picture = node.picture.then(op, *matrix, size=base.size, variant=variant, fill=base.fill)
    given = box, int(method), matrix, int(filter), clears
    return Node(node.mode, picture, _transformed, node, canvas, *given)


@_verb(WRITING)
def paste(canvas: Node, what: Any, box: Any, mask: Node | None = None) -> Node | None:
    left, top, right, bottom = box = _ints(box)
    size, channels, masking = (bottom - top, right - left), canvas.picture.channels, None
    if not fits(*size):
        return None
    if mask is not None:
        if mask.mode not in ("L", "LA", "RGBA") or mask.picture.size != size:
            return None
        masking = looked_up(mask.picture, [mask.picture.channels - 1])
    source: Picture | int
    if type(what) is not Node:
        if mask and (
            mask.mode != "L" or channels % 2 == 0
        ):  # Pillow has rules of its own for these
            return None
        pixel = _pixel(canvas.mode, what)
        source, what = packed(pixel), pixel if channels > 1 else pixel[0]
    elif what.picture.size != size:
        return None
    elif what.mode == canvas.mode:
        source = what.picture
    elif picks := canvas.mode == "RGB" and _PICKS.get((what.mode, "RGB")):
        source = looked_up(what.picture, picks)  # type: ignore[arg-type]
    else:
        return None
    picture = pictures.pasted(canvas.picture, source, top, left, size, masking)
    made = Node(canvas.mode, picture, changed, canvas, "paste", what, box, *[mask] * bool(mask))
    made.palette = canvas.palette
    return made


@_verb(WRITING, ("LA", "RGBA"))
def putband(node: Node, band: Node, channel: int) -> Node | None:
    if band.mode != "L" or band.size != node.size or channel != len(node.mode) - 1:
        return None
    picture = node.picture.then(compose.put_band, channel, inputs=(band.picture,))
    return Node(node.mode, picture, changed, node, "putband", band, channel)


@_verb(WRITING, ("LA", "RGBA"))
def fillband(node: Node, channel: int, level: Any) -> Node:
    tables: Sequence[bytes] = [*[SAME_LEVELS] * channel, bytes([level]) * 256]
    picture = looked_up(node.picture, range(channel + 1), tables)
    return Node(node.mode, picture, changed, node, "fillband", channel, operator.index(level))


@_verb(WRITING, ("RGB",))
def setalpha(node: Node) -> Node | None:
    return convert(node, "RGBA")  # type: ignore[no-any-return]


def _set_palette(name: str, node: Node, *given: Any) -> Node | None:
    if node.mode != "P":
        return None
    given = tuple(bytes(one) if isinstance(one, bytearray) else one for one in given)
    all_levels(palette := (*node.palette, (name, *given)))
    made = Node("P", node.picture, changed, node, name, *given)
    made.palette = palette
    return made


for _name in ("putpalette", "putpalettealpha", "putpalettealphas"):
    WRITING[_name] = functools.partial(_set_palette, _name)
