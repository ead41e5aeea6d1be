"""Inputs and timing that the benchmarks share."""

import itertools
import math
import statistics
import time
from pathlib import Path

_serials = itertools.count()


def read_folder(folder):
    paths = sorted(p for p in Path(folder).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"no JPEG files under {folder}")
    return [path.read_bytes() for path in paths]


def batch_size_for(files):
    return 256 if sum(map(len, files)) / len(files) < 1 << 20 else 14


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

    def __init__(self, folder):
        self.files = read_folder(folder)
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
