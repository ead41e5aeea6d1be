"""Every launch of the decoder, in order, with the scratch that the kernels pass their work through.

    read_frames   read_chunks
    DecodePass    join_chunks -> inflate; unfilter; expand_pixels for each round

Their number is fixed, whatever the files are.
"""

from collections.abc import Mapping

import numpy as np

from warmpix.codecs.ingest import StagedFiles
from warmpix.codecs.png import layout
from warmpix.codecs.png.context import COUNTER_BYTES, PngContext
from warmpix.codecs.png.layout import JOB, OUTPUT, WORD
from warmpix.device import Device, Scratch
from warmpix.device.base import Ints, Kernel, aligned
from warmpix.sources.keys import Options


def read_frames(
    kernels: Mapping[str, Kernel],
    context: PngContext,
    staged: StagedFiles,
    places: Ints,
    options: Options,
    max_pixels: int,
) -> tuple[int, Ints]:
    """Returns the upload's address on the device, and the frame of each file at `places`. Blocks.

    The group must have been hashed. Afterwards its upload is valid on any stream.
    """
    context.places[: len(places)] = places
    try:
        upload = staged.on_device(context.stream)
        kernels["read_chunks"](
            *(context.stream, len(places), upload, upload + staged.table_at, context.places_at),
            *(int(options.exif), int(options.unchanged), int(options.background is not None)),
            *(max_pixels, context.jobs_at),
        )
    finally:
        context.stream.record().synchronize()
    return upload, context.frames[: len(places)].astype(np.int64)


def scratch_sizes(frames: Ints) -> Ints:
    """The bytes of each file's stream, cells and inflated rows: a row for each of the three."""
    stream, raw = frames[:, WORD["stream_bytes"]], frames[:, WORD["raw_bytes"]]
    return np.array([stream + 3 & -4, 2 * np.minimum(raw + 1 & -2, layout.SPAN_CELLS), raw])


def pixels_of(frames: Ints) -> Ints:
    return frames[:, WORD["height"]] * frames[:, WORD["width"]]


class DecodePass:
    """The launches and scratch of some files. No method blocks, and each needs the stream to have
    finished the one before, as they share the context's tables. Call `free` in any case."""

    def __init__(
        self,
        device: Device,
        kernels: Mapping[str, Kernel],
        context: PngContext,
        upload: int,
        frames: Ints,
    ) -> None:
        self._device, self._kernels, self._context = device, kernels, context
        self._upload, self._frames, self._count = upload, frames, len(frames)
        sizes = scratch_sizes(frames)
        padded = aligned(sizes)
        starts = padded.cumsum(1) - padded
        self._table_bytes = COUNTER_BYTES + self._count * JOB.itemsize
        tables = self._table_bytes, self._count * OUTPUT.itemsize
        arrays = (starts[:, -1] + sizes[:, -1]).tolist()
        self._scratch = Scratch(device, [*tables, *arrays], context.stream)
        self._counters, self._outputs, *bases = self._scratch.addresses
        self._jobs = self._counters + COUNTER_BYTES

        jobs = context.jobs[: self._count]
        context.frames[: self._count] = frames
        jobs["stream"], jobs["cells"], jobs["raw"] = starts + np.array(bases)[:, None]
        passes = np.where(frames[:, WORD["interlaced"]], layout.PASSES, 1)
        planes = passes * frames[:, WORD["pixel_bytes"]]
        jobs["first_plane"], self._planes = planes.cumsum() - planes, int(planes.sum())

    def inflate(self) -> None:
        """Writes the context's statuses, and sets its flag at the end."""
        context, stream, count = self._context, self._context.stream, self._count
        context.flag[0] = 0
        self._device.copy(self._counters, context.counters_at, self._table_bytes, stream)
        self._kernels["join_chunks"](stream, count, self._upload, self._jobs)
        self._kernels["inflate"](
            *(stream, count, self._jobs, count, context.statuses_at),
            *(self._counters, context.flag_at),
            shared=layout.WINDOW_BYTES,
        )

    def unfilter(self) -> None:
        """Adds to the context's statuses, and sets its flag at the end."""
        context = self._context
        context.flag[0] = 0
        self._kernels["unfilter"](
            *(context.stream, self._planes, self._jobs, self._count, self._planes),
            *(context.statuses_at, self._counters + 4, context.flag_at),
        )

    def expand(self, which: Ints, targets: Ints, options: Options) -> None:
        """Writes the pixels of some files, whose statuses must be clear, and adds to those."""
        context, stream, count = self._context, self._context.stream, len(which)
        patches = -(-pixels_of(self._frames)[which] // layout.PATCH_PIXELS)
        outputs = context.outputs[:count]
        outputs["target"], outputs["job"] = targets, which
        outputs["first_patch"] = patches.cumsum() - patches
        colour = options.background
        background = int.from_bytes(bytes(colour), "little") if colour else layout.NO_BACKGROUND
        self._device.copy(self._outputs, context.outputs_at, count * OUTPUT.itemsize, stream)
        self._kernels["expand_pixels"](
            *(stream, int(patches.sum()), self._upload, self._jobs, self._outputs, count),
            *(background, context.statuses_at),
        )

    def free(self) -> None:
        self._scratch.free()
