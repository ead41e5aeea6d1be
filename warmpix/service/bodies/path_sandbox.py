"""Lets requests name files under one folder, and nothing outside it."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from warmpix.errors import ForbiddenPathError
from warmpix.sources.kinds import Refused, Vetted, unreadable

_MOUNTS = Path("/proc/self/mounts")
_LOCAL_KINDS = {"btrfs", "erofs", "ext4", "f2fs", "overlay", "squashfs", "tmpfs", "xfs", "zfs"}
_NOT_PLAIN = frozenset({"", ".", ".."})


def _is_local(folder: Path) -> bool:
    """Whether all that is mounted at and under a folder is known to need no other process."""
    try:
        lines = [line.split() for line in os.fsdecode(_MOUNTS.read_bytes()).split("\n") if line]
    except OSError:
        return False
    kinds = {
        Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), point)): kind
        for _, point, kind, *_ in lines
    }
    own = next((kinds[above] for above in (folder, *folder.parents) if above in kinds), None)
    return {own, *(kinds[point] for point in kinds if point.is_relative_to(folder))} <= _LOCAL_KINDS


class PathSandbox:
    def __init__(self, folder: Path) -> None:
        self._folder = Path(os.path.realpath(folder))
        self._prefix = os.path.join(self._folder, "")
        self.is_local = _is_local(self._folder)  # so `vet` cannot hang on a file server

    def vet(self, name: str) -> Vetted | Refused:
        """Checks that a name, relative or absolute, leads to a file within the root."""
        if _NOT_PLAIN.isdisjoint(parts := name.split("/")):
            with suppress(OSError, ValueError):  # most names have no link, and resolving is slow
                if not stat.S_ISLNK((found := self._stat(parts)).st_mode):
                    return Vetted(self._prefix + name, found, name)
        try:
            path = Path(os.path.realpath(self._folder / name))
            if not path.is_relative_to(self._folder):  # the same answer whether it exists or not
                return Refused(ForbiddenPathError(f"{name!r} is outside the server's root"))
            return Vetted(str(path), self._stat(path.relative_to(self._folder).parts), name)
        except (OSError, ValueError, RecursionError) as error:
            return Refused(unreadable(name, error))

    def _stat(self, parts: Sequence[str]) -> os.stat_result:
        """Stats a path without following links, so one that was just put in leads nowhere."""
        folder = os.open(self._prefix, os.O_DIRECTORY)
        try:
            for part in parts[:-1]:
                inner = os.open(part, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(folder)
                folder = inner
            name = parts[-1] if parts else "."
            found = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if not stat.S_ISREG(found.st_mode):
                return found
            # NFS answers `stat` from a cache, which `open` brings up to date.
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                return os.fstat(file)
            finally:
                os.close(file)
        finally:
            os.close(folder)
