"""The processes behind worker.py: a launcher that has imported Pillow, and workers forked from it.

A worker's messages, for each job that it is sent with its file:

    an int         the pixels that it is about to decode; it goes on when it is answered
    an Exception   the job has failed
    a tuple        the job's answer. For `decode`: the shape, where the pixels start in the
                   memory file that both processes have open, and the losses.
"""

import ctypes
import faulthandler
import math
import mmap
import os
import select
import signal
import socket
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

from PIL import Image

from warmpix.api.keys import Options
from warmpix.decoder.limits import Limits
from warmpix.decoder.pillow import reading
from warmpix.errors import CorruptImageError, WarmpixError, own_trouble
from warmpix.transform.host import reduced

_PR_SET_PDEATHSIG = 1
_WATCH_SECONDS = 0.25
_MOST_BYTES_PER_PIXEL = 21
_SPARE_BYTES = 256 << 20  # for readers that take memory before they tell the image's size


@dataclass(frozen=True)
class _AskingLimits(Limits):
    """An image that passes must still wait for room, before its memory is taken."""

    owner: Connection
    granted: set[int]

    def check_pixels(self, width: int, height: int) -> None:
        super().check_pixels(width, height)
        if width * height not in self.granted:
            self.owner.send(width * height)
            self.owner.recv_bytes()
            self.granted.add(width * height)


def _check_memory(pixels: int) -> None:
    """Raises unless there is room for an image. Decoders report a failed allocation as damage."""
    mmap.mmap(-1, _SPARE_BYTES + _MOST_BYTES_PER_PIXEL * pixels, mmap.MAP_PRIVATE).close()


def _decode(owner: Connection, memory: int, data: bytes, options: Options, limits: Limits) -> None:
    limits = _AskingLimits(**vars(limits), owner=owner, granted=set())
    try:
        image, losses = reading.decode(data, options, limits)
    except CorruptImageError:
        _check_memory(max(limits.granted, default=0))
        raise
    if options.store_size:
        image = reduced(image, options.store_size)
    shape = image.height, image.width, 3
    with open(memory, "r+b", closefd=False) as file:
        file.seek(0)
        image.save(file, "PPM")  # raw pixels after a short header, with no copy of them all
        start = file.tell() - math.prod(shape)
    owner.send((shape, start, losses))


def _work(owner: Connection, memory: int) -> None:
    owner.send(os.getpid())
    while True:
        job, data = owner.recv(), owner.recv_bytes()
        try:
            if job is None:
                owner.send((reading.jpeg_orientation(data),))
            else:
                _decode(owner, memory, data, *job)
        except WarmpixError as error:
            owner.send(error)
        except Exception as error:
            owner.send(own_trouble(error) or WarmpixError(f"a worker failed: {error!r}"))
        del data


def _become_worker(launcher: int, connection: int, memory: int, crash_log: int) -> NoReturn:
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        faulthandler.enable(crash_log)
        if os.getppid() == launcher:
            _work(Connection(connection), memory)
    finally:
        os._exit(0)


def launch(descriptor: int, parent: int) -> None:
    """Forks a worker for each set of descriptors that comes. Takes them all with it at the end."""
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the parent may be draining its requests
    warnings.simplefilter("ignore")
    Image.init()
    requests, own = socket.socket(fileno=descriptor), os.getpid()
    # The parent's death need not close the socket: its forked children have it too.
    while os.getppid() == parent:
        if not select.select([requests], [], [], _WATCH_SECONDS)[0]:
            continue
        asked, descriptors, _, _ = socket.recv_fds(requests, 1, 3)
        if not asked:
            break
        with suppress(OSError):  # the parent finds the connection closed
            if os.fork() == 0:
                requests.close()
                _become_worker(own, *descriptors)
        for received in descriptors:
            os.close(received)
    os.killpg(0, signal.SIGKILL)
