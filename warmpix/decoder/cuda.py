"""The host's side of the CUDA decoder. Launches per batch are fixed, whatever the batch holds.

    survey   upload -> flag_pages -> read_headers      and beside them  hash_chunks -> hash_trees
    decode   prepare -> decode_entropy -> inverse_dct -> write_pixels

The host never looks inside a file. Between the two steps it learns each file's digest and size,
and so can skip the hits and choose where the others' pixels go.
"""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from warmpix.decoder import layout, pillow
from warmpix.decoder.layout import CHUNK_BYTES, Column
from warmpix.decoder.limits import Limits
from warmpix.device import Device, Fence, Scratch, Transfers, switch_stream
from warmpix.device.base import address_of

MAX_FILES = 1024  # in one batch


class Round(NamedTuple):
    """Files of a batch that are decoded together."""

    decoder: str
    places: list[int]
    shapes: list[tuple[int, int, int]]

    def halves(self) -> list["Round"]:
        middle = len(self.places) // 2
        parts = slice(middle), slice(middle, None)
        return [Round(self.decoder, self.places[part], self.shapes[part]) for part in parts]


class Lane:
    """The streams of one batch in progress, and the host memory that its kernels use directly."""

    def __init__(self, device: Device) -> None:
        self.stream, self.hash_stream = device.new_stream(), device.new_stream()
        widths = (layout.DIGEST_WORDS, layout.JOB_WORDS, layout.SUMMARY_WORDS, 1)
        ends = MAX_FILES * np.cumsum(widths)
        words = device.host_memory(4 * int(ends[-1])).view(np.uint32)
        parts = [part.reshape(MAX_FILES, -1) for part in np.split(words, ends[:-1])]
        self.digests, self.jobs, self.summaries, self.verdicts = parts
        self.digests_at, self.jobs_at, self.summaries_at, self.verdicts_at = map(address_of, parts)
        self.targets = self.jobs.view(np.uint64)[:, 0]


class CudaDecoder:
    def __init__(self, transfers: Transfers, limits: Limits) -> None:
        self.transfers = transfers
        self.device = transfers.device
        room = self.device.shared_memory_limit - layout.TILE_SHARED_BYTES
        self.bounds = min(limits.pixels, 1 << 32), room // layout.LOOKUP_BYTES
        self.kernels = self.device.load(layout.PROGRAM)
        self._idle: list[Lane] = []

    def _batch(self, lane: Lane, files: Sequence[bytes | memoryview]) -> "Batch":
        return Batch(self, lane, files)

    @contextmanager
    def open(
        self, files: Sequence[bytes | memoryview], digests: bool, exif: bool
    ) -> Iterator["Batch"]:
        """Queues the upload and survey of up to MAX_FILES files, none of them empty."""
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self.device)
        batch = self._batch(lane, files)
        try:
            batch.start(digests, exif)
            yield batch
        except BaseException:
            lane.stream.record().synchronize()  # queued kernels still use the lane's memory
            raise
        finally:
            batch.free()
            self._idle.append(lane)

    def close(self) -> None:
        self._idle.clear()


