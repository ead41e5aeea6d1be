"""The host's view of the structures and sizes in kernels/frame.cuh."""

from pathlib import Path
from typing import NamedTuple

from warmpix.device import Program

PROGRAM = Program(
    Path(__file__).parent / "kernels",
    (
        *("frame.cuh", "blake3.cu"),
        *("markers.cu", "metadata.cuh", "standard_tables.cuh", "headers.cu"),
        *("huffman.cuh", "prepare.cu", "runs.cuh", "tiles.cuh", "memo.cuh"),
        *("scout.cu", "prefix.cuh", "entropy.cu"),
        *("idct.cu", "upsample.cuh", "colour.cu"),
    ),
)

CHUNK_BYTES = 1024
PAGE_BYTES = 512
MAX_RUN_BYTES = 128
TILE_RUNS = 256
GROUP_BLOCKS = 128
HASH_THREADS = 64
PAGES_PER_BLOCK = 8
PREPARE_PARTS = 4
SCOUT_PARTS = 8
FRAME_BYTES = 648
AMOUNTS_BYTES = 24
NOTICE_BYTES = 32
LOOKUP_BYTES = 4064
CODEBOOK_BYTES = 640
TILE_SHARED_BYTES = 39 * 1024  # decode_entropy's static shared memory, rounded up

# By Verdict: why a file is left to Pillow.
REASONS = (
    "",
    "not_jpeg",
    "progressive",
    "other_coding",
    "odd_header",
    "too_large",
    "bad_code",
    "short_scan",
    "bad_restart",
    "out_of_range",
    "slow_to_sync",
)

DIGEST_WORDS = 8
SUMMARY_WORDS = 13
COST_UNIT = 1024


class Column:
    """Of a Summary."""

    VERDICT, HEIGHT, WIDTH, ORIENTATION, PLAIN, MOST_TABLES, COST, AMOUNTS = range(8)


class Room(NamedTuple):
    """What a round needs, or has: the most tables of any one scan, and the sum of Amounts."""

    most_tables: int
    tiles: int
    groups: int
    patches: int
    tables: int
    blocks: int
    quads: int
