"""Tells, without decoding a file, whether Pillow will decode it without an error.

A program may catch the error of a bad file, so any doubtful one is decoded where it is loaded.
"""

import functools
import re
import struct
import zlib

from PIL import Image

from warmpix.frontends.recorder.scope import on_host
from warmpix.native import has_native

_FRAMES, _SCAN, _END = (0xC0, 0xC1, 0xC2), 0xDA, 0xD9
_CODING = {*_FRAMES, 0xC4, 0xDB, 0xDD, _SCAN}
_SKIPPED = {*range(0xE0, 0xF0), 0xFE}
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
_SMALL = 8
_MOST_SEGMENTS = 256
_PNG_CHANNELS, _LAST_PNG_FILTER = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}, 4  # channels by colour type


@has_native
def find_marker(data: bytes, start: int) -> int:
    """Finds the next marker that is no restart, or else the end of the data."""
    return found.start() if (found := _MARKER.search(data, start)) else len(data)


def is_sound_jpeg(data: bytes, mode: str) -> bool:
    """libjpeg only warns of bad codes within a scan. It fails on a file without an end, and on bad
    segments, which it is shown here as those of a tiny image with empty scans."""
    parts, at = [data[:2]], 2
    for _ in range(_MOST_SEGMENTS):
        if at + 2 > len(data) or data[at] != 0xFF:
            return False
        if (code := data[at + 1]) == _END:
            return _decodes(b"".join([*parts, data[at : at + 2]]), mode)
        start, at = at, at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if at < start + 4 or not (code in _CODING or code in _SKIPPED):
            return False
        if code in _FRAMES:
            parts += data[start : start + 5], bytes([0, _SMALL] * 2), data[start + 9 : at]
        elif code in _CODING:
            parts.append(data[start:at])
        if code == _SCAN:
            at = find_marker(data, at)
    return False


@functools.lru_cache(256)
def _decodes(data: bytes, mode: str) -> bool:
    try:
        with on_host():
            Image.frombytes(mode, (_SMALL, _SMALL), data, "jpeg", mode, "")
    except ValueError:
        return False
    return True


def end_of_png_data(data: bytes) -> int | None:
    """Finds the end of a PNG's last IDAT, if those are in one run and hold all its rows, and all
    chunks are whole."""
    view, at, end, parts = memoryview(data), 8, None, list[memoryview]()
    while at + 12 <= len(data):
        kind, after = data[at + 4 : at + 8], at + 8 + int.from_bytes(data[at : at + 4])
        if data[after : after + 4] != zlib.crc32(view[at + 4 : after]).to_bytes(4):
            return None
        if kind == b"IEND":
            return end if _has_all_rows(data, b"".join(parts)) else None
        if kind == b"IDAT":
            if end not in (None, at - 4):
                return None
            end = after
            parts.append(view[at + 8 : after])
        at = after + 4
    return None


def _has_all_rows(png: bytes, stream: bytes) -> bool:
    """A faulty writer gives right checksums to a bad stream. An interlaced one is not examined."""
    try:
        kind, width, height, depth, colour, interlaced = struct.unpack_from(">4sIIBB2xB", png, 12)
        if kind != b"IHDR" or interlaced:
            return False
        row = 1 + (width * depth * _PNG_CHANNELS[colour] + 7) // 8
        rows = (inflater := zlib.decompressobj()).decompress(stream, height * row + 1)
    except (struct.error, zlib.error, KeyError, OverflowError):
        return False
    return inflater.eof and len(rows) == height * row and max(rows[::row]) <= _LAST_PNG_FILTER
