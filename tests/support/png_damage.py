"""Good PNGs of many forms, and ways to damage them.

Most damage keeps the checksums right, or it would get no further than those.
"""

import functools
import zlib

import numpy as np

from tests.support.images import exif_with, picture, save
from tests.support.png_writer import (
    FORMS,
    GREY,
    PALETTE,
    RGB,
    chunks_of,
    deflate,
    exif_chunk,
    joined,
    stream_of,
    with_chunks,
    with_stream,
    write_png,
    xmp_chunk,
)

_TELLING_BYTES = (0, 1, 2, 3, 4, 5, 6, 8, 10, 16, 0x7F, 0x80, 0xFF)
_STRATEGIES = (zlib.Z_DEFAULT_STRATEGY, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED)
_NAMES = (b"note", b"exif", b"xmp", b"transparency", b"interlace", b"bbox", b"XML:com.adobe.xmp")
_METADATA = [
    *((b"gAMA", bytes(4)), (b"cHRM", bytes(32)), (b"sRGB", b"\0"), (b"pHYs", bytes(9))),
    (b"iCCP", b"a profile\0\0" + zlib.compress(bytes(99))),
    (b"zTXt", b"note\0\0" + zlib.compress(b"packed")),
    (b"iTXt", b"note\0\1\0de\0Notiz\0" + zlib.compress(b"packed")),
    (b"prVt", bytes(range(200))),
]
_EXTRAS = [
    *_METADATA,
    *((b"tEXt", name + b"\0" + b'1 tiff:Orientation="6"') for name in _NAMES),
    *((b"tRNS", body) for body in (b"\0", b"\0\1", b"\xff\0\n", b"\1\0", bytes(6))),
    *((b"PLTE", bytes(range(6))), (b"IDAT", b""), (b"IEND", b""), (b"DDAT", b"")),
    (b"acTL", bytes([0, 0, 0, 1, 0, 0, 0, 0])),
    exif_chunk(exif_with(5)),
    xmp_chunk(b"<tiff:Orientation>3<"),
]


@functools.cache
def originals():
    rng = np.random.default_rng(2)
    plain = [
        write_png(rng, 9 + n, 21 - n, *form, interlaced=n % 4 == 0, strategy=_STRATEGIES[n % 3])
        for n, form in enumerate(FORMS)
    ]
    photo, keyed = save(picture(0, 24, 18), "PNG"), [(b"tRNS", b"\0\7" * 3)]
    return [
        *plain,
        with_stream(photo, stream_of(photo), [1, 0, 2, 90, 300]),
        with_chunks(photo, _METADATA, [exif_chunk(exif_with(6))]),
        with_chunks(write_png(rng, 40, 9, PALETTE, 4, flush_every=70), [(b"tRNS", b"\xff\0\x80")]),
        with_chunks(write_png(rng, 7, 40, GREY, 2, level=0), [(b"tRNS", b"\0\0")]),
        with_chunks(write_png(rng, 20, 9, RGB, samples=7, strategy=zlib.Z_FIXED), keyed),
        with_chunks(write_png(rng, 5, 3, GREY), [xmp_chunk(b'<x tiff:Orientation="8"/>')]),
    ]


@functools.cache
def large_originals():
    """Many blocks; a block of several windows; more than one span, and many bands of rows."""
    rng, photo = np.random.default_rng(3), np.asarray(picture(1, 130, 120, noise=30))
    return [
        write_png(rng, 130, 40, samples=photo[:40], memory=3),
        write_png(rng, 130, 120, samples=photo, memory=9, strategy=zlib.Z_HUFFMAN_ONLY),
        write_png(rng, 500, 300, GREY, samples=np.arange(500)[:, None] // 9),
    ]


def _change(rng, data):
    """One change of some bytes."""
    data = bytearray(data or b"\0")
    at, kind = rng.randrange(min(len(data), rng.choice([12, 80, len(data)]))), rng.randrange(8)
    if kind < 3:
        data[at] ^= 1 << rng.randrange(8)
    elif kind < 5:
        data[at] = rng.choice([*_TELLING_BYTES, rng.randrange(256)])
    elif kind == 5:
        data[at:at] = rng.randbytes(rng.choice([1, 1, 2])) * rng.choice([1, 1, 4, 300])
    elif kind == 6:
        del data[at : at + rng.choice([1, 2, 30, 99_999])]
    else:
        other = rng.randrange(len(data))
        data[at:at] = data[other : other + rng.randrange(1, 200)]
    return bytes(data)


def _with_right_adler(stream):
    try:
        return stream[:-4] + zlib.adler32(zlib.decompress(stream[2:], -15)).to_bytes(4)
    except zlib.error:
        return stream


def _change_chunks(rng, data):
    chunks = chunks_of(data)
    at, kind = rng.randrange(len(chunks)), rng.randrange(7)
    if kind < 2:
        chunks[at] = chunks[at][0], _change(rng, chunks[at][1])
    elif kind == 2:
        chunks[at] = _change(rng, chunks[at][0])[:4].ljust(4, b"x"), chunks[at][1]
    elif kind == 3:
        chunks.insert(rng.randrange(len(chunks)), rng.choice([chunks.pop, chunks.__getitem__])(at))
    else:
        name, body = rng.choice(_EXTRAS)
        chunks.insert(max(at, 1), (name, _change(rng, body) if kind == 4 else body))
    return joined(chunks)


def mutate(rng, data):
    """Changes drawn by a `random.Random`: of the rows, the stream, the chunks or the file."""
    levels = rng.choices(range(4), [2, 4, 3, 1], k=rng.choice([1, 1, 1, 2, 4]))
    for level in sorted(levels):
        if level == 0:
            raw = _change(rng, zlib.decompress(stream_of(data)))
            stream = deflate(raw, rng.choice([0, 1, 9]), rng.choice(_STRATEGIES), rng.randint(1, 9))
            data = with_stream(data, stream, rng.choices(range(40), k=rng.randrange(4)))
        elif level == 1:
            stream = _change(rng, stream_of(data))
            data = with_stream(data, _with_right_adler(stream) if rng.random() < 0.8 else stream)
        elif level == 2:
            data = _change_chunks(rng, data)
        else:
            data = data[:8] + _change(rng, data[8:])
    return data
