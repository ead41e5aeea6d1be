"""What a header pass or a decode in progress has to itself, and later ones reuse."""

import numpy as np

from warmpix.codecs.ingest import MAX_FILES
from warmpix.codecs.png.layout import FRAME_WORDS, JOB, OUTPUT
from warmpix.device import Device, Stream
from warmpix.device.base import address_of

COUNTER_BYTES = 8  # of the thread blocks that have ended: a word for each of the long kernels

_SIZES = [COUNTER_BYTES, *(MAX_FILES * size for size in (JOB.itemsize, OUTPUT.itemsize, 4, 4)), 4]


class PngContext:
    """A stream, and tables in host memory for its copies and kernels, with a row for each file.

    The counters lie just before the jobs and stay zero, so one copy sets up both on the device.
    """

    def __init__(self, device: Device, stream: Stream) -> None:
        self.stream = stream
        parts = np.split(device.host_memory(sum(_SIZES)), np.cumsum(_SIZES[:-1]))
        counters, jobs, outputs, *words = parts
        counters[:] = 0
        self.jobs, self.outputs = jobs.view(JOB), outputs.view(OUTPUT)
        self.frames = jobs.view(np.uint32).reshape(MAX_FILES, -1)[:, :FRAME_WORDS]  # by layout.WORD
        self.places, self.statuses, self.flag = (part.view(np.uint32) for part in words)
        self.counters_at, self.jobs_at, self.outputs_at = map(address_of, parts[:3])
        self.places_at, self.statuses_at, self.flag_at = map(address_of, words)
