"""Files by path: what shows that one is unchanged, and reading it only if it is.

A status is a row of six words. The first four are the stamp, which any change to the file alters:

    the path's hash, plus a salt | inode and device | size and mtime | ctime | SIZE | ERROR
"""

import errno
import os
import stat
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmpix.device.native import leaf

Statuses: TypeAlias = NDArray[np.int64]

STAMP_WORDS = 4
CTIME, SIZE, ERROR, STATUS_WORDS = range(3, 7)
NOT_REGULAR, CHANGED = -1, -2  # errors beside errno's

_SPREAD = 0x9E3779B97F4A7C15  # odd, so that multiplying by it loses nothing
_WORTH_THREADS = 64  # paths


def status_of(path: str, found: os.stat_result, salt: int = 0) -> list[int]:
    stamp = (
        hash(path) + salt,
        found.st_ino + found.st_dev * _SPREAD,
        found.st_size + found.st_mtime_ns * _SPREAD,
        found.st_ctime_ns,
    )
    signed = [(word + (1 << 63)) % (1 << 64) - (1 << 63) for word in stamp]
    return [*signed, found.st_size, 0 if stat.S_ISREG(found.st_mode) else NOT_REGULAR]


@leaf
def stamp_files(paths: list[str], statuses: Statuses, salt: int, threads: int) -> int:
    """Fills in a status for each path. Returns how many have an error."""
    for row, path in enumerate(paths):
        try:
            statuses[row] = status_of(path, os.stat(path), salt)
        except (OSError, ValueError) as error:
            statuses[row] = 0
            statuses[row, ERROR] = getattr(error, "errno", errno.EINVAL)
    return int(np.count_nonzero(statuses[:, ERROR]))


def stamp(paths: list[str], salt: int, threads: int) -> tuple[Statuses, int]:
    """The paths' statuses, and how many have an error. Blocks."""
    statuses = np.empty((len(paths), STATUS_WORDS), np.int64)
    threads = threads if len(paths) >= _WORTH_THREADS else 1
    return statuses, stamp_files(paths, statuses, salt, threads)


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # it could have become a pipe since it was found


def read_file(path: str, expected: Statuses, target: memoryview, offset: int) -> int:
    """Fills `target` from `offset` on. Returns an error, or 0 if the file is as `expected`."""
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            file.seek(offset)
            whole = file.readinto(target) == len(target)
            now = status_of(path, os.fstat(file.fileno()))
    except (OSError, ValueError) as error:
        return getattr(error, "errno", None) or errno.EINVAL
    return 0 if whole and now[1:ERROR] == expected[1:ERROR].tolist() else CHANGED
