"""Reads a tar's members in order, and makes headers for their copies. Nothing is extracted.

tarfile is used only for unusual headers. It takes longer over a member than the GPU does over an
image, and takes a cut or damaged header for the archive's end.
"""

import gzip
import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from warmpix.errors import SourceError, WarmpixError
from warmpix.sources.kinds import unreadable

BLOCK = tarfile.BLOCKSIZE
END = bytes(2 * BLOCK)

_NAME, _SIZE, _CHECKSUM, _KIND = slice(100), slice(124, 136), slice(148, 156), slice(156, 157)
_LINK, _MAGIC, _PREFIX = slice(157, 257), slice(257, 263), slice(345, 500)
_FILES = tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE
_LINKS = tarfile.LNKTYPE, tarfile.SYMTYPE
_LONG = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_EXTENDED = tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE
_DECISIVE = re.compile(rb"path=|size=|GNU\.sparse")  # extended records that change what is read
_LARGEST_EXTENSION = _PIECE = 1 << 20


class BadShardError(SourceError):
    code = "bad_shard"


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="surrogateescape")


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    if not (digits := field.partition(b"\0")[0].strip(b" ") or b"0").isdigit():
        raise ValueError  # `int` takes signs and more, which other readers do not
    return int(digits, 8)


def _checksum(header: bytes | bytearray) -> int:
    # Adler-32 sums bytes, and half a block cannot reach its modulus.
    first, second = zlib.adler32(header[:256], 0), zlib.adler32(header[256:], 0)
    return (first & 0xFFFF) + (second & 0xFFFF) - sum(header[_CHECKSUM]) + 8 * ord(" ")


def _records(data: bytes) -> dict[str, str]:
    """Parses an extended header: "LENGTH KEY=VALUE\\n" for each record."""
    records, at = {}, 0
    while at < len(data) and data[at]:
        length = int(data[at : (space := data.index(b" ", at))])
        name, text = data[space + 1 : at + length - 1].split(b"=", 1)
        if length <= 0 or (b"\0" in text and name.endswith(b"path")):
            raise ValueError
        records[name.decode()], at = text.decode(errors="surrogateescape"), at + length
    return records


def padding(size: int) -> bytes:
    return END[: -size % BLOCK]


class Member(NamedTuple):
    name: str
    kind: bytes
    size: int
    link: str
    header: bytes
    extension: bytes  # the blocks before the header, if they can be copied as they are
    records: dict[str, str]  # or else what they say

    @property
    def is_file(self) -> bool:
        return self.kind in _FILES

    @property
    def is_link(self) -> bool:
        return self.kind in _LINKS

    @property
    def hazard(self) -> str | None:
        """Why unpacking this member could reach outside its folder, but for where it links to."""
        if ".." in self.name and ".." in re.split(r"[/\\]", self.name):
            return "its name leads upwards"
        if not (self.is_file or self.is_link or self.kind == tarfile.DIRTYPE):
            return "it is no file, folder or link"
        return None

    def header_as(self, name: str, size: int, link: str = "") -> bytes:
        """Returns the blocks that begin a copy with another name, size or link."""
        encoded = name.encode(errors="surrogateescape")
        if self.is_file and not self.records:
            if name == self.name and size == self.size:
                return self.extension + self.header
            if len(encoded) <= _NAME.stop and size < 8**11 and not self.header[_PREFIX.start]:
                header = bytearray(self.header)
                header[_NAME], header[_SIZE] = encoded.ljust(_NAME.stop, b"\0"), b"%011o\0" % size
                header[_CHECKSUM] = b"%06o\0 " % _checksum(header)
                return self.extension + header
        try:
            info = tarfile.TarInfo.frombuf(self.header, "utf-8", "surrogateescape")
        except tarfile.HeaderError:  # its time or owner is no number
            info = tarfile.TarInfo()
        info.name, info.size, info.linkname, info.type = name, size, link, self.kind
        records, made_anew = self.records, ("path", "linkpath", "size", "hdrcharset")
        with suppress(ValueError):  # they are damaged, but decide nothing
            records = _records(self.extension[BLOCK:]) | records
        info.pax_headers = {key: text for key, text in records.items() if key not in made_anew}
        return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


