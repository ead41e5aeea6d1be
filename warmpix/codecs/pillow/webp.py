"""Has libwebp decode a still WebP straight into the caller's memory, through imagecodecs.

Pillow takes every WebP for an animation: it decodes onto a canvas, and copies that three times.
Here it only reads the container of a file that has alpha or metadata. Whatever is unusual or
damaged is left to it whole.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from warmpix.device.base import Bytes

_decode: Callable[..., object] | None = None
with suppress(ImportError):  # it has no wheels for some processors
    import imagecodecs

    _decode = imagecodecs.webp_decode if imagecodecs.WEBP.available else None

_HAS_PROFILE, _HAS_ALPHA, _IS_ANIMATED = 0x20, 0x10, 0x02  # flags of the VP8X chunk
_CHUNK = struct.Struct("<4sI")
_LOSSY_SIDES = struct.Struct("<14xHH")  # 14 bits each, from the start of the chunk
_FIRST_CHUNK = 12
_BEFORE_THE_PICTURE: tuple[bytes, ...] = b"VP8X", b"ICCP", b"ALPH"


class Still(NamedTuple):
    # Up to the end of its picture. libwebp would read on into later chunks if that ran short, which
    # Pillow does not let it.
    file: bytes
    bare_size: tuple[int, int] | None  # width and height, if it is lossy with no alpha or metadata


def still_of(data: bytes) -> Still | None:
    """Reads the chunks of a plain still. Returns None for any other file."""
    if _decode is None or data[:4] != b"RIFF" or data[8:12] != b"WEBP":
        return None
    at, flags, allowed = _FIRST_CHUNK, 0, _BEFORE_THE_PICTURE
    end = min(len(data), whole := 8 + _CHUNK.unpack_from(data)[1])
    while at + _CHUNK.size < end:
        name, size = _CHUNK.unpack_from(data, at)
        if name == b"VP8X":
            flags = data[at + _CHUNK.size]
        start, at = at, at + _CHUNK.size + size + size % 2
        if at > end or flags & _IS_ANIMATED or (name == b"ALPH" and not flags & _HAS_ALPHA):
            break
        if name in (b"VP8 ", b"VP8L"):
            file = data[:at] if at == whole else _CHUNK.pack(b"RIFF", at - 8) + data[8:at]
            if name == b"VP8L" or flags & ~_HAS_PROFILE or at < whole or size < _LOSSY_SIDES.size:
                return Still(file, None)
            width, height = _LOSSY_SIDES.unpack_from(data, start)
            return Still(file, (width & 0x3FFF, height & 0x3FFF))
        if name not in allowed:
            break
        allowed = allowed[allowed.index(name) + 1 :]
    return None


def decode_into(still: bytes, pixels: Bytes) -> None:
    """Fills height x width x channels with RGB or RGBA. Raises if it is damaged or does not fit."""
    assert _decode is not None
    _decode(still, hasalpha=pixels.shape[2] == 4, out=pixels)
