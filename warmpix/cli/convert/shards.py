"""A shard's copy: its images converted, and its other members as they are, in their order."""

import posixpath
import tarfile
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

from warmpix.cli.convert.failures import Failure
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


def _is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and not name.rpartition("/")[2].startswith(".")


class ShardCopy:
    """One thread takes its `steps`. Any may `write` them, one at a time and in order."""

    def __init__(self, pair: Pair, suffix: str, limits: Limits) -> None:
        self.pair, self._suffix, self._limits = pair, suffix, limits
        self.failures: list[Failure] = []
        self.converted, self.is_abandoned = 0, False
        self._origins: dict[str, str] = {}  # of each name in the copy
        self._lost: set[str] = set()  # members that are left out
        self._draft: Draft | None = None

    def _renamed(self, name: str) -> str:
        name = name.lstrip("/")
        return name.rpartition(".")[0] + self._suffix if _is_image(name) else name

    def _refusal(self, member: Member, name: str) -> tuple[str, str] | None:
        if hazard := member.hazard:
            return "unsafe_member", f"it is left out, since {hazard}"
        if (origin := self._origins.setdefault(name, member.name)) != member.name:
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
                if refusal := self._refusal(member, name):
                    failure = Failure(self.pair.source, member.name, *refusal)
                    step.parts.append(Entry(member, name, failure))
                elif member.is_link:
                    step.parts.append(Entry(member, name))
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
                pending.append(self._link(part))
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

    def _leave_out(self, failure: Failure) -> None:
        self.failures.append(failure)
        self._lost.add(posixpath.normpath(failure.member or ""))

    def _link(self, entry: Entry) -> bytes:
        """Returns a link's header, which follows its image to the new name, or else nothing."""
        member = entry.member
        folder = posixpath.dirname(member.name) if member.kind == tarfile.SYMTYPE else ""
        if posixpath.normpath(posixpath.join(folder, member.link)) in self._lost:
            reason = "which has failed"
        elif _is_image(member.name) != _is_image(member.link):
            reason = "and only one of them has an image's name"
        else:
            return member.header_as(entry.name, 0, self._renamed(member.link))
        detail = f"it links to {member.link!r}, {reason}"
        self._leave_out(Failure(self.pair.source, member.name, "not_written", detail))
        return b""

    def publish(self) -> None:
        """Gives the copy its name, once it is on the disk. Raises OSError."""
        assert self._draft is not None
        self._draft.publish(sync=True)

    def close(self) -> None:
        if self._draft:
            self._draft.close()
