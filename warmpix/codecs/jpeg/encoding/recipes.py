"""The tables and the header for a format: what the kernels' `Recipe` holds."""

import functools
import itertools
import struct
from pathlib import Path

import numpy as np

from warmpix.codecs.jpeg.format import JpegFormat
from warmpix.device import KernelSource
from warmpix.device.base import Ints
from warmpix.ops.op import Records

_DECODERS = Path(__file__).parents[1] / "kernels"

ENCODER_SOURCE = KernelSource(
    Path(__file__).parent / "kernels",
    (str(_DECODERS / "lanes.cuh"), "picture.cuh", "samples.cuh", "dct.cuh", "tiles.cu", "files.cu"),
)
_STANDARD_TABLES = KernelSource(_DECODERS, ("standard_tables.cuh",))

_FACTORS = {"4:4:4": (1, 1), "4:2:2": (2, 1), "4:2:0": (2, 2)}  # luma's, across and down
_ZIGZAG = sorted(range(64), key=lambda i: (d := i // 8 + i % 8, i // 8 if d % 2 else i % 8))
# ITU-T T.81 annex K.1 and K.2, by rows
_BASE_STEPS = (
    (
        16, 11, 10, 16, 24, 40, 51, 61,         12, 12, 14, 19, 26, 58, 60, 55,
        14, 13, 16, 24, 40, 57, 69, 56,         14, 17, 22, 29, 51, 87, 80, 62,
        18, 22, 37, 56, 68, 109, 103, 77,       24, 35, 55, 64, 81, 104, 113, 92,
        49, 64, 78, 87, 103, 121, 120, 101,     72, 92, 95, 98, 112, 100, 103, 99,
    ),
    (
        17, 18, 24, 47, 99, 99, 99, 99,         18, 21, 26, 66, 99, 99, 99, 99,
        24, 26, 56, 99, 99, 99, 99, 99,         47, 66, *[99] * 38,
    ),
)  # fmt: skip


def _steps_at(quality: int) -> Ints:
    """Scales the quantisation tables as libjpeg does."""
    percent = 5000 // max(quality, 1) if quality < 50 else 200 - 2 * quality
    return np.asarray(np.clip((np.array(_BASE_STEPS) * percent + 50) // 100, 1, 255))


@functools.cache
def _huffman_tables() -> list[tuple[bytes, bytes]]:
    """Gives luma's and chroma's DC and AC tables, as a DHT segment states them."""
    rows = (map(bytes, _STANDARD_TABLES.rows(name)) for name in ("STANDARD_DC", "STANDARD_AC"))
    return list(zip(*rows, strict=True))


def _codes_of(table: bytes, size: int) -> list[int]:
    """Gives each symbol's bits << 8 | their number."""
    codes, code, symbols = [0] * size, 0, iter(table[16:])
    for length, count in enumerate(table[:16], 1):
        for symbol in itertools.islice(symbols, count):
            codes[symbol], code = code << 8 | length, code + 1
        code *= 2
    return codes


def _segment(marker: int, *body: int) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + bytes(body)


def _header(steps: Ints, across: int, down: int, channels: int) -> tuple[bytes, int]:
    """Writes all that precedes the scan. Also returns where height and width are to go."""
    kinds = range(min(channels, 2))
    start = b"\xff\xd8" + _segment(0xE0, *b"JFIF\0", 1, 1, 0, 0, 1, 0, 1, 0, 0)
    start += b"".join(_segment(0xDB, kind, *steps[kind, _ZIGZAG].tolist()) for kind in kinds)
    components = 1, across << 4 | down, 0, 2, 0x11, 1, 3, 0x11, 1
    segments = [_segment(0xC0, 8, 0, 0, 0, 0, channels, *components[: 3 * channels])]
    for kind in kinds:
        dc, ac = _huffman_tables()[kind]
        segments += _segment(0xC4, kind, *dc), _segment(0xC4, 0x10 | kind, *ac)
    selectors = 1, 0x00, 2, 0x11, 3, 0x11
    segments.append(_segment(0xDA, channels, *selectors[: 2 * channels], 0, 63, 0))
    return start + b"".join(segments), len(start) + 5


def recipe_for(format: JpegFormat, channels: int) -> Records:
    """Returns an array of one Recipe."""
    across, down = _FACTORS[str(format.subsampling)] if channels == 3 else (1, 1)
    recipe, steps = np.zeros(1, ENCODER_SOURCE.struct("Recipe")), _steps_at(format.quality)
    header, sides_at = _header(steps, across, down, channels)
    tables = recipe["tables"]
    tables["halves"], tables["reciprocals"] = 4 * steps, -(-(1 << 32) // (8 * steps))
    tables["codes"] = [_codes_of(ac, 256) + _codes_of(dc, 12) for dc, ac in _huffman_tables()]
    recipe["zigzag"], recipe["channels"] = np.argsort(_ZIGZAG), channels
    recipe["across"], recipe["down"] = across, down
    recipe["mcu_blocks"] = across * down + channels - 1
    recipe["header_bytes"], recipe["sides_at"] = len(header), sides_at
    recipe["header"][0, : len(header)] = list(header)
    return recipe
