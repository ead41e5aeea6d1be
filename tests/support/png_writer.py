"""Writes PNGs of any form, as Pillow cannot: each depth, Adam7, any filters and chunks."""

import itertools
import struct
import zlib

import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n"
GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
SAMPLES = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}
# Each valid pair of a colour type and a depth.
FORMS = [
    *((GREY, depth) for depth in (1, 2, 4, 8, 16)),
    *((PALETTE, depth) for depth in (1, 2, 4, 8)),
    *((colour, depth) for colour in (RGB, GREY_ALPHA, RGBA) for depth in (8, 16)),
]
# Each pass's first row and column, and its steps down and across.
_ADAM7 = (
    *((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4)),
    *((2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)),
)


def joined(chunks):
    """The file of these (type, body) pairs, with their lengths and CRCs."""
    return SIGNATURE + b"".join(
        len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)
        for kind, body in chunks
    )


def chunks_of(data):
    chunks, at = [], len(SIGNATURE)
    while at + 12 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        chunks.append((kind, data[at + 8 : at + 8 + size]))
        at += 12 + size
    return chunks


def stream_of(data):
    return b"".join(body for kind, body in chunks_of(data) if kind == b"IDAT")


def with_stream(data, stream, sizes=()):
    """The file with other image data, cut into chunks of these sizes and one for the rest."""
    chunks, bounds = chunks_of(data), [0, *np.cumsum(sizes, dtype=int), None]
    first = [kind for kind, _ in chunks].index(b"IDAT")
    parts = [(b"IDAT", stream[a:b]) for a, b in itertools.pairwise(bounds)]
    return joined([*chunks[:first], *parts, *(c for c in chunks[first:] if c[0] != b"IDAT")])


def with_chunks(data, before=(), after=()):
    """The file with more chunks just before its image data, and just before its end."""
    chunks = chunks_of(data)
    first = [kind for kind, _ in chunks].index(b"IDAT")
    return joined([*chunks[:first], *before, *chunks[first:-1], *after, chunks[-1]])


def deflate(raw, level=6, strategy=zlib.Z_DEFAULT_STRATEGY, memory=8, window=15, flush_every=None):
    packer = zlib.compressobj(level, zlib.DEFLATED, window, memory, strategy)
    if not flush_every:
        return packer.compress(raw) + packer.flush()
    parts = (raw[at : at + flush_every] for at in range(0, len(raw), flush_every))
    flushed = b"".join(packer.compress(p) + packer.flush(zlib.Z_SYNC_FLUSH) for p in parts)
    return flushed + packer.flush()


def _packed(samples, depth):
    rows = samples.reshape(len(samples), -1)
    if depth == 16:
        return np.ascontiguousarray(rows, ">u2").view(np.uint8)
    bits = np.unpackbits(rows.astype(np.uint8)[..., None], axis=2)[..., 8 - depth :]
    return np.packbits(bits.reshape(len(rows), -1), axis=1)


def _filtered(rows, step, filters):
    padded = np.pad(rows.astype(int), ((1, 0), (step, 0)))
    near = left, up, corner = padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    paeth = np.choose(np.abs(left + up - corner - np.array(near)).argmin(0), near)
    guess = np.choose(filters[:, None], [0 * left, left, up, (left + up) // 2, paeth])
    return np.column_stack([filters, rows - guess]).astype(np.uint8).tobytes()


def write_png(rng, width, height, colour=RGB, depth=8, interlaced=False, samples=None, **how):
    """A file whose rows have random filters. Without `samples`, it has noise, much of it repeated.

    `how` is for `deflate`.
    """
    shape = height, width, SAMPLES[colour]
    if samples is None:
        samples = rng.integers(0, 1 << depth, shape)
        samples[rng.random(shape[:2]) < 0.7] = samples[0, 0]
    samples, raw = np.broadcast_to(samples, shape), b""
    for top, first, down, across in _ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if (part := samples[top::down, first::across]).size:
            step = max(SAMPLES[colour] * depth // 8, 1)
            raw += _filtered(_packed(part, depth), step, rng.integers(0, 5, len(part)))
    header = b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    palette = [(b"PLTE", rng.bytes(3 << depth))] if colour == PALETTE else []
    return joined([header, *palette, (b"IDAT", deflate(raw, **how)), (b"IEND", b"")])


def xmp_chunk(text):
    return b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + text


def exif_chunk(exif):
    """Takes what Pillow's `Exif.tobytes` gives."""
    return b"eXIf", exif.removeprefix(b"Exif\0\0")
