"""Which file or shard becomes which, found from the command's sources."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from warmpix.cli.convert.failures import Failure
from warmpix.cli.streams import remark
from warmpix.errors import InvalidArgumentError, UnreadablePathError
from warmpix.sources.folders import EXTENSIONS, Search

SHARDS = ".tar", ".tar.gz", ".tgz"
SUFFIXES = {"npy": ".npy", "png": ".png", "raw": ".raw", "jpeg": ".jpg"}
_FORMATS = {suffix: format for format, suffix in SUFFIXES.items()} | {".jpeg": "jpeg"}


class Pair(NamedTuple):
    source: str
    target: str


class Plan(NamedTuple):
    format: str
    pairs: list[Pair]
    failures: list[Failure]  # of folders


def is_shard(path: str) -> bool:
    return path.lower().endswith(SHARDS)


def _target_name(name: str, format: str) -> str:
    if is_shard(name):
        return f"{name.rpartition('.')[0]}.tar" if name[-7:].lower() != ".tar.gz" else name[:-3]
    return (name.rpartition(".")[0] or name) + SUFFIXES[format]


def _one_file(sources: Sequence[str], output: Path, format: str | None) -> Plan | None:
    """Returns the plan if `output` names a file, and not a folder."""
    suffix, source = output.suffix.lower(), sources[0]
    named = _FORMATS.get(suffix)
    if output.is_dir() or not (named or suffix in EXTENSIONS or is_shard(output.name)):
        return None
    if not named and suffix != ".tar":
        raise InvalidArgumentError(
            f"cannot write a {output.suffix} file; the formats are npy, png, jpeg and raw, "
            "and shards are written as .tar"
        )
    if len(sources) > 1 or os.path.isdir(source):
        raise InvalidArgumentError(f"{str(output)!r} names one file; many need a folder")
    if is_shard(source) == bool(named):
        raise InvalidArgumentError(
            f"{source!r} cannot become {str(output)!r}: a .tar is made of a shard alone"
        )
    if named and format not in (None, named):
        raise InvalidArgumentError(
            f"--format is {format}, but the output is a {output.suffix} file"
        )
    return Plan(named or format or "npy", [Pair(source, str(output))], [])


class _Finder:
    """Lists a folder's images, or its shards if it has no image."""

    def __init__(self, output: Path) -> None:
        self._output, self.search = output, Search(leave_out=output)
        self.failures: list[Failure] = []

    def files_under(self, folder: str) -> list[str]:
        errors: list[UnreadablePathError] = []
        search = Search(errors.append, self._output, EXTENSIONS + SHARDS)
        found = search.images_under(folder)
        if images := [path for path in found if not is_shard(path)]:
            search.passed_over["tar beside images"] += len(found) - len(images)
        self.search.passed_over += search.passed_over
        self.failures += [Failure.of(folder, error) for error in errors]
        if not (found or errors):
            detail = f"{folder!r} holds no {', '.join(EXTENSIONS + SHARDS)} files"
            self.failures.append(Failure(folder, None, "empty", detail))
        return images or found


def plan(sources: Sequence[str], output: Path, format: str | None) -> Plan:
    """Finds what to write where. Raises InvalidArgumentError if the arguments do not agree."""
    format = format and _FORMATS[f".{format}"]
    made = _one_file(sources, output, format) or _into_folder(sources, output, format or "npy")
    if made.format == "raw" and any(is_shard(pair.source) for pair in made.pairs):
        raise InvalidArgumentError("a raw member of a shard would not tell its shape; use npy")
    return made


def _into_folder(sources: Sequence[str], output: Path, format: str) -> Plan:
    pairs: list[Pair] = []
    finder, real = _Finder(output), os.path.realpath(output)
    prefix = "" if output == Path() else os.path.join(output, "")
    for source in sources:
        if not os.path.isdir(source):
            path = Path(source)
            pairs.append(Pair(str(path), prefix + _target_name(path.name, format)))
        elif len(sources) > 1 and os.path.realpath(source) == real != os.getcwd():
            # A shell's * names it from the second run on.
            remark(f"passed over {source!r}: it is the output folder")
        else:
            base = os.path.join(folder := str(Path(source)), "")
            for found in finder.files_under(folder):
                target = prefix + _target_name(found[len(base) :], format)
                pairs.append(Pair(found.removeprefix("./"), target))
    if finder.search.remark:
        remark(finder.search.remark)
    return Plan(format, list(dict.fromkeys(pairs)), finder.failures)


def rounds_of(pairs: Sequence[Pair]) -> tuple[list[list[Pair]], dict[Pair, str]]:
    """Puts pairs whose targets may be one file into successive rounds, in their order.

    Names lead to one file through links to folders, and where a file system ignores case.
    Also returns the pairs whose target is certainly an earlier one's, each with that one's source.
    """
    real_path = cache(os.path.realpath)
    rounds: list[list[Pair]] = []
    seen: Counter[str] = Counter()
    firsts: dict[str, Pair] = {}
    repeats: dict[Pair, str] = {}
    for pair in pairs:
        folder, slash, name = pair.target.rpartition("/")
        path = f"{real_path(folder + slash)}/{name}"
        if (first := firsts.setdefault(path, pair)) is not pair:
            repeats[pair] = first.source
        key = unicodedata.normalize("NFD", path).casefold()
        number = seen.get(key, 0)
        seen[key] = number + 1
        if number == len(rounds):
            rounds.append([])
        rounds[number].append(pair)
    return rounds, repeats
