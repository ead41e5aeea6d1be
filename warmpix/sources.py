"""From what callers pass to the bytes of files."""

import io
import math
import numbers
import os
import stat
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard

import numpy as np

from warmpix import inline
from warmpix.device import HostBuffer, Sizing
from warmpix.errors import (
    InvalidArgumentError,
    NoSourceError,
    SourceError,
    UnreadablePathError,
    own_trouble,
)
from warmpix.keys import Key, digest_of, looks_like_key

_REMEMBERED_PATHS = 1 << 21  # enough for ImageNet
_CLOCK_TICK_NS = 10_000_000  # files' times move in steps of up to this
_IDLE_BUFFERS = 4
_LARGEST_IDLE_BUFFER = 16 << 20


class Vetted(NamedTuple):
    """A path that must still lead to the very file that the caller has checked."""

    path: str
    status: os.stat_result
    name: str  # for messages


class Refused(NamedTuple):
    """Keeps the place of a source that the caller has found bad already."""

    error: SourceError


class Readable(Protocol):
    def read(self) -> bytes: ...


class Exporter(Protocol):
    """A uint8 array or tensor of encoded bytes."""

    def __dlpack__(self) -> Any: ...


Source: TypeAlias = (
    bytes | bytearray | memoryview | Exporter | Readable | Mapping[str, Any]
    | str | os.PathLike[str] | Key | Vetted | Refused | float | None
)  # fmt: skip
Stamp: TypeAlias = tuple[int, ...]  # a file's size, mtime, ctime, inode and device
_LONE = bytes, bytearray, memoryview, str, os.PathLike, Vetted, Refused


