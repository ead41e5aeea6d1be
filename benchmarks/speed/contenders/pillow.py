"""Pillow in a process for each core. It is spared sending files and pixels between them."""

import functools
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
    _call, _chunk = staticmethod(_decode), 1

    def __init__(self, work, images, device, cleanup):
        _files[:] = map(images.copy, range(work.batches * images.batch))
        self._numbers = range(len(_files))
        self._pool = cleanup.enter_context(multiprocessing.get_context("fork").Pool(CORES))
        self._pool.map(self._call, self._numbers[: 4 * CORES], chunksize=1)
        self.notes = {"processes": CORES}

    def turn(self, seconds):
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() < start + seconds:
            count += len(self._pool.map(self._call, self._numbers, self._chunk))
        return {"rate": count / (time.perf_counter() - start)}


def _thumbnail(side, quality, number):
    image = Image.open(io.BytesIO(_files[number]))
    image = image if image.mode == "RGB" else image.convert("RGB")
    size = [side * length // min(image.size) for length in image.size]
    image.resize(size, Image.Resampling.BILINEAR).save(io.BytesIO(), "JPEG", quality=quality)


class Convert(Decode):
    """From a file in memory to a smaller JPEG there."""

    def __init__(self, work, images, device, cleanup, side, quality):
        self._call, self._chunk = functools.partial(_thumbnail, side, quality), 4
        super().__init__(work, images, device, cleanup)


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
