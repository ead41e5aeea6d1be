"""Files that live in memory, and that another process can be given."""

import ctypes
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2


def memory_file(name: str) -> int:
    """A new descriptor. Some builds of Python, such as conda's, lack `os.memfd_create`."""
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    if (descriptor := int(create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
