"""Files by path: what shows that one is unchanged, and reading it only if it is.

A status is a row of six words. The first four are the stat signature, which any change alters:

    the path's hash, plus a salt | inode and device | size and mtime | ctime | SIZE | ERROR

NFS and FUSE answer `stat` from a cache, which `open` brings up to date. So a status is taken from
the open file, or by the native helper from a `statx` that passes the cache by.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmpix.native import has_native

Statuses: TypeAlias = NDArray[np.int64]

SIGNATURE_WORDS = 4
PLACE = 1  # the same under all of a file's names
CTIME, SIZE, ERROR, STATUS_WORDS = range(3, 7)
NOT_REGULAR, CHANGED = -1, -2  # errors beside errno's

_SPREAD = 0x9E3779B97F4A7C15  # odd, so that multiplying by it loses nothing
_WORTH_THREADS = 64  # paths
_SECOND_NS = 1_000_000_000
_TICKS_NS = 20_000_000  # the kernel's clock, and exFAT's times, each move in steps of up to 10 ms
# Times in whole seconds move in steps of up to two, and often by a file server's own clock.
_COARSE_TICKS_NS = 60 * _SECOND_NS


def status_of(path: str, found: os.stat_result, salt: int = 0) -> list[int]:
    signature = (
        hash(path) + salt,
        found.st_ino + found.st_dev * _SPREAD,
        found.st_size + found.st_mtime_ns * _SPREAD,
        found.st_ctime_ns,
    )
    signed = [(word + (1 << 63)) % (1 << 64) - (1 << 63) for word in signature]
    return [*signed, found.st_size, 0 if stat.S_ISREG(found.st_mode) else NOT_REGULAR]


def are_settled(statuses: Statuses, statted_at: int) -> NDArray[np.bool_]:
    """Tells which signatures any later change is sure to alter. A file that has only just changed
    could change again within the same tick of its clock, unseen."""
    changed = statuses[:, CTIME]
    ticks = np.where(changed % _SECOND_NS, _TICKS_NS, _COARSE_TICKS_NS)
    settled: NDArray[np.bool_] = changed < statted_at - ticks
    return settled


@contextmanager
def _opened(path: str) -> Iterator[int]:
    flags = os.O_RDONLY | os.O_NOCTTY
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK)  # it may be a pipe
    except BlockingIOError:  # a file server on this host has lent the file out, and recalls it
        descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@has_native
class StatJob:
    """Fills in a status for each path, in the background, and at the latest in `synchronize`."""

    def __init__(self, paths: list[str], statuses: Statuses, salt: int, threads: int) -> None:
        self._statuses = statuses
        for row, path in enumerate(paths):
            try:
                with _opened(path) as descriptor:
                    statuses[row] = status_of(path, os.fstat(descriptor), salt)
            except (OSError, ValueError) as error:
                number = getattr(error, "errno", errno.EINVAL)
                statuses[row] = 0
                statuses[row, ERROR] = NOT_REGULAR if number == errno.ENXIO else number  # a socket

    def synchronize(self) -> int:
        """Blocks until all are filled in, and returns how many have an error."""
        return int(np.count_nonzero(self._statuses[:, ERROR]))


def stat_paths(paths: list[str], salt: int, threads: int) -> tuple[Statuses, StatJob]:
    """Starts to find the paths' statuses."""
    statuses = np.empty((len(paths), STATUS_WORDS), np.int64)
    threads = threads if len(paths) >= _WORTH_THREADS else 1
    return statuses, StatJob(paths, statuses, salt, threads)


def read_file(path: str, expected: Statuses, target: memoryview, offset: int) -> int:
    """Fills `target` from `offset` on. Returns an error, or 0 if the file is as `expected`."""
    try:
        with _opened(path) as descriptor, open(descriptor, "rb", closefd=False) as file:
            file.seek(offset)
            whole = file.readinto(target) == len(target)
            now = status_of(path, os.fstat(descriptor))
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or errno.EINVAL
        return CHANGED if number == errno.ESTALE else number  # another host has replaced it
    return 0 if whole and now[1:ERROR] == expected[1:ERROR].tolist() else CHANGED
