"""The kernels that decode a round of files, and the scratch that they pass their work through."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from warmpix.decoder import layout
from warmpix.decoder.layout import Room
from warmpix.device import Device, Scratch, Stream
from warmpix.device.base import Kernel

_BLOCK_BYTES = 64
_FEW_BYTES = 512 << 10  # of files, for which a second allocation costs more than a guess wastes
_MEMOS, _PLANES = 10, 14  # their places among the arrays


class Survey(NamedTuple):
    """A batch whose survey is queued on `stream`, and the addresses of what that leaves."""

    device: Device
    kernels: Mapping[str, Kernel]
    stream: Stream
    files: int
    upload: int
    frames: int
    summaries: int
    scouted: bool  # whether the GPU has threads to spare for `scout_runs`


class Guess(NamedTuple):
    room: Room
    sizes: tuple[int, ...]


def scratch_sizes(files: int, room: Room, planes: bool) -> tuple[int, ...]:
    """Of the arrays that `prepare` fills, in its order, then of `decode_entropy`'s, then perhaps of
    the planes. They are the largest, so where `room` is a large guess they are better left out."""
    _, tiles, groups, patches, tables, blocks, quads = room
    runs = tiles * layout.TILE_RUNS
    return (
        *(files * layout.AMOUNTS_BYTES, files * 4, 8),
        *(tables * layout.CODEBOOK_BYTES, tables * layout.LOOKUP_BYTES),
        *(tiles * layout.NOTICE_BYTES, tiles * 2, groups * 2, patches * 2),
        *(runs * 16, runs * 64, quads * 8 + 16, blocks * 8, runs * 8),
        *((blocks * _BLOCK_BYTES,) if planes else ()),
    )


@functools.lru_cache(64)
def guess_room(files: int, size: int, run_bytes: int, budget: int) -> Guess | None:
    """Enough for `size` bytes of usual files: one scan, and four bytes or more for each block.

    It has fewer blocks if it would otherwise pass `budget` once their planes are added.
    """

    def with_blocks(blocks: int) -> Room:
        tiles = size // (run_bytes * layout.TILE_RUNS) + files
        groups = blocks // layout.GROUP_BLOCKS + files
        quads = size + size // run_bytes + blocks // 2 + 512 * files + 8192  # as in read_scan
        return Room(4, tiles, groups, 4 * groups, 4 * files, blocks, quads)

    spare = budget - sum(scratch_sizes(files, with_blocks(0), planes=False))
    blocks = min(size // 4 + 16384, spare // (_BLOCK_BYTES + 13))  # and its record, token and maps
    if blocks < size // 32:
        return None
    room = with_blocks(blocks)
    return Guess(room, scratch_sizes(files, room, planes=size <= _FEW_BYTES))


class Stages:
    """Call each method once, in order, and `free` in any case. None blocks."""

    def __init__(self, survey: Survey, room: Room, sizes: tuple[int, ...]) -> None:
        self.room = room
        self._survey = survey
        self._scratch = Scratch(survey.device, sizes, survey.stream)
        self._arrays = self._scratch.addresses
        self._planes: Scratch | None = None

    def decode_entropy(self, wanted: int) -> None:
        """For the files whose bytes at `wanted` are not zero, or all if that is null.

        Does nothing if they need more than the room.
        """
        _, kernels, stream, files, upload, frames, _, scouted = self._survey
        room, arrays = self.room, self._arrays
        firsts, verdicts, tickets, books, lookups, notices, tile_files = arrays[:7]
        blocks = files * layout.PREPARE_PARTS
        kernels["prepare"](stream, blocks, frames, files, wanted, *room, *arrays[:9])
        tiles = upload, upload, frames, firsts, tile_files, tickets, books, lookups
        shared = room.most_tables * layout.LOOKUP_BYTES
        if scouted:
            blocks = room.tiles * layout.SCOUT_PARTS
            kernels["scout_runs"](stream, blocks, *tiles, arrays[_MEMOS], shared=shared)
        work = notices, *arrays[9:_PLANES], verdicts, int(scouted)
        kernels["decode_entropy"](stream, room.tiles, *tiles, *work, shared=shared)

    def inverse_dct(self, needed: Room) -> None:
        """`needed` is exactly what the files take. Puts their verdicts into the summaries."""
        device, kernels, stream, _, upload, frames, summaries, _ = self._survey
        if len(self._arrays) == _PLANES:
            self._planes = Scratch(device, [needed.blocks * _BLOCK_BYTES], stream)
            self._arrays = self._arrays + self._planes.addresses
        arrays, self._patches = self._arrays, needed.patches
        kernels["inverse_dct"](
            *(stream, needed.groups, upload, upload, frames, arrays[0], arrays[7]),
            *(*arrays[11:], arrays[1], summaries),
        )

    def write_pixels(self, targets: int) -> None:
        (_, kernels, stream, _, _, frames, _, _), arrays = self._survey, self._arrays
        kernels["write_pixels"](
            stream, self._patches, frames, arrays[0], arrays[8], arrays[_PLANES], arrays[1], targets
        )

    def free(self) -> None:
        self._scratch.free()
        if self._planes is not None:
            self._planes.free()
