"""A shard's copy: its images converted, and its other members as they are, in their order."""

import posixpath
import tarfile
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import BinaryIO, NamedTuple

from warmpix.cli.convert.failures import Failure
from warmpix.cli.convert.links import Links, path_of
from warmpix.cli.convert.outputs import Made, Output
from warmpix.cli.convert.plan import Pair
from warmpix.codecs.limits import Limits
from warmpix.core.drafts import Draft, make_folder_of
from warmpix.errors import OutOfMemoryError
from warmpix.sources.folders import EXTENSIONS
from warmpix.sources.tar import END, Member, TarReader, padding

_WRITTEN_AT_ONCE = 1 << 20  # each write has to wait for the GIL again


class Entry(NamedTuple):
    """A member that is not simply copied: an image, a link, or one that has failed."""

    member: Member
    name: str  # in the copy
    failure: Failure | None = None


class Step:
    """Some of a shard, in order: bytes to copy, and entries. `sources` has their images."""

    def __init__(self) -> None:
        self.parts: list[bytes | Entry] = []
        self.sources: list[bytes] = []
        self.size = 0
        self.is_last = False


def _is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and not name.rpartition("/")[2].startswith(".")


def _insert(file: BinaryIO, additions: list[tuple[int, bytes]]) -> None:
    """Inserts bytes at ascending offsets, by moving what follows them."""
    end, shift = file.tell(), sum(len(data) for _, data in additions)
    for at, data in reversed(additions):
        while end > at:
            start = file.seek(max(at, end - _WRITTEN_AT_ONCE))
            piece, end = file.read(end - start), start
            file.seek(start + shift)
            file.write(piece)
        shift -= len(data)
        file.seek(at + shift)
        file.write(data)


class ShardCopy:
    """One thread takes its `steps`. Any may `write` them, one at a time and in order."""

    def __init__(self, pair: Pair, suffix: str, limits: Limits) -> None:
        self.pair, self._suffix, self._limits = pair, suffix, limits
        self.failures: list[Failure] = []
        self.converted, self.is_abandoned = 0, False
        self._origins: dict[str, str] = {}  # of each path in the copy
        self._folders: set[str] = set()
        self._links: list[tuple[int, Member]] = []  # with their offsets among the other members
        self._lost: set[str] = set()  # members that are left out
        self._draft: Draft | None = None

    def _renamed(self, name: str) -> str:
        name = name.lstrip("/")
        return name.rpartition(".")[0] + self._suffix if _is_image(name) else name

    def _refusal(self, member: Member, name: str, hazard: str | None) -> tuple[str, str] | None:
        if hazard:
            return "unsafe_member", f"it is left out, since {hazard}"
        own = posixpath.normpath(member.name)
        if (origin := self._origins.setdefault(path_of(name), own)) != own:
            return "not_written", f"cannot write {name!r}: it is the output of {origin!r}"
        is_image = member.is_file and _is_image(member.name)
        if is_image and (error := self._limits.refusal_of_size(member.size)):
            return error.code, str(error)
        return None

    def steps(self, most_files: int, most_bytes: int) -> Generator[Step, None, None]:
        """Reads the shard. Raises a SourceError if it is bad as a whole."""
        step = Step()
        with closing(TarReader(self.pair.source)) as reader:
            for member in reader:
                is_folder = member.kind == tarfile.DIRTYPE
                name = (member.name.lstrip("/") or ".") if is_folder else self._renamed(member.name)
                if is_folder:
                    self._folders.add(path_of(name))
                if member.is_link:
                    step.parts.append(Entry(member, name))
                elif refusal := self._refusal(member, name, member.hazard):
                    failure = Failure(self.pair.source, member.name, *refusal)
                    step.parts.append(Entry(member, name, failure))
                elif member.is_file and _is_image(member.name):
                    step.parts.append(Entry(member, name))
                    step.sources.append(reader.read())
                    step.size += member.size
                else:
                    step.parts.append(member.header_as(name, member.size))
                    for piece in reader.pieces():
                        if step.size >= most_bytes:
                            yield step
                            step = Step()
                        step.parts.append(piece)
                        step.size += len(piece)
                step.size += len(member.header)
                if step.size >= most_bytes or len(step.sources) >= most_files:
                    yield step
                    step = Step()
        step.parts.append(END)
        step.is_last = True
        yield step

    def write(self, step: Step, made: Iterator[Made]) -> None:
        """Appends a step, with what its sources have become. Raises OSError or OutOfMemoryError."""
        if self._draft is None:
            make_folder_of(self.pair.target)
            self._draft = Draft(self.pair.target)
        pending: list[bytes] = []
        size = 0
        for part in step.parts:
            if isinstance(part, bytes):
                pending.append(part)
            elif part.failure:
                self._leave_out(part.failure)
            elif part.member.is_link:
                self._draft.file.write(b"".join(pending))
                pending, size = [], 0
                self._links.append((self._draft.file.tell(), part.member))
            elif isinstance(output := next(made), Output):
                length = len(output.data)
                pending += part.member.header_as(part.name, length), output.data, padding(length)
                self.converted, size = self.converted + 1, size + length
            elif isinstance(output, OutOfMemoryError):  # the image is sound, and must not be lost
                raise OutOfMemoryError(f"at member {part.member.name!r}: {output}")
            else:
                self._leave_out(Failure.of(self.pair.source, output, part.member.name))
            if size >= _WRITTEN_AT_ONCE:
                self._draft.file.write(b"".join(pending))
                pending, size = [], 0
        self._draft.file.write(b"".join(pending))
        if step.is_last and self._links:
            _insert(self._draft.file, list(self._link_headers()))

    def _leave_out(self, failure: Failure) -> None:
        self.failures.append(failure)
        self._lost.add(path_of(failure.member or ""))

    def _link_headers(self) -> Iterator[tuple[int, bytes]]:
        """Yields the header of each link that stays, with its offset among the other members.

        A link may come before its target, so this takes the whole shard to decide.
        """
        links = Links([link for _, link in self._links], self._renamed)
        folders = self._folders | set(map(posixpath.dirname, self._origins))
        kept = []
        for (at, _), link in zip(self._links, links.members, strict=True):
            way = links.way_of(link)
            name, target = link.name.lstrip("/"), link.link.lstrip("/")
            if _is_image(way[-1]) and way[-1] not in folders:
                name, target = self._renamed(name), self._renamed(target)
            hazard = link.hazard
            if not hazard and links.may_lead_outside(link):
                hazard = f"its link to {link.link!r} may lead outside the shard"
            if refusal := self._refusal(link, name, hazard):
                self._leave_out(Failure(self.pair.source, link.name, *refusal))
            else:
                kept.append((at, link, way, link.header_as(name, 0, target)))
        for at, link, way, header in kept:
            if self._lost.isdisjoint(way):
                yield at, header
            else:
                detail = f"it links to {link.link!r}, which has failed"
                self._leave_out(Failure(self.pair.source, link.name, "not_written", detail))

    def publish(self) -> None:
        """Gives the copy its name, once it is on the disk. Raises OSError."""
        assert self._draft is not None
        self._draft.publish(sync=True)

    def close(self) -> None:
        if self._draft:
            self._draft.close()
