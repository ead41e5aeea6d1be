"""Shared memory between processes. All of it is named by file descriptors.

A segment has no name in any file system, and lives until every process has closed and unmapped it.
So neither side's death leaks it, or pulls it from under the other. multiprocessing.shared_memory
has neither property, and is bounded by a container's small /dev/shm.
"""

import ctypes
import fcntl
import mmap
import os
import socket
from collections.abc import Iterable
from multiprocessing.reduction import DupFd
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from warmpix.core import finalizers
from warmpix.core.processes import fill_standard_descriptors

# Python's `mmap` would keep a descriptor for each mapping, and a process has few of those. Some
# builds of Python, such as conda's, also lack `os.memfd_create` and the constants below.
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SHRINK = 1033, 2


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class _Mapping:
    def __init__(self, address: int, size: int, read_only: bool) -> None:
        described = {"data": (address, read_only), "shape": (size,), "typestr": "|u1", "version": 3}
        self.__array_interface__ = described
        finalizers.finalize(self, _LIBC.munmap, address, size)


class Segment:
    """Owns a descriptor of shared memory, and closes it on `close` or when it is dropped.

    Another process gets it through `send_segment`, or in one of multiprocessing's pickles. A GPU's
    shared memory travels as a Segment too, but only `device.shared` can map that.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._readable = descriptor, memoryview(b"")
        self._finalizer = finalizers.finalize(self, os.close, descriptor)

    @classmethod
    def new(cls, name: str, size: int | None = None) -> Self:
        """Makes host memory, which /proc lists under `name`. It grows as it is written.

        With `size` it starts as so many zeros and cannot be shrunk, so a process that is not
        trusted may have it: shrinking would crash those that have mapped it.
        """
        fill_standard_descriptors()
        segment = cls(_checked(_LIBC.memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)))
        if size is not None:
            os.ftruncate(segment.descriptor, size)
            fcntl.fcntl(segment.descriptor, _ADD_SEALS, _SEAL_SHRINK)
        return segment

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def write(self, parts: Iterable[bytes]) -> None:
        """Copies `parts` to its start, one after another. What lies beyond them stays."""
        with open(self.descriptor, "wb", closefd=False) as file:
            file.seek(0)
            file.writelines(parts)

    def map(self, read_only: bool = False) -> NDArray[np.uint8]:
        """Maps all of it, for as long as any view of the result lives, also after `close`.

        Read-only memory has been filled and is about to be read, so its pages are mapped at once.
        """
        size, access = self.size, mmap.PROT_READ | (0 if read_only else mmap.PROT_WRITE)
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if read_only else 0)
        address = _checked(_LIBC.mmap(None, size, access, flags, self.descriptor, 0))
        return np.asarray(_Mapping(address, size, read_only))

    def view(self, start: int, end: int) -> memoryview:
        """Views some bytes, read-only. The mapping is kept, and made anew once it is outgrown."""
        if len(self._readable) < end:
            self._readable = self.map(read_only=True).data
        return self._readable[start:end]

    def lend(self) -> "Segment":
        """Gives a read-only descriptor, which counts as a loan until every process has closed and
        unmapped it. The kernel keeps that count, as a lock on the open file."""
        loan = Segment(os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDONLY))
        fcntl.flock(loan.descriptor, fcntl.LOCK_SH)
        return loan

    @property
    def is_lent(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        self.descriptor, self._readable = -1, memoryview(b"")
        finalizers.run_now(self._finalizer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (DupFd(self.descriptor),)


def _unpickled(sent: Any) -> Segment:
    return Segment(sent.detach())


def send_segment(peer: socket.socket, message: bytes, segment: Segment | None) -> None:
    """Sends a message over a Unix socket, with the segment if there is one."""
    socket.send_fds(peer, [message], [segment.descriptor] if segment else [])


def receive_segment(peer: socket.socket, longest: int) -> tuple[bytes, Segment | None]:
    """Receives what `send_segment` sent. The segment is lost if no descriptor is left for it."""
    message, descriptors, _, _ = socket.recv_fds(peer, longest, 1)
    segments = list(map(Segment, descriptors))
    return message, segments[0] if segments else None
