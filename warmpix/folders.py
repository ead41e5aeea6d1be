"""Finds the images in a folder."""

import os
from collections.abc import Callable, Iterator

from warmpix.errors import UnreadablePathError
from warmpix.sources import unreadable

EXTENSIONS = tuple(f".{e}" for e in "jpg jpeg jpe jfif mpo png webp gif bmp tif tiff avif".split())  # noqa: SIM905


def _raise(error: UnreadablePathError) -> None:
    raise error


def images_under(
    folder: str | os.PathLike[str], on_error: Callable[[UnreadablePathError], None] = _raise
) -> list[str]:
    """Sorted, at any depth, by extension in any case. Links are followed, but not in circles.

    Hidden files and folders are skipped, and with them the `._*` files that macOS leaves.
    """

    def walk(path: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(path)
        if real in above:
            return
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            on_error(unreadable(path, error))
            return
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                yield from walk(entry.path, above | {real})
            elif entry.name.lower().endswith(EXTENSIONS):
                yield entry.path

    return list(walk(os.fspath(folder), frozenset()))
