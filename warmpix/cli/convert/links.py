"""Where a shard's links lead. Members are told by their paths, which are their names unpacked."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from tarfile import LNKTYPE, SYMTYPE

from warmpix.sources.tar import Member

_MOST_HOPS, _LONGEST_PATH = 40, 4096  # as in Linux


def path_of(name: str) -> str:
    return posixpath.normpath(name.lstrip("/"))


def _target(link: Member) -> str:
    folder = posixpath.dirname(link.name) if link.kind == SYMTYPE else ""
    return posixpath.join(folder, link.link)


def _steps(name: str) -> Iterator[str]:
    """Yields the path of each folder that a name goes through, and then its own."""
    return map(path_of, accumulate(name[:_LONGEST_PATH].split("/"), "{}/{}".format))


class Links:
    """All of a shard's links. Among `members`, a hard link to a symbolic one is a symbolic one."""

    def __init__(self, members: Sequence[Member], renamed: Callable[[str], str]) -> None:
        self._renamed = renamed
        self.members: list[Member] = []
        self._by_path: dict[str, Member] = {}
        for link in members:
            twin = self._by_path.get(path_of(link.link), link) if link.kind == LNKTYPE else link
            if twin.kind == SYMTYPE:
                link = link._replace(kind=SYMTYPE, link=twin.link)
            self.members.append(link)
            if link.kind == SYMTYPE or path_of(link.name) != path_of(link.link):
                self._by_path[path_of(link.name)] = link  # tar links a repeated file to itself
        self._symbolic = {self._key(link.name) for link in self.members if link.kind == SYMTYPE}

    def _key(self, name: str) -> str:
        """Returns the same for names that may become one, if only where case is ignored."""
        return unicodedata.normalize("NFD", self._renamed(path_of(name))).casefold()

    def may_lead_outside(self, link: Member) -> bool:
        """Judges by names alone, which tell where `..` leads only if no symbolic link is on the
        way. Nor may a hard link meet one, since it could copy that into another folder."""
        target, is_hard = _target(link), link.kind == LNKTYPE
        goes_up = ".." in re.split(r"[/\\]", link.link)
        if is_hard and goes_up:  # GNU tar does not follow it, but drops all before it
            return True
        if not is_hard and link.link.startswith("/"):
            return True
        if not is_hard and not goes_up:
            return False
        if len(target) > _LONGEST_PATH or ("\\" in target and ".." in target):  # as on Windows
            return True
        steps = list(_steps(target))
        passed = map(self._key, steps if is_hard else steps[:-1])
        return ".." in steps or not self._symbolic.isdisjoint(passed)

    def way_of(self, link: Member) -> list[str]:
        """Returns the paths of the links that this one leads through, and last where it ends."""
        way: list[str] = []
        path = path_of(_target(link))
        while len(way) < _MOST_HOPS and (hop := next(filter(self._by_path.get, _steps(path)), "")):
            way.append(hop)
            path = path_of(_target(self._by_path[hop]) + path[len(hop) :])
        return [*way, path]
