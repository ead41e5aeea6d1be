"""Pictures: images of bytes, as the op table makes them from files and from given pixels.

A picture never changes. The functions here make one from others, and fold what Pillow does in
several calls into one op.
"""

import math
import operator
import struct
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from warmpix.ops import blur, colour, compose, geometry
from warmpix.ops.op import FILTERS, PADDINGS, PixelOp

Size: TypeAlias = tuple[int, int]  # height and width
Resize: TypeAlias = Literal["pillow", "region", "torch", "torch_float", "values"]  # as in a plan
# Besides the pixel ops and the resizes: a file, given bytes, and one colour.
Kind: TypeAlias = PixelOp | Resize | Literal["file", "pixels", "colour"]

SAME_LEVELS = bytes(range(256))
SMOOTH = (1, 1, 1, 1, 5, 1, 1, 1, 1)  # the weights that the sharpness enhancer takes its base by

_LONGEST_SIDE, _MOST_PIXELS = 1 << 16, 1 << 26
_CONSTANT, _GREY = PADDINGS.index("constant"), colour.RECOLOURINGS.index("grey")
_description = operator.attrgetter("op", "size", "values", "variant", "fill", "inputs")


class Picture:
    """`values`, `variant` and `fill` are its op's. `inputs` are further pictures, or bytes."""

    __slots__ = ("channels", "fill", "inputs", "op", "size", "source", "values", "variant")

    def __init__(
        self,
        op: Kind,
        source: Any,
        size: Size,
        channels: int,
        values: tuple[float, ...] = (),
        variant: int = 0,
        fill: int = 0,
        inputs: tuple["Picture | bytes | None", ...] = (),
    ) -> None:
        self.op, self.source, self.size, self.channels = op, source, size, channels
        self.values, self.variant, self.fill, self.inputs = values, variant, fill, inputs

    def then(self, op: Kind, *values: float, size: Size | None = None, **more: Any) -> "Picture":
        """Applies an op that keeps the channels."""
        return Picture(op, self, size or self.size, self.channels, values, **more)


def are_same(first: Picture, second: Picture) -> bool:
    """Tells whether two are one, or the same part of one. A view's is made anew for each op."""
    while first is not second and first.op in (geometry.crop, colour.lookup):
        if _description(first) != _description(second):
            return False
        first, second = first.source, second.source
    return first is second


def fits(height: int, width: int) -> bool:
    """Tells whether a picture may have this size."""
    return 0 < height < _LONGEST_SIDE > width > 0 and height * width <= _MOST_PIXELS


def packed(pixel: Sequence[int]) -> int:
    """Makes an op's `fill` of a pixel's one to four bytes."""
    return int.from_bytes(pixel if len(pixel) > 2 else (pixel[0],) * 3 + (*pixel[1:],), "little")


def of_colour(size: Size, pixel: Sequence[int]) -> Picture:
    return Picture("colour", bytes(pixel), size, len(pixel), fill=packed(pixel))


def cropped(picture: Picture, top: int, left: int, size: Size, fill: int = 0) -> Picture:
    """Cuts a box out, which has `fill` beyond the picture."""
    if not (top or left) and size == picture.size:
        return picture
    return Picture(geometry.crop, picture, size, picture.channels, (top, left), _CONSTANT, fill)


def flipped(picture: Picture, axis: int) -> Picture:
    return Picture(geometry.flip, picture, picture.size, picture.channels, (), axis)


def resized(
    picture: Picture, how: Kind, size: Size, filter: str, region: tuple[float, ...] = ()
) -> Picture:
    return Picture(how, picture, size, picture.channels, region, FILTERS.index(filter))


def _as_lookup(picture: Picture) -> tuple[Picture, Sequence[Any], list[bytes]]:
    """Gives a picture as another's channels and a table for each."""
    if picture.op is not colour.lookup:
        return picture, range(picture.channels), [SAME_LEVELS] * picture.channels
    tables: Any = picture.inputs[0]
    return picture.source, picture.values, [tables[at:][:256] for at in range(0, len(tables), 256)]


def _lookup(source: Picture, picks: tuple[int, ...], tables: bytes) -> Picture:
    if picks == tuple(range(source.channels)) and tables == SAME_LEVELS * len(picks):
        return source
    return Picture(colour.lookup, source, source.size, len(picks), picks, inputs=(tables,))


def looked_up(picture: Picture, picks: Sequence[int], tables: Sequence[bytes] = ()) -> Picture:
    """Makes each channel from one of the picture's, by a table of 256 bytes or unchanged."""
    source, earlier_picks, earlier = _as_lookup(picture)
    parts = [earlier[pick] for pick in picks]
    joined = b"".join(map(bytes.translate, parts, tables) if tables else parts)
    return _lookup(source, tuple([earlier_picks[pick] for pick in picks]), joined)


def merged(bands: Sequence[Picture]) -> Picture:
    """Joins pictures of one channel each."""
    sources, picks, tables = zip(*map(_as_lookup, bands), strict=True)
    apart = [source is not sources[0] for source in sources]
    own = tuple(0 if is_apart else pick for is_apart, (pick,) in zip(apart, picks, strict=True))
    picture = _lookup(sources[0], own, b"".join(table for (table,) in tables))
    for channel, band in enumerate(bands):
        if apart[channel]:
            picture = picture.then(compose.put_band, channel, inputs=(band,))
    return picture


def greyed(picture: Picture, channels: int) -> Picture:
    return Picture(colour.recolour, picture, picture.size, channels, variant=_GREY)


def blended(base: Picture, picture: Picture, factor: float) -> Picture:
    """Does what `Image.blend` does. An enhancer's base need not be made."""
    is_opaque, op = picture.channels % 2, None
    if base.op is colour.contrast and base.source is picture and base.values == (0,):
        op = colour.contrast
    elif is_opaque and base.op == "colour" and not base.fill:
        op = colour.brightness
    elif is_opaque and base.op is blur.convolve and base.source is picture:
        op = colour.sharpness if (base.values, base.inputs) == _SMOOTHING else None
    elif picture.channels == 3 and base.op is colour.lookup and base.inputs == (SAME_LEVELS * 3,):
        grey = base.source
        if grey.op is colour.recolour and grey.channels == 1 and grey.source is picture:
            op = colour.saturation
    return picture.then(op, factor) if op else picture.then(compose.blend, factor, inputs=(base,))


def convolved(picture: Picture, weights: Sequence[float], divisor: float, offset: float) -> Picture:
    data = struct.pack(f"{len(weights)}f", *weights)
    return picture.then(blur.convolve, math.isqrt(len(weights)), divisor, offset, inputs=(data,))


_SMOOTHING = (3, 13, 0), (struct.pack("9f", *SMOOTH),)


def pasted(
    canvas: Picture, what: Picture | int, top: int, left: int, size: Size, mask: Picture | None
) -> Picture:
    """Pastes a picture of that size, or a packed colour."""
    if isinstance(what, int):
        return canvas.then(compose.paste, top, left, *size, fill=what, inputs=(None, mask))
    if canvas.op == "colour" and mask is None:  # which is padding
        return cropped(what, -top, -left, canvas.size, canvas.fill)
    return canvas.then(compose.paste, top, left, *size, inputs=(what, mask))
