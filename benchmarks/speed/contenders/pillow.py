"""Pillow in a process for each core. It is spared sending files and pixels between them."""

import io
import multiprocessing
import time

import PIL
from PIL import Image

from benchmarks.speed.contenders import CORES

_files = []


def start(device, with_torch):
    return {"name": f"Pillow {PIL.__version__}"}


def _decode(number):
    image = Image.open(io.BytesIO(_files[number]))
    image.load()
    return (image if image.mode == "RGB" else image.convert("RGB")).size


class Decode:
    def __init__(self, work, images, device, cleanup):
        _files[:] = map(images.copy, range(work.batches * images.batch))
        self._numbers = range(len(_files))
        self._pool = cleanup.enter_context(multiprocessing.get_context("fork").Pool(CORES))
        self._pool.map(_decode, self._numbers[: 4 * CORES], chunksize=1)
        self.notes = {"processes": CORES}

    def turn(self, seconds):
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() < start + seconds:
            count += len(self._pool.map(_decode, self._numbers, chunksize=1))
        return {"rate": count / (time.perf_counter() - start)}


class Lone:
    """One file at a time, in this process."""

    def __init__(self, work, images, device, cleanup):
        _files[:] = map(images.copy, range(work.batches))
        self.notes = {"size": _decode(0)}

    def turn(self, seconds):
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() < start + seconds:
            count += len(list(map(_decode, range(len(_files)))))
        return {"rate": count / (time.perf_counter() - start)}
