"""The other processes' side: a launcher that has imported Pillow, and workers forked from it.

A worker is sent a PillowJob, with the segment that has its file. It answers:

    an int         the pixels that it is about to decode; it goes on when it is sent anything
    an Exception   the job has failed
    a tuple        the orientation; or the shape, where the pixels start in the segment, the losses,
                   the original size and the mode
"""

import ctypes
import faulthandler
import io
import math
import mmap
import os
import pickle
import select
import signal
import socket
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from PIL import Image

from warmpix.codecs.limits import Limits
from warmpix.codecs.pillow import reading
from warmpix.codecs.pillow.worker import (
    KEPT_SEGMENTS,
    LARGEST_KEPT_SEGMENT,
    LONGEST_MESSAGE,
    PillowJob,
)
from warmpix.core.segments import Segment, receive_segment
from warmpix.device.base import Bytes
from warmpix.errors import CorruptImageError, WarmpixError, as_resource_error, without_traceback
from warmpix.ops.resize.host import reduced

_PR_SET_PDEATHSIG = 1
_WATCH_SECONDS = 0.25
_MOST_BYTES_PER_PIXEL = 21
_LONGEST_HEADER = 32  # of a PPM
_SPARE_BYTES = 256 << 20  # for readers that take memory before they tell the image's size


def _tell(owner: socket.socket, message: object) -> None:
    owner.send(pickle.dumps(message))


@dataclass(frozen=True)
class _AskingLimits(Limits):
    """Limits that also make a large image wait for room, before its memory is taken."""

    owner: socket.socket
    unasked_pixels: int
    seen: set[int]

    def check_pixels(self, width: int, height: int) -> None:
        super().check_pixels(width, height)
        if width * height > max([self.unasked_pixels, *self.seen]):
            _tell(self.owner, width * height)
            self.owner.recv(LONGEST_MESSAGE)
        self.seen.add(width * height)


def _check_memory(pixels: int) -> None:
    """Raises unless there is room for an image. Decoders report a failed allocation as damage."""
    mmap.mmap(-1, _SPARE_BYTES + _MOST_BYTES_PER_PIXEL * pixels, mmap.MAP_PRIVATE).close()


class _Mappings:
    """Keeps the latest segments mapped from job to job. A new mapping costs a fault a page."""

    def __init__(self) -> None:
        self._by_inode: dict[int, Bytes] = {}

    def room(self, segment: Segment, shape: tuple[int, ...]) -> Bytes:
        """Returns an array at the segment's start, which grows to hold it."""
        status, size = os.fstat(segment.descriptor), math.prod(shape)
        if status.st_size < size:
            os.ftruncate(segment.descriptor, size)
        memory = self._by_inode.pop(status.st_ino, None)
        if memory is None or memory.size < size:
            memory = segment.map()
        self._by_inode[status.st_ino] = memory
        if len(self._by_inode) > KEPT_SEGMENTS:
            del self._by_inode[next(iter(self._by_inode))]
        return memory[:size].reshape(shape)

    def release(self, segment: Segment) -> None:
        """Ends a job. A segment that its owner will not keep must not live on in a mapping."""
        if (status := os.fstat(segment.descriptor)).st_size > LARGEST_KEPT_SEGMENT:
            self._by_inode.pop(status.st_ino, None)


class _Filler(io.RawIOBase):
    """A file that fills an array, with no system call."""

    def __init__(self, memory: Bytes) -> None:
        self._memory, self.end = memory.data, 0

    def write(self, part: Any) -> int:
        start, self.end = self.end, self.end + len(part)
        self._memory[start : self.end] = part
        return len(part)


def _write(image: Image.Image, memory: Bytes) -> int:
    """Writes an image's pixels into `memory`, and returns where they end."""
    file: Any = _Filler(memory)
    if image.mode in ("RGB", "L"):
        image.save(file, "PPM")  # raw pixels after a short header, with no copy of them all
    else:
        file.write(image.tobytes())
    return int(file.end)


def _answer(
    owner: socket.socket, job: PillowJob, segment: Segment, mappings: _Mappings
) -> tuple[object, ...]:
    with open(segment.descriptor, "rb", closefd=False) as file:
        file.seek(0)
        data, options = file.read(job.size), job.options
    if options is None or job.limits is None:
        return (reading.jpeg_orientation(data),)
    limits = _AskingLimits(
        **vars(job.limits), owner=owner, unasked_pixels=job.unasked_pixels, seen=set()
    )
    if placed := reading.decode_in_place(data, options, limits, partial(mappings.room, segment)):
        pixels, losses = placed
        if not options.reduction:
            return pixels.shape, 0, losses, pixels.shape[:2], "RGBA"[: pixels.shape[2]]
        image = Image.fromarray(pixels)
    else:
        try:
            image, losses = reading.decode(data, options, limits)
        except CorruptImageError:
            _check_memory(max(limits.seen, default=0))
            raise
    original = image.height, image.width
    if options.reduction:
        image = reduced(image, options.reduction)
    shape = image.height, image.width, len(image.getbands())
    end = _write(image, mappings.room(segment, (_LONGEST_HEADER + math.prod(shape),)))
    return shape, end - math.prod(shape), losses, original, image.mode


def _work(owner: socket.socket) -> None:
    owner.setblocking(True)
    _tell(owner, os.getpid())
    mappings = _Mappings()
    while True:
        message, segment = receive_segment(owner, LONGEST_MESSAGE)
        if segment is None:
            return
        answer: object
        try:
            answer = _answer(owner, pickle.loads(message), segment, mappings)
        except WarmpixError as error:
            answer = without_traceback(error)
        except Exception as error:
            answer = as_resource_error(error) or WarmpixError(f"a worker failed: {error!r:.1000}")
        mappings.release(segment)
        segment.close()
        _tell(owner, answer)


def _become_worker(launcher: int, connection: int, crash_log: int) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        faulthandler.enable(crash_log)
        if os.getppid() == launcher:
            _work(socket.socket(fileno=connection))
    finally:
        os._exit(0)


def launch(descriptor: int, parent: int) -> None:
    """Forks a worker for each set of descriptors that comes. Takes them all with it at the end."""
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the parent may be draining its requests
    warnings.simplefilter("ignore")
    Image.init()
    # The parent's working directory may be deleted, and Pillow cannot save without one.
    with suppress(FileNotFoundError):
        sys.path[:] = list(map(os.path.abspath, sys.path))
    os.chdir("/")
    requests, own = socket.socket(fileno=descriptor), os.getpid()
    # The parent's death need not close the socket: its forked children have it too.
    while os.getppid() == parent:
        if not select.select([requests], [], [], _WATCH_SECONDS)[0]:
            continue
        asked, descriptors, _, _ = socket.recv_fds(requests, 1, 2)
        if not asked:
            break
        with suppress(OSError):  # the parent finds the connection closed
            if os.fork() == 0:
                requests.close()
                _become_worker(own, *descriptors)
        for received in descriptors:
            os.close(received)
    os.killpg(0, signal.SIGKILL)
