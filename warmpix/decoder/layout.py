"""The host's view of the structures and sizes in kernels/frame.cuh."""

from pathlib import Path

from warmpix.device import Program

PROGRAM = Program(
    Path(__file__).parent / "kernels",
    (
        *("frame.cuh", "blake3.cu"),
        *("markers.cu", "metadata.cuh", "standard_tables.cuh", "headers.cu"),
        *("huffman.cuh", "prepare.cu", "runs.cuh", "prefix.cuh", "memo.cuh", "entropy.cu"),
        *("idct.cu", "upsample.cuh", "colour.cu"),
    ),
)

CHUNK_BYTES = 1024
PAGE_BYTES = 512
TILE_RUNS = 256
HASH_THREADS = 64
PAGES_PER_BLOCK = 8
PREPARE_PARTS = 4
FRAME_BYTES = 632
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
JOB_WORDS = 10  # the pixels' address in two, file, orientation, amounts
SUMMARY_WORDS = 14
COST_UNIT = 1024


class Column:
    """Of a Summary. It starts with verdict, height, width, orientation and cost."""

    ORIENTATION = 3
    PLAIN = 5
    MOST_TABLES = 6
    EASE = 7
    AMOUNTS = 8  # tiles, groups, patches, tables, blocks, quads
