"""The kernels' constants and structs, as read from their source."""

from pathlib import Path
from typing import NamedTuple

from warmpix.codecs.ingest import EXIF_HEADER, UPLOAD_HEADER
from warmpix.device import KernelSource

KERNEL_SOURCE = KernelSource(
    Path(__file__).parent / "kernels",
    (
        *(str(UPLOAD_HEADER), str(EXIF_HEADER)),
        *("frame.cuh", "huffman.cuh", "progression.cuh", "markers.cu"),
        *("metadata.cuh", "standard_tables.cuh", "table_checks.cuh", "headers.cu"),
        *("prepare.cu", "subsequence.cuh", "tiles.cuh", "memo.cuh"),
        *("prefix.cuh", "synchronise.cuh", "tokens.cuh", "entropy.cu"),
        *("lanes.cuh", "destuff.cu", "symbol_walk.cuh", "index.cu"),
        *("idct.cu", "assemble.cu", "upsample.cuh", "colour.cu"),
    ),
)

MAX_SUBSEQ_BYTES = KERNEL_SOURCE.constant("MAX_SUBSEQ_BYTES")
TILE_SUBSEQS = KERNEL_SOURCE.constant("TILE_SUBSEQS")
GROUP_BLOCKS = KERNEL_SOURCE.constant("GROUP_BLOCKS")
PAGES_PER_BLOCK = KERNEL_SOURCE.constant("MARKER_THREADS / WARP")
PREPARE_PARTS = KERNEL_SOURCE.constant("PREPARE_PARTS")
COST_UNIT = KERNEL_SOURCE.constant("COST_UNIT")
TILE_SHARED_BYTES = 39 * 1024  # decode_entropy's static shared memory, rounded up

SUMMARY, FRAME = KERNEL_SOURCE.struct("Summary"), KERNEL_SOURCE.struct("JpegFrame")
BYTES = {
    name: KERNEL_SOURCE.struct(name).itemsize
    for name in (
        *("Amounts", "Codebook", "LaterScan", "Lookup", "Record"),
        *("RestartMask", "ExitMemo", "Tickets", "TileState"),
    )
}
WORD = {name: SUMMARY.fields[name][1] // 4 for name in SUMMARY.names or ()}  # type: ignore[index]
REASONS = ["", *map(str.lower, KERNEL_SOURCE.enum("Status")[1:])]  # why a file is left to Pillow


class ScratchCounts(NamedTuple):
    """What a round needs, or has: the most tables of any one scan, and the sum of Amounts."""

    most_tables: int
    tiles: int
    groups: int
    patches: int
    tables: int
    blocks: int
    quads: int
