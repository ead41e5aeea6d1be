"""The kernels' constants and structs, as read from their source."""

from pathlib import Path

from warmpix.codecs.ingest import EXIF_HEADER, UPLOAD_HEADER
from warmpix.device import KernelSource

_FOLDER, _COMMON = Path(__file__).parent / "kernels", (str(EXIF_HEADER), "frame.cuh")

HEADER_SOURCE = KernelSource(
    _FOLDER, (str(UPLOAD_HEADER), *_COMMON, "crc.cuh", "metadata.cuh", "chunks.cu")
)
DECODE_SOURCE = KernelSource(
    _FOLDER,
    (*_COMMON, "join.cu", "huffman.cuh", "matches.cuh", "inflate.cu", "unfilter.cu", "pixels.cu"),
)

PASSES = DECODE_SOURCE.constant("PASSES")
SPAN_CELLS = DECODE_SOURCE.constant("SPAN_CELLS")
WINDOW_BYTES = DECODE_SOURCE.constant("WINDOW_BYTES")
PATCH_PIXELS = DECODE_SOURCE.constant("PATCH_PIXELS")
NO_BACKGROUND = DECODE_SOURCE.constant("NO_BACKGROUND")

JOB, OUTPUT = DECODE_SOURCE.struct("PngJob"), DECODE_SOURCE.struct("PngOutput")
WORD = {name: field[1] // 4 for name, field in (JOB["frame"].fields or {}).items()}
FRAME_WORDS = JOB["frame"].itemsize // 4
REASONS = ["", *map(str.lower, DECODE_SOURCE.enum("Status")[1:])]  # why a file is left to Pillow
NOT_PNG = REASONS.index("not_png")
