"""Has libwebp decode a still WebP straight into the caller's memory, through imagecodecs.

Pillow takes every WebP for an animation: it decodes onto a canvas, and copies that three times.
Here it only reads the container, and so decides the size, the mode and the metadata. Whatever is
unusual or damaged is left to it whole.
"""

import struct
from collections.abc import Callable
from contextlib import suppress

from warmpix.device.base import Bytes

_decode: Callable[..., object] | None = None
with suppress(ImportError):  # it has no wheels for some processors
    import imagecodecs

    _decode = imagecodecs.webp_decode if imagecodecs.WEBP.available else None

_HAS_ALPHA, _IS_ANIMATED = 0x10, 0x02  # flags of the VP8X chunk
_CHUNK = struct.Struct("<4sI")
_FIRST_CHUNK = 12
_BEFORE_THE_PICTURE: tuple[bytes, ...] = b"VP8X", b"ICCP", b"ALPH"


def still_of(data: bytes) -> bytes | None:
    """Returns a plain still's file up to the end of its picture, and None for any other file.

    libwebp would read on into later chunks if the picture ran short, which Pillow does not let it.
    """
    if _decode is None or data[:4] != b"RIFF" or data[8:12] != b"WEBP":
        return None
    at, flags, allowed = _FIRST_CHUNK, 0, _BEFORE_THE_PICTURE
    end = min(len(data), 8 + _CHUNK.unpack_from(data)[1])
    while at + _CHUNK.size < end:
        name, size = _CHUNK.unpack_from(data, at)
        if name == b"VP8X":
            flags = data[at + _CHUNK.size]
        at += _CHUNK.size + size + size % 2
        if at > end or flags & _IS_ANIMATED or (name == b"ALPH" and not flags & _HAS_ALPHA):
            break
        if name in (b"VP8 ", b"VP8L"):
            return data if at == len(data) else _CHUNK.pack(b"RIFF", at - 8) + data[8:at]
        if name not in allowed:
            break
        allowed = allowed[allowed.index(name) + 1 :]
    return None


def decode_into(still: bytes, pixels: Bytes) -> None:
    """Fills height x width x channels with RGB or RGBA. Raises if it is damaged or does not fit."""
    assert _decode is not None
    _decode(still, hasalpha=pixels.shape[2] == 4, out=pixels)
