"""The host's view of the structures and sizes in kernels/frame.cuh."""

from pathlib import Path

import numpy as np

from warmpix.device import Program

PROGRAM = Program(
    Path(__file__).parent / "kernels",
    (
        *("frame.cuh", "blake3.cu"),
        *("markers.cu", "metadata.cuh", "standard_tables.cuh", "headers.cu"),
        *("huffman.cuh", "prepare.cu", "runs.cuh", "prefix.cuh", "entropy.cu"),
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
    "bad_code",
    "short_scan",
    "bad_restart",
    "out_of_range",
    "slow_to_sync",
)

# Amounts: tiles, groups, patches, tables, blocks, quads.
SUMMARY = np.dtype(
    [
        ("verdict", "u4"),
        ("width", "u4"),
        ("height", "u4"),
        ("orientation", "u4"),
        ("most_tables", "u4"),
        ("amounts", "u4", 6),
    ]
)
JOB = np.dtype([("pixels", "u8"), ("file", "u4"), ("orientation", "u4"), ("first", "u4", 6)])

# Scratch bytes for one of each amount, give or take the small arrays.
SCRATCH_PER_AMOUNT = np.array(
    [TILE_RUNS * 24, 2, 2, LOOKUP_BYTES + CODEBOOK_BYTES, 72, 8], np.int64
)