class TarReader:
    """Iterates over a tar's members. It may be gzipped, and several tars one after another.

    Raises a SourceError if it is unreadable, cut or damaged.
    """

    def __init__(self, path: str, opened: Any = None) -> None:
        """Opens `path`, unless it is given as an `opened` binary file."""
        self._path = path
        self._offset = self._unread = 0
        try:
            self._raw = io.BufferedReader(io.FileIO(path) if opened is None else opened, _PIECE)
            is_zipped = self._raw.peek(2).startswith(b"\x1f\x8b")
        except OSError as error:
            raise self._explained(error) from None
        self._file = gzip.open(self._raw) if is_zipped else self._raw  # noqa: SIM115

    def close(self) -> None:
        self._raw.close()

    def _explained(self, error: Exception) -> WarmpixError:
        if isinstance(error, OSError) and error.errno:
            return unreadable(self._path, error)
        return BadShardError(f"the shard is cut or damaged: {error}")

    def _read(self, size: int, may_end: bool = False) -> bytes:
        try:
            data: bytes = self._file.read(size)
        except (OSError, EOFError, zlib.error) as error:
            raise self._explained(error) from None
        self._offset += len(data)
        if len(data) < size and not may_end:
            if self._offset < BLOCK:
                raise BadShardError(f"not a tar: it has only {self._offset} bytes")
            raise BadShardError(f"the shard is truncated: it ends at byte {self._offset:,}")
        return data

    def read(self) -> bytes:
        """Reads the current member's contents."""
        size, self._unread = self._unread, 0
        data = self._read(size)
        self._read(-size % BLOCK)
        return data

    def pieces(self) -> Iterator[bytes]:
        """Reads the current member's contents and their padding, a little at a time."""
        self._unread += -self._unread % BLOCK
        while size := min(self._unread, _PIECE):
            self._unread -= size
            yield self._read(size)

    def __iter__(self) -> Iterator[Member]:
        has_ended = False
        while header := self._read(BLOCK, may_end=has_ended):
            if has_ended := END.startswith(header):
                continue
            try:
                member = self._member(header)
            except (ValueError, IndexError):
                problem = f"the shard is damaged: the header before byte {self._offset:,} is wrong"
                raise BadShardError(problem if self._offset > BLOCK else "not a tar") from None
            if member:
                self._unread = member.size
                yield member
                if self._unread:
                    for _ in self.pieces():
                        pass

    def _member(self, header: bytes) -> Member | None:
        """Reads a member's headers, from the first on. A global header gives None."""
        extension, records = b"", {}
        while True:
            kind, size = header[_KIND], _number(header[_SIZE])
            if len(header) < BLOCK or _number(header[_CHECKSUM]) != _checksum(header):
                raise ValueError
            if kind in _FILES or kind not in (*_LONG, *_EXTENDED, tarfile.XGLTYPE):
                break
            if size + len(extension) > _LARGEST_EXTENSION:
                raise ValueError
            data = self._read(size + -size % BLOCK)
            if kind == tarfile.XGLTYPE:
                if _DECISIVE.search(data):
                    raise ValueError
                return None
            if kind in _LONG:
                records[_LONG[kind]] = _text(data)
            elif _DECISIVE.search(data):
                records |= _records(data[:size])
            else:
                extension += header + data
            header = self._read(BLOCK)
        if kind == tarfile.GNUTYPE_SPARSE or (records and "GNU.sparse" in "".join(records)):
            raise BadShardError("the shard has sparse members; make it again without --sparse")
        name, link = _text(header[_NAME]), _text(header[_LINK]) if kind in _LINKS else ""
        if header[_PREFIX.start] and header[_MAGIC] == b"ustar\0":
            name = f"{_text(header[_PREFIX])}/{name}"
        elif header[_PREFIX.start]:  # GNU's times, which some readers take for a folder's name
            records.setdefault("path", name)
        if records:
            name, link = records.get("path", name), records.get("linkpath", link)
            if (size := int(records.get("size", size))) < 0:
                raise ValueError
        if kind in _FILES and name.endswith("/"):
            kind = tarfile.DIRTYPE
        if kind in _LINKS or kind in (tarfile.DIRTYPE, tarfile.FIFOTYPE):
            size = 0
        return Member(name, kind, size, link, header, extension, records)
