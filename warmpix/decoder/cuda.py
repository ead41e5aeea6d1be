"""The host's side of the CUDA decoder. Launches per batch are fixed, whatever the batch holds.

    survey   upload -> flag_pages -> read_headers -> hash_chunks -> hash_trees
    begin    prepare -> decode_entropy
    decode   inverse_dct -> write_pixels

The host never looks inside a file. From the survey it learns each file's digest and size, and so
can skip the hits. While the longest kernel runs, it chooses where the others' pixels go.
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
from warmpix.device import Device, Fence, Scratch, Transfers
from warmpix.device.base import Pending, address_of
from warmpix.device.upload import Upload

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
    """The stream of one batch in progress, and the host memory that its kernels use directly."""

    def __init__(self, device: Device) -> None:
        self.stream = device.new_urgent_stream()
        widths = (layout.DIGEST_WORDS, layout.JOB_WORDS, 2, layout.SUMMARY_WORDS, 1)
        ends = MAX_FILES * np.cumsum(widths)
        words = device.host_memory(4 * int(ends[-1])).view(np.uint32)
        parts = [part.reshape(MAX_FILES, -1) for part in np.split(words, ends[:-1])]
        self.digests, self.jobs, targets, self.summaries, verdicts = parts
        self.digests_at, self.jobs_at, self.targets_at, self.summaries_at, self.verdicts_at = map(
            address_of, parts
        )
        self.targets, self.verdicts = targets.view(np.uint64)[:, 0], verdicts[:, 0]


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
        """Starts the upload of up to MAX_FILES files, none of them empty. Does not block."""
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
    """Call `plan`, then `decode` and `verdicts` in turn for each round.

    `survey` and `begin` do the first parts of `plan` and `decode` ahead of time.
    """

    def __init__(self, decoder: CudaDecoder, lane: Lane, files: Sequence[bytes | memoryview]):
        self.stream = lane.stream
        self._decoder, self._lane, self._files = decoder, lane, files
        self._scratch: Scratch | None = None
        self._upload: Upload | None = None
        self._surveyed: Fence | None = None
        self._begun: tuple[Round, Scratch, int, int] | None = None
        self._busy = False  # a round's kernels may still use the lane's memory

    def start(self, digests: bool, exif: bool) -> None:
        """The upload is the table of files, then each file from a chunk boundary on."""
        decoder, count = self._decoder, len(self._files)
        sizes = [8 * count, *map(len, self._files)]
        *offsets, end = itertools.accumulate(
            [(size + CHUNK_BYTES - 1) & -CHUNK_BYTES for size in sizes], initial=0
        )
        table = array("I", bytes(8 * count))
        table[::2] = array("I", [offset // CHUNK_BYTES for offset in offsets[1:]])
        table[1::2] = array("I", sizes[1:])
        self._end, self._hashing, self._exif = end, digests, exif
        size = end + 16  # the kernels read one vector ahead
        nodes = end // CHUNK_BYTES * 4 * layout.DIGEST_WORDS
        sizes = [size, end // layout.PAGE_BYTES, count * layout.FRAME_BYTES, nodes]
        self._scratch = Scratch(decoder.device, sizes, self.stream)
        self._arrays = self._scratch.addresses
        self._upload = decoder.transfers.new_upload(
            self._arrays[0], size, offsets, [table.tobytes(), *self._files], self.stream
        )
        self._upload.begin()

    def survey(self) -> Iterator[Pending]:
        """Yields each thing that it is about to wait for."""
        if self._surveyed is None and self._upload is not None:
            while self._upload.left:
                yield self._upload
                self._upload.step()
            self._surveyed = self._launch_survey()
            yield self._surveyed
            self._surveyed.synchronize()

    def _launch_survey(self) -> Fence:
        decoder, lane, stream, count = self._decoder, self._lane, self.stream, len(self._files)
        kernels, (upload, flags, frames, nodes) = decoder.kernels, self._arrays
        pages, chunks = self._end // layout.PAGE_BYTES, self._end // CHUNK_BYTES
        kernels["flag_pages"](stream, -(-pages // layout.PAGES_PER_BLOCK), upload, pages, flags)
        kernels["read_headers"](
            *(stream, count, upload, upload, flags, int(self._exif), *decoder.bounds),
            *(frames, lane.summaries_at),
        )
        if self._hashing:
            blocks = -(-chunks // layout.HASH_THREADS)
            kernels["hash_chunks"](stream, blocks, upload, upload, count, chunks, nodes)
            kernels["hash_trees"](stream, count, upload, nodes, lane.digests_at)
        return stream.record()

    def _finish_survey(self) -> None:
        for _ in self.survey():
            pass

    def digests(self) -> list[str]:
        """Each file's BLAKE3 in hex, if the batch was opened with `digests`. Blocks."""
        self._finish_survey()
        return self._lane.digests[: len(self._files)].tobytes().hex(" ", 32).split()

    def _rows(self, places: list[int]) -> slice | list[int]:
        """`places` rise, so if there are as many as files, they need no look-up."""
        return slice(len(places)) if len(places) == len(self._files) else places

    def plan(self, wanted: list[int], budget: int) -> tuple[list[Round], dict[int, str]]:
        """Rounds that each take at most `budget` bytes of device memory, unless one file alone
        takes more; and why the other files are declined. `wanted` must rise. Blocks."""
        self._finish_survey()
        columns = self._lane.summaries[self._rows(wanted), : Column.PLAIN].T.tolist()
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

    def _write_jobs(self, places: list[int]) -> tuple[list[int], int]:
        """Returns the sums of the files' amounts, and the most tables that a scan has."""
        count = len(places)
        found, jobs = self._lane.summaries[self._rows(places)], self._lane.jobs[:count]
        if count == 1:  # NumPy's overhead would show in a lone image's latency
            row = found[0].tolist()
            jobs[0, 2:] = places[0], row[Column.ORIENTATION], 0, 0, 0, 0, 0, 0
            return row[Column.AMOUNTS :], row[Column.MOST_TABLES]
        amounts = found[:, Column.AMOUNTS :]
        ends = amounts.cumsum(axis=0, dtype=np.uint32)
        jobs[:, 2], jobs[:, 3] = places, found[:, Column.ORIENTATION]
        jobs[:, 4:] = ends - amounts
        # Tiles start in the order of their numbers. Slow ones go first, or they would end last.
        order = found[:, Column.EASE].argsort()
        tiles = amounts[order, 0]
        jobs[order, 4] = tiles.cumsum(dtype=np.uint32) - tiles
        return ends[-1].tolist(), int(found[:, Column.MOST_TABLES].max())

    def begin(self, work: Round) -> None:
        """Queues the Huffman decoding of a round. Does not block."""
        lane, stream, kernels = self._lane, self.stream, self._decoder.kernels
        self._settle()
        self._busy = True
        count = self._count = len(work.places)
        (tiles, groups, patches, tables, blocks, quads), most = self._write_jobs(work.places)
        lane.verdicts[:count] = 0
        runs = tiles * layout.TILE_RUNS
        sizes = (
            *(count * 4 * layout.JOB_WORDS, count * 4, 4),
            *(tables * layout.CODEBOOK_BYTES, tables * layout.LOOKUP_BYTES),
            *(tiles * layout.NOTICE_BYTES, tiles * 2, groups * 2, patches * 2),
            *(runs * 16, runs * 64, quads * 8 + 16, blocks * 8, runs * 8, blocks * 64),
        )
        scratch = Scratch(self._decoder.device, sizes, stream)
        self._begun = work, scratch, groups, patches
        arrays, (upload, _, frames, _) = scratch.addresses, self._arrays
        jobs, verdicts, next_tile, books, lookups, notices, tile_jobs = arrays[:7]
        kernels["prepare"](stream, count * layout.PREPARE_PARTS, lane.jobs_at, frames, *arrays[:9])
        kernels["decode_entropy"](
            *(stream, tiles, upload, upload, frames, jobs, tile_jobs, next_tile, books, lookups),
            *(notices, *arrays[9:14], verdicts),
            shared=most * layout.LOOKUP_BYTES,
        )

    def decode(self, work: Round, targets: Sequence[int]) -> None:
        """Queues the decoding of a round to `targets`, which must be valid on `stream`.

        Does not block. The pixels can be trusted only once `verdicts` has passed them.
        """
        lane, stream, kernels = self._lane, self.stream, self._decoder.kernels
        if self._begun is None or self._begun[0] is not work:
            self.begin(work)
        assert self._begun is not None
        (_, scratch, groups, patches), (upload, _, frames, _) = self._begun, self._arrays
        jobs, verdicts = scratch.addresses[:2]
        group_jobs, patch_jobs, _, _, tokens, records, dc_bases, planes = scratch.addresses[7:]
        lane.targets[: len(targets)] = targets
        kernels["inverse_dct"](
            *(stream, groups, upload, upload, frames, jobs, group_jobs, tokens, records, dc_bases),
            *(planes, verdicts, lane.verdicts_at, lane.targets_at),
        )
        kernels["write_pixels"](
            stream, patches, frames, jobs, patch_jobs, planes, verdicts, lane.verdicts_at
        )
        self._end_round()

    def _settle(self) -> None:
        """Waits for a round that was given up before its verdicts."""
        if self._busy:
            self.stream.record().synchronize()
            self._busy = False
        self._end_round()

    def _end_round(self) -> None:
        begun, self._begun = self._begun, None
        if begun is not None:
            begun[1].free()

    def verdicts(self, written: Fence) -> dict[int, str]:
        """Why files of the last `decode` cannot be trusted, by their places in its round.

        Blocks until `written`, which must follow that `decode` on `stream`.
        """
        written.synchronize()  # guard: verdict-wait
        self._busy = False
        found = self._lane.verdicts[: self._count].tolist()
        return {i: layout.REASONS[v] for i, v in enumerate(found) if v} if any(found) else {}

    def free(self) -> None:
        if self._upload is not None:
            self._upload.close()
        self._settle()
        if self._scratch is not None:
            self._scratch.free()