class Batch:
    """Call `plan`, then `decode` and `verdicts` in turn for each round."""

    def __init__(self, decoder: CudaDecoder, lane: Lane, files: Sequence[bytes | memoryview]):
        self.stream = lane.stream
        self._decoder, self._lane, self._files = decoder, lane, files
        self._scratch: Scratch | None = None

    def start(self, digests: bool, exif: bool) -> None:
        """The upload is the table of files, then each file from a chunk boundary on."""
        decoder, lane, stream = self._decoder, self._lane, self.stream
        sizes = list(map(len, self._files))
        count = len(sizes)
        *starts, chunks = itertools.accumulate(
            -(-size // CHUNK_BYTES) for size in (8 * count, *sizes)
        )
        table = array("I", bytes(8 * count))
        table[::2], table[1::2] = array("I", starts), array("I", sizes)
        pages = chunks * CHUNK_BYTES // layout.PAGE_BYTES
        size = chunks * CHUNK_BYTES + 16  # the kernels read one vector ahead

        sizes = [size, pages, count * layout.FRAME_BYTES, chunks * 4 * layout.DIGEST_WORDS]
        self._scratch = Scratch(decoder.device, sizes, stream)
        upload, flags, frames, nodes = self._scratch.addresses
        self._upload, self._frames = upload, frames
        offsets = [0, *[start * CHUNK_BYTES for start in starts]]
        decoder.transfers.upload(upload, size, offsets, [table.tobytes(), *self._files], stream)

        kernels = decoder.kernels
        hash_stream = lane.hash_stream if digests else stream
        with switch_stream(stream, hash_stream):
            if digests:
                blocks = -(-chunks // layout.HASH_THREADS)
                kernels["hash_chunks"](hash_stream, blocks, upload, upload, count, chunks, nodes)
                kernels["hash_trees"](hash_stream, count, upload, nodes, lane.digests_at)
            kernels["flag_pages"](stream, -(-pages // layout.PAGES_PER_BLOCK), upload, pages, flags)
            kernels["read_headers"](
                *(stream, count, upload, upload, flags, int(exif), *decoder.bounds),
                *(frames, lane.summaries_at),
            )
        self._surveyed = stream.record()

    def digests(self) -> list[str]:
        """Each file's BLAKE3 in hex, if the batch was opened with `digests`. Blocks."""
        self._surveyed.synchronize()
        return self._lane.digests[: len(self._files)].tobytes().hex(" ", 32).split()

    def plan(self, wanted: list[int], budget: int) -> tuple[list[Round], dict[int, str]]:
        """Rounds that each take at most `budget` bytes of device memory, unless one file alone
        takes more; and why the other files are declined. Blocks."""
        if not self._surveyed.done():
            self._surveyed.synchronize()
        columns = self._lane.summaries[wanted, : Column.PLAIN].T.tolist()
        verdicts, heights, widths, orientations, costs = columns
        shapes = list(zip(heights, widths, itertools.repeat(3)))
        budget //= layout.COST_UNIT
        if not any(verdicts) and all(orientations) and sum(costs) <= budget:
            return [Round("cuda", wanted, shapes)], {}
        rounds: list[Round] = []
        declined, room = {}, -1
        for place, verdict, shape, known, cost in zip(
            wanted, verdicts, shapes, orientations, costs, strict=True
        ):
            upright = None if verdict else shape if known else self._ask_pillow(place, shape)
            if upright is None:
                declined[place] = layout.REASONS[verdict] or "odd_header"
                continue
            if cost > room:
                rounds.append(Round("cuda", [], []))
                room = budget
            rounds[-1].places.append(place)
            rounds[-1].shapes.append(upright)
            room -= cost
        return rounds, declined

    def _ask_pillow(self, place: int, shape: tuple[int, int, int]) -> tuple[int, int, int] | None:
        """Settles an orientation that lies in unusual metadata. None if Pillow refuses the file."""
        orientation = pillow.jpeg_orientation(bytes(self._files[place]))
        self._lane.summaries[place, Column.ORIENTATION] = orientation
        if not orientation:
            return None
        return (shape[1], shape[0], 3) if orientation >= 5 else shape

    def decode(self, work: Round, targets: Sequence[int]) -> None:
        """Queues the decoding of a round to `targets`, which must be valid on `stream`.

        Does not block. The pixels can be trusted only once `verdicts` has passed them.
        """
        lane, stream, kernels = self._lane, self.stream, self._decoder.kernels
        count = self._count = len(targets)
        places = np.array(work.places)
        found, host_jobs = lane.summaries[places], lane.jobs[:count]
        amounts = found[:, Column.AMOUNTS :]
        ends = amounts.cumsum(axis=0)
        lane.targets[:count] = targets
        host_jobs[:, 2], host_jobs[:, 3] = places, found[:, Column.ORIENTATION]
        host_jobs[:, 4:] = ends - amounts
        lane.verdicts[:count] = 0
        tiles, groups, patches, tables, blocks, quads = ends[-1].tolist()
        runs = tiles * layout.TILE_RUNS
        sizes = (
            *(count * 4 * layout.JOB_WORDS, count * 4, 4),
            *(tables * layout.CODEBOOK_BYTES, tables * layout.LOOKUP_BYTES),
            *(tiles * layout.NOTICE_BYTES, tiles * 2, groups * 2, patches * 2),
            *(runs * 16, runs * 64, quads * 8 + 16, blocks * 8, runs * 8, blocks * 64),
        )
        with Scratch(self._decoder.device, sizes, stream) as arrays:
            jobs, verdicts, next_tile, books, lookups, notices = arrays[:6]
            tile_jobs, group_jobs, patch_jobs = arrays[6:9]
            walls, memos, tokens, records, dc_bases, planes = arrays[9:]
            batch = (self._upload, self._upload, self._frames, jobs)
            kernels["prepare"](
                stream, count * layout.PREPARE_PARTS, lane.jobs_at, self._frames, *arrays[:9]
            )
            kernels["decode_entropy"](
                *(stream, tiles, *batch, tile_jobs, next_tile, books, lookups, notices, walls),
                *(memos, tokens, records, dc_bases, verdicts),
                shared=max(found[:, Column.MOST_TABLES].tolist()) * layout.LOOKUP_BYTES,
            )
            kernels["inverse_dct"](
                *(stream, groups, *batch, group_jobs, tokens, records, dc_bases, planes),
                *(verdicts, lane.verdicts_at),
            )
            kernels["write_pixels"](
                stream, patches, self._frames, jobs, patch_jobs, planes, verdicts, lane.verdicts_at
            )

    def verdicts(self, written: Fence) -> dict[int, str]:
        """Why files of the last `decode` cannot be trusted, by their places in its round.

        Blocks until `written`, which must follow that `decode` on `stream`.
        """
        written.synchronize()  # guard: verdict-wait
        found = self._lane.verdicts[: self._count, 0].tolist()
        return {i: layout.REASONS[v] for i, v in enumerate(found) if v} if any(found) else {}

    def free(self) -> None:
        if self._scratch is not None:
            self._scratch.free()
