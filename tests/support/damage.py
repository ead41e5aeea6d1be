"""Good JPEGs of many forms, and ways to damage them. png_damage.py has the same for PNG."""

import functools

import numpy as np
from PIL import Image

from tests.support import png_damage
from tests.support.images import exif_with, jpeg, picture, save
from tests.support.jpeg_writer import segment, write_jpeg
from tests.support.progressive_writer import Scan, random_script, write_progressive

_TELLING_BYTES = (0, 1, 2, 3, 4, 0x11, 0x22, 0x41, 0xFF)
_MARKERS = (0, 0xFF, 0xD0, 0xD1, 0xD9, 0xDA, 0xC4)


def _metadata():
    """What a photo editor leaves."""
    exif = Image.Exif()
    exif.endian = "<"
    exif.update({0x010F: "a maker", 0x0112: 8, 0x011A: 72.0})
    return b"".join(
        [
            segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0<x/>"),
            segment(0xE1, exif.tobytes()),
            segment(0xED, b"Photoshop 3.0\0" + b"8BIM\4\4\1a\0\0\0\3abc\0" * 2),
            segment(0xEE, b"Adobe\0d\0\0\0\0\2"),
        ]
    )


def _with_equal_tables(data):
    """Gives the green of an RGB file its own copy of the DC table."""
    at = data.index(b"\xff\xc4\0\x1f\0")
    again = segment(0xC4, b"\1" + data[at + 5 : at + 33])
    return data[:at] + again + data[at:].replace(b"R\0G\0", b"R\0G\x10", 1)


@functools.cache
def originals():
    """Small ones, each a single tile of the entropy stage."""
    rng = np.random.default_rng(0)
    return [
        jpeg(0, 40, 24),
        jpeg(1, 33, 17, subsampling=0, optimize=True, quality=95),
        jpeg(2, 48, 32, subsampling=1, restart_marker_blocks=2),
        jpeg(3, 20, 30, exif=exif_with(6), icc_profile=b"profile", optimize=True),
        jpeg(4, 16, 16, xmp=b'<x tiff:Orientation="3"/>', optimize=True),
        save(picture(6, 30, 20).convert("L"), optimize=True),
        save(picture(7, 16, 16).convert("CMYK"), optimize=True),
        save(picture(8, 135, 9).convert("L"), exif=exif_with(7), restart_marker_blocks=1),
        write_jpeg(rng, 30, 20, [(2, 1), (1, 2), (1, 1)], [[0], [1, 2]], restart=3),
        write_jpeg(rng, 20, 20, [(4, 1), (1, 1), (2, 1)], wide_quant=True),
        write_jpeg(rng, 17, 9, [(1, 1)] * 4, restart=1, shared_tables=True, fill=2),
        write_jpeg(rng, 9, 17, [(2, 2), (1, 1), (1, 1), (2, 2)], extra=_metadata()),
        _with_equal_tables(save(picture(9, 16, 8), keep_rgb=True)),
    ]


@functools.cache
def large_originals():
    """Scans of two and three tiles, and one that repeats and so is slow to fall into step."""
    pattern = np.tile(np.asarray(picture(12, 8, 8, noise=90)), (12, 17, 1))
    return [
        save(picture(10, 136, 72, noise=120), quality=100, subsampling=0, exif=exif_with(5)),
        save(picture(11, 200, 168, noise=120), quality=100, restart_marker_blocks=7),
        save(Image.fromarray(pattern), quality=90, subsampling=0),
    ]


@functools.cache
def progressive_originals():
    rng, deep = np.random.default_rng(1), [(1, 0, 3), (1, 3, 2), (1, 2, 1), (1, 1, 0)]
    usual = [(2, 2), (1, 1), (1, 1)]
    refined = [
        Scan([0], low=1),
        *(Scan([0], k, 63, *bits, 5) for k, *bits in deep),
        Scan([0], high=1),
    ]
    in_bands = [Scan([0, 1, 2]), *(Scan([c], 1, 63, restart=c) for c in (2, 0, 1))]
    return [
        jpeg(20, 24, 24, progressive=True),
        jpeg(21, 17, 9, progressive=True, subsampling=0, quality=95, exif=exif_with(6)),
        jpeg(22, 40, 16, progressive=True, subsampling=1, restart_marker_blocks=2),
        save(picture(23, 70, 40).convert("L"), progressive=True, quality=90),
        save(picture(24, 8, 8).convert("CMYK"), progressive=True),
        write_progressive(rng, 56, 48, [(1, 1)], refined, busy=0.4, fill=1, energy=300),
        write_progressive(rng, 20, 20, usual, in_bands, energy=300),
        write_progressive(rng, 30, 9, usual, random_script(rng, usual, [0, 1]), energy=300),
        write_progressive(rng, 90, 40, [(1, 1)], busy=0.1, energy=300),
    ]


@functools.cache
def large_progressive_originals():
    """Scans of many windows and several stretches."""
    image = picture(25, 200, 168, noise=40).convert("L")
    return [save(image, progressive=True, restart_marker_blocks=n) for n in (0, 70)]


# By kind: the small files, and the large ones.
KINDS = {
    "sequential": (originals, large_originals),
    "progressive": (progressive_originals, large_progressive_originals),
}


def mutate(rng, data):
    """One to five changes, drawn by a `random.Random`. Half of them are aimed at the scans."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        first = rng.choice([2, max(2, data.find(b"\xff\xda"))])
        at, kind = rng.randrange(first, len(data)), rng.randrange(9)
        if kind < 2:  # just after a marker, where the lengths and counts are
            marker = data.find(0xFF, rng.randrange(2, len(data)))
            place = min(max(marker + rng.randrange(1, 14), 2), len(data) - 1)
            data[place] = rng.choice([*_TELLING_BYTES, rng.randrange(256)])
        elif kind < 4:
            data[at] ^= 1 << rng.randrange(8)
        elif kind == 4:
            data[at:at] = rng.randbytes(rng.randrange(1, 9))
        elif kind == 5:
            data[at:at] = bytes([0xFF, rng.choice(_MARKERS)])
        elif kind == 6:
            del data[at + 1 : at + 1 + rng.choice([1, 2, 30, 5000])]
        elif kind == 7:
            data[at:at] = rng.choice([b"\0", b"\xff\0", rng.randbytes(2)]) * rng.randrange(1, 300)
        else:
            other = rng.randrange(len(data))
            data[at:at] = data[other : other + rng.randrange(1, 200)]
    return bytes(data)


def mutants(rng, count, kind=None):
    """Of one of KINDS, or "png", or else of both KINDS. One in two hundred is large."""
    if kind == "png":
        pngs = png_damage.originals, png_damage.large_originals
        sources = (pngs[rng.random() < 0.005] for _ in range(count))
        return [png_damage.mutate(rng, rng.choice(files())) for files in sources]
    sources = (KINDS[kind or rng.choice(list(KINDS))][rng.random() < 0.005] for _ in range(count))
    return [mutate(rng, rng.choice(files())) for files in sources]
