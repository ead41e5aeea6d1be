"""The host's side of the CUDA decoder. Launches per batch are fixed, whatever the batch holds.

    survey   upload -> flag_pages -> read_headers      and beside them  hash_chunks -> hash_trees
    decode   prepare -> decode_entropy -> inverse_dct -> write_pixels

The host never looks inside a file. Between the two steps it learns each file's digest and size,
and so can skip the hits and choose where the others' pixels go.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from warmpix.decoder import layout, pillow
from warmpix.decoder.limits import Limits
from warmpix.device import Device, Fence, Scratch, Transfers, switch_stream
from warmpix.device.base import address_of

MAX_FILES = 1024  # in one batch
_DIGEST = np.dtype("V32")


class _Lane:
    """The streams of one batch in progress, and the host memory that its kernels use directly."""

    def __init__(self, device: Device) -> None:
        self.stream, self.hash_stream = device.new_stream(), device.new_stream()
        kinds = (_DIGEST, layout.JOB, layout.SUMMARY, np.dtype("u4"))
        ends = np.cumsum([MAX_FILES * kind.itemsize for kind in kinds])
        parts = np.split(device.host_memory(int(ends[-1])), ends[:-1])
        arrays = [part.view(kind) for part, kind in zip(parts, kinds, strict=True)]
        self.digests, self.jobs, self.summaries, self.verdicts = arrays
        self.digests_at, self.jobs_at, self.summaries_at, self.verdicts_at = map(address_of, parts)


class CudaDecoder:
    name = "cuda"

    def __init__(self, transfers: Transfers, limits: Limits) -> None:
        self.transfers = transfers
        self.device = transfers.device
        self.limits = limits
        self.kernels = self.device.load(layout.PROGRAM)
        self._idle: list[_Lane] = []

    @contextmanager
    def open(self, files: Sequence[bytes | memoryview], digests: bool) -> Iterator["Batch"]:
        """Queues the upload and survey of up to MAX_FILES files, none of them empty."""
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = _Lane(self.device)
        batch = Batch(self, lane, files)
        try:
            batch.start(digests)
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
    """Call `survey`, then `decode` and `verdicts` in turn for any subsets of the files."""

    def __init__(self, decoder: CudaDecoder, lane: _Lane, files: Sequence[bytes | memoryview]):
        self.stream = lane.stream
        self._decoder, self._lane, self._files = decoder, lane, files
        self._scratch: Scratch | None = None

    def start(self, digests: bool) -> None:
        """The upload is the table of files, then each file from a chunk boundary on."""
        lane, stream, kernels = self._lane, self.stream, self._decoder.kernels
        count = len(self._files)
        table = np.empty((count, 2), np.uint32)
        table[:, 1] = list(map(len, self._files))
        lengths = (table[:, 1] + (layout.CHUNK_BYTES - 1)) // layout.CHUNK_BYTES
        ends = lengths.cumsum() + -(-table.nbytes // layout.CHUNK_BYTES)
        table[:, 0] = starts = ends - lengths
        chunks = int(ends[-1])
        pages = chunks * layout.CHUNK_BYTES // layout.PAGE_BYTES
        size = chunks * layout.CHUNK_BYTES + 16  # the kernels read one vector ahead

        sizes = [size, pages, count * layout.FRAME_BYTES, chunks * _DIGEST.itemsize]
        self._scratch = Scratch(self._decoder.device, sizes, stream)
        upload, flags, frames, nodes = self._scratch.addresses
        self._upload, self._frames = upload, frames
        offsets = [0, *(starts * layout.CHUNK_BYTES).tolist()]
        self._decoder.transfers.upload(
            upload, size, offsets, [table.tobytes(), *self._files], stream
        )

        hash_stream = lane.hash_stream if digests else stream
        with switch_stream(stream, hash_stream):
            if digests:
                blocks = -(-chunks // layout.HASH_THREADS)
                kernels["hash_chunks"](hash_stream, blocks, upload, upload, count, chunks, nodes)
                kernels["hash_trees"](hash_stream, count, upload, nodes, lane.digests_at)
            kernels["flag_pages"](stream, -(-pages // layout.PAGES_PER_BLOCK), upload, pages, flags)
            kernels["read_headers"](stream, count, upload, upload, flags, frames, lane.summaries_at)
        self._fence = stream.record()

    def digests(self) -> list[str]:
        """Each file's BLAKE3 in hex, if the batch was opened with `digests`. Blocks."""
        self._fence.synchronize()
        return self._lane.digests[: len(self._files)].tobytes().hex(" ", 32).split()

    def survey(
        self, wanted: Sequence[int], exif: bool
    ) -> tuple[list[str], list[tuple[int, int, int]], list[int]]:
        """For each wanted file: why it is declined (or ""), the shape of its pixels, and the
        device memory that decoding it takes. Blocks."""
        if not self._fence.done():
            self._fence.synchronize()
        summaries = self._lane.summaries
        orientations = summaries["orientation"]
        if not exif:
            orientations[: len(self._files)] = 1
        found = summaries[wanted]
        reasons = [layout.REASONS[verdict] for verdict in found["verdict"].tolist()]
        pixels = found["width"].astype(np.int64) * found["height"]
        room = (
            self._decoder.device.shared_memory_limit - layout.TILE_SHARED_BYTES
        ) // layout.LOOKUP_BYTES
        too_large = (pixels > self._decoder.limits.pixels) | (found["most_tables"] > room)
        for i in np.flatnonzero(
            (too_large | (found["orientation"] == 0)) & (found["verdict"] == 0)
        ).tolist():
            if too_large[i]:
                reasons[i] = "too_large"
            elif orientation := pillow.jpeg_orientation(bytes(self._files[wanted[i]])):
                found["orientation"][i] = orientations[wanted[i]] = orientation
            else:
                reasons[i] = "odd_header"
        swapped = found["orientation"] >= 5
        heights = np.where(swapped, found["width"], found["height"]).tolist()
        widths = np.where(swapped, found["height"], found["width"]).tolist()
        costs = found["amounts"] @ layout.SCRATCH_PER_AMOUNT + 3 * pixels
        return reasons, list(zip(heights, widths, itertools.repeat(3))), costs.tolist()

    def decode(self, wanted: Sequence[int], targets: Sequence[int]) -> None:
        """Queues the decoding of accepted files to `targets`, which must be valid on `stream`.

        Does not block. The pixels can be trusted only once `verdicts` has passed them.
        """
        lane, stream, kernels = self._lane, self.stream, self._decoder.kernels
        count = self._count = len(wanted)
        found = lane.summaries[wanted]
        ends = found["amounts"].cumsum(axis=0)
        host_jobs = lane.jobs[:count]
        host_jobs["pixels"], host_jobs["file"] = targets, wanted
        host_jobs["orientation"], host_jobs["first"] = found["orientation"], ends - found["amounts"]
        lane.verdicts[:count] = 0
        tiles, groups, patches, tables, blocks, quads = ends[-1].tolist()
        runs = tiles * layout.TILE_RUNS
        sizes = (
            *(count * layout.JOB.itemsize, count * 4, 4),
            *(tables * layout.CODEBOOK_BYTES, tables * layout.LOOKUP_BYTES),
            *(tiles * layout.NOTICE_BYTES, tiles * 2, groups * 2, patches * 2),
            *(runs * 16, quads * 8 + 16, blocks * 8, runs * 8, blocks * 64),
        )
        with Scratch(self._decoder.device, sizes, stream) as arrays:
            jobs, verdicts, next_tile, books, lookups, notices = arrays[:6]
            tile_jobs, group_jobs, patch_jobs, walls, tokens, records, dc_bases, planes = arrays[6:]
            batch = (self._upload, self._upload, self._frames, jobs)
            kernels["prepare"](
                stream, count * layout.PREPARE_PARTS, lane.jobs_at, self._frames, *arrays[:9]
            )
            kernels["decode_entropy"](
                *(stream, tiles, *batch, tile_jobs, next_tile, books, lookups, notices, walls),
                *(tokens, records, dc_bases, verdicts),
                shared=int(found["most_tables"].max()) * layout.LOOKUP_BYTES,
            )
            kernels["inverse_dct"](
                *(stream, groups, *batch, group_jobs, tokens, records, dc_bases, planes),
                *(verdicts, lane.verdicts_at),
            )
            kernels["write_pixels"](
                stream, patches, self._frames, jobs, patch_jobs, planes, verdicts, lane.verdicts_at
            )

    def verdicts(self, written: Fence) -> list[str]:
        """For each file of the last `decode`: why its pixels cannot be trusted, or "".

        Blocks until `written`, which must follow that `decode` on `stream`.
        """
        written.synchronize()  # guard: verdict-wait
        return [layout.REASONS[verdict] for verdict in self._lane.verdicts[: self._count].tolist()]

    def free(self) -> None:
        if self._scratch is not None:
            self._scratch.free()