def _is_record(source: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(source, Mapping) and ("bytes" in source or "path" in source)


def _is_gap(source: object) -> bool:
    """None, NaN or pandas' NA."""
    is_nan = isinstance(source, numbers.Real) and math.isnan(source)
    return source is None or is_nan or type(source).__name__ == "NAType"


def as_list(sources: Any) -> list[Source]:
    """A lone source counts as a list of one."""
    if type(sources) is list:
        return sources.copy()
    encoded = getattr(sources, "ndim", 0) == 1 and str(sources.dtype).endswith("uint8")
    lone = isinstance(sources, _LONE) or encoded or hasattr(sources, "read") or _is_record(sources)
    return [sources] if lone or _is_gap(sources) else list(sources)


def _read_whole(file: Any, index: int) -> bytes:
    """From its start where it can seek, as Pillow does."""
    try:
        with suppress(AttributeError, io.UnsupportedOperation):
            if file.seekable():
                file.seek(0)
        data = b"" if isinstance(file, io.TextIOBase) else file.read()
    except (OSError, ValueError) as error:
        raise unreadable(str(getattr(file, "name", type(file).__name__)), error) from None
    if isinstance(file, io.TextIOBase) or isinstance(data, str):
        raise InvalidArgumentError(f'source {index} is a file of text; open it with mode "rb"')
    return bytes(data)


def _copy_of(source: Any, index: int) -> bytes:
    """A buffer that changed between hashing and decoding would poison its key."""
    view = None
    try:
        view = memoryview(source)
    except (TypeError, ValueError):
        if hasattr(source, "read"):
            return _read_whole(source, index)
        with suppress(AttributeError, BufferError, RuntimeError, TypeError, ValueError):
            view = np.from_dlpack(source, device="cpu").data
    if view is None or view.ndim != 1 or view.itemsize != 1:
        raise InvalidArgumentError(
            f"source {index} is a {type(source).__name__}; expected encoded bytes, a path, a Key, "
            'an open file, a data URL or a dict with "bytes" or "path"'
        )
    return view.tobytes()


def plain(source: Any, index: int) -> bytes | str | os.PathLike[str] | Vetted:
    """Any source but a Key, as bytes or a path. Raises a SourceError for one that is neither."""
    if type(source) is bytes or isinstance(source, os.PathLike | Vetted):
        return source
    if isinstance(source, str):
        return inline.bytes_of(source) if inline.is_data_url(source) else source
    if isinstance(source, Refused):
        raise source.error
    if _is_record(source):
        data = source.get("bytes")
        return plain(source.get("path") if _is_gap(data) else data, index)
    if _is_gap(source):
        raise NoSourceError(f"there is no image: the source is {source}")
    return _copy_of(source, index)


class Item:
    """A source that may have to be decoded."""

    __slots__ = ("data", "digest", "index", "key", "name", "path", "settled", "size", "stamp")
    key: Key
    name: str
    stamp: Stamp

    def __init__(self, index: int, size: int, data: bytes | memoryview) -> None:
        self.index = index
        self.size = size
        self.data = data
        self.digest = ""
        self.path = ""
        self.settled = False  # a change to its file from now on would show in the stamp


def _stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev


def unreadable(path: str, error: Exception) -> UnreadablePathError:
    """The error for a path. Raises a ResourceError instead if the fault is not the path's."""
    if trouble := own_trouble(error):
        raise trouble from None
    if inline.looks_like_base64(path[:256].encode(errors="replace")):
        return UnreadablePathError(
            "a str is a path, but this one looks like base64; "
            'pass base64.b64decode(text), or the data URL "data:;base64," + text'
        )
    hint = "; to name a cached image, wrap its key in warmpix.Key" if looks_like_key(path) else ""
    reason = getattr(error, "strerror", None) or error
    shown = path if len(path) <= 300 else f"{path[:100]}...{path[-100:]}"
    return UnreadablePathError(f"cannot read {shown!r}: {reason}{hint}")


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # it could have become a pipe since it was found


def read_into(item: Item, buffer: memoryview) -> None:
    try:
        with open(item.path, "rb", opener=_open_without_waiting) as file:
            whole = file.readinto(buffer) == item.size
            if not whole or _stamp_of(os.fstat(file.fileno())) != item.stamp:
                raise OSError("it changed while it was being read")
    except OSError as error:
        raise unreadable(item.name, error) from None


def data_of(item: Item) -> bytes:
    """Reads a path's, once. Raises a SourceError if it cannot."""
    if item.path and not item.data:
        buffer = memoryview(bytearray(item.size))
        read_into(item, buffer)
        item.data = bytes(buffer)
    return bytes(item.data)


class Files:
    """Reads paths into reused buffers, and remembers the digests of files that it has read."""

    def __init__(self, sizing: Sizing) -> None:
        self._sizing = sizing
        self._digests: OrderedDict[str, tuple[Stamp, str]] = OrderedDict()
        self._lock = threading.Lock()
        self._idle: list[HostBuffer] = []

    @property
    def buffer_bytes(self) -> int:
        return sum(buffer.capacity for buffer in list(self._idle))

    def item_of(self, index: int, source: Source) -> Item:
        """For any source but a Key."""
        found = plain(source, index)
        if isinstance(found, bytes):
            return Item(index, len(found), found)
        return self._find(index, found)

    def _find(self, index: int, source: str | os.PathLike[str] | Vetted) -> Item:
        """An unread item. It has its digest if the file is unchanged since it was last read."""
        if isinstance(source, Vetted):
            path, status, name = source
        else:
            path = name = os.fsdecode(source)
            try:
                status = os.stat(path)
            except (OSError, ValueError) as error:
                raise unreadable(name, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise UnreadablePathError(f"cannot read {name!r}: it is not a regular file")
        item = Item(index, status.st_size, b"")
        item.path, item.name, item.stamp = path, name, _stamp_of(status)
        item.settled = abs(time.time_ns() - status.st_ctime_ns) > _CLOCK_TICK_NS
        known = self._digests.get(path)
        if known is not None and known[0] == item.stamp:
            item.digest = known[1]
        return item

    def find_digest(self, item: Item) -> None:
        """On the host, unless it is known. Raises a SourceError for a path that cannot be read."""
        if not item.digest:
            item.digest = digest_of(data_of(item))
            self.remember([item])

    def remember(self, items: Iterable[Item]) -> None:
        with self._lock:
            for item in items:
                if item.settled:
                    self._digests[item.path] = item.stamp, item.digest
            while len(self._digests) > _REMEMBERED_PATHS:
                self._digests.popitem(last=False)

    @contextmanager
    def read(self, items: Sequence[Item]) -> Iterator[dict[Item, SourceError]]:
        """Gives each item with a path its data, valid in the scope. Yields those that failed."""
        paths = [item for item in items if item.path]
        failed: dict[Item, SourceError] = {}
        if not paths:
            yield failed
            return
        with self._lock:
            buffer = self._idle.pop() if self._idle else HostBuffer(self._sizing)
        try:
            room = buffer.resize(sum(item.size for item in paths)).data
            for item in paths:
                # What is decoded is hashed afresh, so a key never names other bytes' pixels.
                item.data, item.digest, room = room[: item.size], "", room[item.size :]
                try:
                    read_into(item, item.data)
                except SourceError as error:
                    failed[item] = error.with_traceback(None)
            yield failed
        finally:
            for item in paths:
                item.data = b""
            if len(self._idle) < _IDLE_BUFFERS and buffer.capacity <= _LARGEST_IDLE_BUFFER:
                self._idle.append(buffer)
