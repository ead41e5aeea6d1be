"""Inputs and timing that the benchmarks share."""

import io
import itertools
import math
import statistics
import sys
import time
from pathlib import Path

from PIL import Image

BATCH, BATCH_OF_LARGE = 256, 14
_LARGE_PIXELS = 1 << 20
_SUFFIXES = ".jpg", ".jpeg", ".png", ".webp"
_serials = itertools.count()


def _kind_of(image):
    if image.format not in ("JPEG", "MPO"):
        return image.format.lower()
    if image.mode == "CMYK":
        return "cmyk"
    return "progressive" if image.info.get("progressive") else "baseline"


def files_of_kind(folder, kind, names="*"):
    """Yields the sound files that are `baseline`, `progressive`, `png` or `webp`, in order."""
    found = False
    for path in sorted(Path(folder).rglob(names)):
        if path.suffix.lower() not in _SUFFIXES:
            continue
        try:
            image = Image.open(io.BytesIO(data := path.read_bytes()))
            if _kind_of(image) != kind:
                continue
            image.load()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            print(f"skipping {str(path)!r}: {error}", file=sys.stderr)
        else:
            found = True
            yield data
    if not found:
        raise SystemExit(f"no {kind} images under {str(folder)!r} match {names!r}")


def read_folder(folder):
    """Its first baseline JPEGs, up to a batch of them."""
    usable = files_of_kind(folder, "baseline")
    files = list(itertools.islice(usable, BATCH_OF_LARGE))
    files += itertools.islice(usable, batch_size_for(files) - len(files))
    return files[: batch_size_for(files)]


def batch_size_for(files):
    pixels = statistics.mean(math.prod(Image.open(io.BytesIO(data)).size) for data in files)
    return BATCH if pixels < _LARGE_PIXELS else BATCH_OF_LARGE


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
