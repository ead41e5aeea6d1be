"""Files that live in memory, and that another process can be given."""

import ctypes
import fcntl
import mmap
import os

import numpy as np

from warmpix.device.base import Bytes

_LIBC = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SHRINK = 1033, 2  # which some builds of Python do not name


def memory_file(name: str) -> int:
    """A new descriptor. Some builds of Python, such as conda's, lack `os.memfd_create`."""
    if (descriptor := int(_LIBC.memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def sized_memory_file(size: int) -> int:
    """It cannot be shrunk, which would crash a process that has mapped it."""
    descriptor = memory_file("warmpix")
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def mapped(descriptor: int) -> Bytes:
    """The whole file, for as long as any view of it lives."""
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
