"""Inputs and timing that the benchmarks share."""

import io
import itertools
import math
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from warmpix.decoder.jpeg.outline import SIGNATURE, outline
from warmpix.decoder.limits import Limits
from warmpix.errors import WarmpixError
from warmpix.sources.folders import Search

_BATCH, _BATCH_OF_LARGE = 256, 14
_LARGE_PIXELS = 1 << 20
_LIMITS = Limits(256 << 20, 64_000_000, 4)  # a batch must fit the benchmarks' cache of 4 GiB
_serials = itertools.count()


def _check(data):
    """One file of another kind makes some peers refuse their whole batch."""
    found = outline(data, _LIMITS) if data.startswith(SIGNATURE) else None
    if not found or found.process or not (len(found.components) == 1 or found.is_usual_ycbcr()):
        raise ValueError("it is not a baseline JPEG in grey or a usual YCbCr")
    Image.open(io.BytesIO(data)).load()


def _usable_files(paths):
    for path in paths:
        try:
            _check(data := Path(path).read_bytes())
        except (OSError, ValueError, WarmpixError) as error:
            print(f"skipping {path!r}: {error}", file=sys.stderr)
        else:
            yield data


def read_folder(folder):
    """Its first files that every contender can decode, up to a batch of them."""
    try:
        usable = _usable_files(Search().images_under(folder))
    except WarmpixError as error:
        raise SystemExit(str(error)) from None
    files = list(itertools.islice(usable, _BATCH_OF_LARGE))
    if not files:
        raise SystemExit(f"no usable JPEG files under {str(folder)!r}")
    files += itertools.islice(usable, batch_size_for(files) - len(files))
    return files[: batch_size_for(files)]


def batch_size_for(files):
    pixels = statistics.mean(math.prod(Image.open(io.BytesIO(data)).size) for data in files)
    return _BATCH if pixels < _LARGE_PIXELS else _BATCH_OF_LARGE


def typical_of(files):
    return sorted(files, key=len)[len(files) // 2]


def commented(data, comment, prefix=b""):
    """The JPEG with eight bytes of comment, which change its key and none of its pixels."""
    return b"".join([prefix, data[:2], b"\xff\xfe\0\x0a", comment, data[2:]])


def fresh_batch(files, count):
    """Copies that differ in a comment, so that each has a key that was never seen before."""
    return [
        commented(data, next(_serials).to_bytes(8))
        for data in itertools.islice(itertools.cycle(files), count)
    ]


class Images:
    """One set of files, and the batches that are made of it."""

    def __init__(self, files):
        self.files = files
        self.batch = batch_size_for(self.files)
        self.typical = typical_of(self.files)

    def fresh(self, count=None):
        return fresh_batch(self.files, count or self.batch)


@contextmanager
def on_disk(files):
    """Their paths."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.jpg" for number in range(len(files))]
        for path, data in zip(paths, files, strict=True):
            Path(path).write_bytes(data)
        yield paths


def median_seconds(run, prepare=tuple, seconds=0.6, warm_up=3, least=5):
    """Times `run(*prepare())`, which must wait for the GPU, again and again for about `seconds`.

    That time includes `prepare`'s.
    """
    times, end = [], math.inf
    while len(times) < warm_up + least or time.perf_counter() < end:
        arguments = prepare()
        start = time.perf_counter()
        run(*arguments)
        times.append(time.perf_counter() - start)
        if len(times) == warm_up:
            end = time.perf_counter() + seconds
    return statistics.median(times[warm_up:])
