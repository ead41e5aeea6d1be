"""Files that appear whole or not at all.

A draft has no name while it is written, so even a killed process leaves nothing. Where the file
system cannot do that, as on NFS, it has a hidden name that follows from its target's, and the next
draft of that target removes it. A Draft that loses its name so is not published.
"""

import errno
import os
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from warmpix.native import has_native

_UNNAMED = getattr(os, "O_TMPFILE", 0o20000000 | os.O_DIRECTORY) | os.O_RDWR  # some builds lack it
_LONGEST_NAME = 48  # characters of a target's name that its draft's repeats


def draft_path(target: str) -> str:
    folder, slash, name = target.rpartition("/")
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}{zlib.crc32(os.fsencode(name)):08x}"
    return f"{folder}{slash}.{name}.warmpix.part"


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _error(number: int) -> OSError:
    words = "another process is writing it" if number == errno.EBUSY else os.strerror(number)
    return OSError(number, words)


class Draft:
    """A `file` to write, which `publish` puts in the target's place. Closing discards it."""

    def __init__(self, target: str, path: str | None = None) -> None:
        self._target, self._path = target, path or draft_path(target)
        self._named: os.stat_result | None = None  # the file, once it is at `_path`
        _remove(self._path)
        try:
            self.file = open(os.open(os.path.dirname(target) or ".", _UNNAMED, 0o666), "w+b")  # noqa: SIM115
        except OSError:
            self._open_named()

    def _open_named(self) -> None:
        self.file = open(self._path, "x+b")  # noqa: SIM115
        self._named = os.fstat(self.file.fileno())

    def _has_its_name(self) -> bool:
        with suppress(OSError):
            return self._named is not None and os.path.samestat(self._named, os.lstat(self._path))
        return False

    def publish(self, sync: bool = False) -> None:
        """Puts the file in its place, and with `sync` on the disk first. Blocks."""
        self.file.flush()
        if sync:
            os.fsync(self.file.fileno())
        if self._named is None:
            with suppress(OSError):
                return self._link(self._target)
            try:  # a link cannot replace a file
                self._link(self._path)
                self._named = os.fstat(self.file.fileno())
            except OSError:  # as in a sandbox without /proc
                with self.file as unnamed:
                    self._open_named()
                    unnamed.seek(0)
                    shutil.copyfileobj(unnamed, self.file)
                return self.publish(sync)
        # NFS sends the data at a close, which is slow and may fail. The name is checked after that,
        # but while the file is open, so that no other can have its inode's number.
        os.close(os.dup(self.file.fileno()))
        if not self._has_its_name():
            raise _error(errno.EBUSY)
        self.file.close()
        os.replace(self._path, self._target)
        self._named = None

    def _link(self, path: str) -> None:
        number = self.file.fileno()  # without a folder's descriptor, Python follows no link
        os.link(f"/proc/self/fd/{number}", path, src_dir_fd=number)

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            if self._has_its_name():
                os.unlink(self._path)
        self._named = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@has_native
def publish_files(
    targets: list[str], drafts: list[str], files: list[bytes], errors: NDArray[np.int64]
) -> None:
    """Writes each file as a Draft at that path does, and sets its errno, or 0. Blocks."""
    for place, (target, path, data) in enumerate(zip(targets, drafts, files, strict=True)):
        try:
            with Draft(target, path) as draft:
                draft.file.write(data)
                draft.publish()
            errors[place] = 0
        except (OSError, ValueError) as error:
            errors[place] = getattr(error, "errno", errno.EINVAL)


def make_folder_of(target: str) -> None:
    with suppress(FileExistsError):  # as a file, which opening the target reports more clearly
        os.makedirs(os.path.dirname(target) or ".", exist_ok=True)


def write_files(targets: Sequence[str], files: Sequence[bytes]) -> dict[int, OSError]:
    """Writes files, and any folders that they need. Returns the errors by place. Blocks."""
    for target in {target.rpartition("/")[0]: target for target in targets}.values():
        with suppress(OSError):  # its files will fail
            make_folder_of(target)
    errors = np.zeros(len(targets), np.int64)
    publish_files(list(targets), list(map(draft_path, targets)), list(files), errors)
    failed = {}
    for place in errors.nonzero()[0].tolist():
        try:
            make_folder_of(targets[place])
            failed[place] = _error(errors.item(place))
        except OSError as cause:
            failed[place] = cause
    return failed
