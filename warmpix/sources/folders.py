"""Finds the images in folders, and counts the files that it passes over."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from warmpix.errors import UnreadablePathError
from warmpix.sources.kinds import unreadable

_NAMES = "jpg jpeg jpe jfif mpo png webp gif bmp tif tiff avif ppm pgm pbm pnm"
_HEIC_NAMES = " heic heif hif" if find_spec("pillow_heif") else ""
EXTENSIONS = tuple(f".{name}" for name in (_NAMES + _HEIC_NAMES).split())
_KINDS_SHOWN = 5


def _raise(error: UnreadablePathError) -> None:
    raise error


class Search:
    """A search of folders for images. It does not enter a subfolder that is `leave_out`."""

    def __init__(
        self,
        on_error: Callable[[UnreadablePathError], None] = _raise,
        leave_out: str | os.PathLike[str] | None = None,
        extensions: tuple[str, ...] = EXTENSIONS,
    ) -> None:
        self._on_error, self._extensions = on_error, extensions
        self._leave_out = None if leave_out is None else os.path.realpath(leave_out)
        self.passed_over: Counter[str] = Counter()  # by extension

    def images_under(self, folder: str | os.PathLike[str]) -> list[str]:
        """Lists images at any depth, sorted, by extension in any case. Follows links, but no loop.

        Hidden files and folders are skipped, and with them the `._*` files that macOS leaves.
        """
        return list(self._walk(os.fspath(folder), frozenset()))

    def _walk(self, path: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(path)
        if real in above:
            return
        if above and real == self._leave_out:
            self.passed_over["in the output folder"] += sum(
                len(files) for *_, files in os.walk(path)
            )
            return
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            self._on_error(unreadable(path, error))
            return
        for entry in entries:
            name = entry.name.lower()
            if name.startswith("."):
                self.passed_over["hidden"] += 1
            elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                yield from self._walk(entry.path, above | {real})
            elif name.endswith(self._extensions):
                yield entry.path
            else:
                self.passed_over[os.path.splitext(name)[1] or "no extension"] += 1

    @property
    def remark(self) -> str:
        """A sentence on the files that were passed over, or an empty one."""
        if not self.passed_over.total():
            return ""
        commonest = self.passed_over.most_common(_KINDS_SHOWN)
        kinds = ", ".join(f"{count:,} {repr(kind)[1:-1]:.20}" for kind, count in commonest)
        more = ", ..." if len(self.passed_over) > _KINDS_SHOWN else ""
        heic = '; HEIC needs the extra "heif"' if ".heic" in self.passed_over else ""
        return f"passed over {self.passed_over.total():,} file(s): {kinds}{more}{heic}"
