"""A call's sources as one table: where each image's bytes are, and its key once that is known.

A list of only bytes, only paths or only keys takes no step in Python for each source.
"""

import errno
import functools
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

import numpy as np

from warmpix.cache.columns import KEY_WORDS
from warmpix.core.interrupts import checkpoint
from warmpix.core.signals import Deferred, deliver
from warmpix.device import files as disk
from warmpix.device.base import NO_ROWS, Ints
from warmpix.device.files import ERROR, SIGNATURE_WORDS, SIZE, STATUS_WORDS, Statuses
from warmpix.device.packing import Part
from warmpix.errors import SourceError, without_traceback
from warmpix.sources import inline
from warmpix.sources.files import Files, split
from warmpix.sources.keys import Key, Options, digests_of, parse_keys
from warmpix.sources.kinds import Vetted, as_list, plain, unreadable
from warmpix.sources.paths import Paths

_MOST_RETRIES = 3  # of a file that keeps changing
_HASHED_AT_ONCE = 8 << 20, 1024  # bytes and files
_REASONS = {
    disk.NOT_REGULAR: "it is not a regular file",
    disk.CHANGED: "it changed while it was being read",
    errno.EINVAL: "no file can have that name",
}


class Unchanging(list[Any]):
    """Sources whose memoryviews nothing writes to any more, and that therefore need no copy."""


class SourceTable:
    """A row for each of a call's sources. Each is in `named`, in `unnamed` or in `errors`."""

    def __init__(self, sources: Any, options: Options, paths: Paths, first_index: int = 0) -> None:
        """Sorts the sources by kind. `first_index` numbers the first row in messages."""
        self.sources = cast(list[Any], as_list(sources))  # to be Keys, bytes, and paths as str
        self.options, self._paths = options, paths
        count = len(self.sources)
        self.errors: dict[int, SourceError] = {}
        self.named, self.unnamed = NO_ROWS, np.arange(count)  # rows that are Keys, and files
        self._is_path: bool | np.ndarray[Any, Any] = False  # of all files, or of each row
        self._vetted: dict[int, Vetted] = {}
        self._statuses: Statuses | None = None
        self._statted_at = 0
        self._changed: set[int] = set()  # rows whose files were not as `stat` had found them
        self._retries: dict[int, int] = {}
        kinds = set(map(type, self.sources))
        if kinds == {Key}:
            self.named, self.unnamed = self.unnamed, NO_ROWS
            self.keys = parse_keys(self.sources)
            return
        self.keys = np.zeros((count, KEY_WORDS), np.int64)
        as_they_are = {bytes, memoryview} if isinstance(sources, Unchanging) else {bytes}
        if kinds <= as_they_are:
            return
        if len(kinds) == 1 and isinstance(self.sources[0], os.PathLike):
            self.sources, self._is_path = list(map(os.fsdecode, self.sources)), True
        elif kinds == {str} and not inline.any_is_data_url(self.sources):
            self._is_path = True
        else:
            with Deferred():  # or what a signal handler raises could pass for a source's error
                self._sort_out(first_index, as_they_are)

    def __len__(self) -> int:
        return len(self.sources)

    def _sort_out(self, first_index: int, as_they_are: set[Any]) -> None:
        named, unnamed, is_path = [], [], np.zeros(len(self), bool)
        for row, source in enumerate(self.sources):
            deliver()
            if isinstance(source, Key):
                named.append(row)
                continue
            try:
                found = source if type(source) in as_they_are else plain(source, first_index + row)
            except SourceError as error:
                self.errors[row] = without_traceback(error)
                continue
            if isinstance(found, Vetted):
                self._vetted[row], found = found, found.path
            is_path[row] = type(found) not in as_they_are
            self.sources[row] = os.fsdecode(found) if is_path[row] else found
            unnamed.append(row)
        self.named, self.unnamed = np.array(named, np.int64), np.array(unnamed, np.int64)
        self.keys[self.named] = parse_keys([self.sources[row] for row in named])
        self._is_path = is_path if is_path.any() else False

    def _sources_at(self, rows: Ints) -> list[Any]:
        """The sources of `rows`, which must be in rising order, here and in the other methods."""
        if len(rows) == len(self):
            return self.sources
        return list(map(self.sources.__getitem__, rows.tolist()))

    @property
    def has_paths(self) -> bool:
        return self._is_path is not False

    def stat(self, rows: Ints) -> Ints:
        """Finds the paths among `rows`, and the keys of those that are unchanged since they were
        last hashed. Returns the rows without those that fail, which join `errors`. Blocks."""
        return self.begin_stat(rows)()

    def begin_stat(self, rows: Ints) -> Callable[[], Ints]:
        """Starts `stat` on native threads, and returns a function that completes it."""
        paths = rows if self._is_path is True else rows[self._is_path[rows]]  # type: ignore[index]
        salt, self._statted_at = hash(self.options.context), self._statted_at or time.time_ns()
        names = self._sources_at(paths)
        if self._vetted:  # they are not opened until they are known to be regular files
            names = ["" if row in self._vetted else self.sources[row] for row in paths.tolist()]
        statuses, job = disk.stat_paths(names, salt, self._paths.threads)
        return functools.partial(self._end_stat, rows, paths, statuses, job, salt)

    def _end_stat(
        self, rows: Ints, paths: Ints, statuses: Statuses, job: disk.StatJob, salt: int
    ) -> Ints:
        failures = job.synchronize()
        if self._vetted:
            for place, row in enumerate(paths.tolist()):
                if vetted := self._vetted.get(row):
                    statuses[place] = disk.status_of(vetted.path, vetted.status, salt)
        if len(paths) == len(self):
            self._statuses = statuses
        else:
            if self._statuses is None:
                self._statuses = np.zeros((len(self), STATUS_WORDS), np.int64)
            self._statuses[paths] = statuses
        known, keys = self._paths.recall(statuses[:, :SIGNATURE_WORDS].copy())
        self.keys[slice(None) if len(known) == len(self) else paths[known]] = keys
        if not (failures or self._vetted):
            return rows
        return np.setdiff1d(rows, paths[self.note_failures(paths, statuses)])

    def stat_changed(self) -> Ints:
        """Takes out of `errors` the paths whose files changed between `stat` and their reads,
        and stats them again. Returns those that are to be read again."""
        if not self._changed:
            return NO_ROWS
        changed = self._changed.intersection(self.errors).difference(self._vetted)
        self._changed -= changed
        rows = sorted(row for row in changed if self._retries.get(row, 0) < _MOST_RETRIES)
        for row in rows:
            self._retries[row] = self._retries.get(row, 0) + 1
            del self.errors[row]
        self.keys[rows] = 0
        return self.stat(np.array(rows)) if rows else NO_ROWS

    def note_failures(self, rows: Ints, statuses: Statuses | None) -> Ints:
        """Adds the rows whose statuses have an error to `errors`, and returns their places."""
        places = NO_ROWS if statuses is None else statuses[:, ERROR].nonzero()[0]
        for place in places.tolist():
            assert statuses is not None
            self.errors[int(rows[place])] = self._error_of(rows[place], statuses[place, ERROR])
        return places

    def _error_of(self, row: int, number: int) -> SourceError:
        if number == disk.CHANGED:
            self._changed.add(int(row))
        name = self._vetted[row].name if row in self._vetted else self.sources[row]
        return unreadable(name, OSError(int(number), _REASONS.get(number) or os.strerror(number)))

    def files(self, rows: Ints) -> Files:
        """The files of `rows`. Paths must have been through `stat`."""
        parts: list[Part] = self._sources_at(rows)
        if self._statuses is None:
            return Files(parts, list(map(len, parts)), None, self._paths)
        statuses = self._statuses.take(rows, 0)
        if self._is_path is not True:
            buffers = (~self._is_path[rows]).nonzero()[0]  # type: ignore[index]
            statuses[buffers, SIZE] = [len(parts[place]) for place in buffers.tolist()]
        return Files(parts, statuses[:, SIZE].tolist(), statuses, self._paths)

    def name(self, rows: Ints, digests: Ints) -> Ints:
        """Gives rows the keys that go with their files' digests, and returns those."""
        self.remember(rows, keys := self.options.keys(digests))
        return keys

    def remember(self, rows: Ints, keys: Ints) -> None:
        """Gives rows their keys, also for later calls if they are paths."""
        self.keys[rows] = keys
        if self._statuses is not None:
            signatures = self._statuses.take(rows, 0)[:, :SIGNATURE_WORDS]
            settled = disk.are_settled(signatures, self._statted_at)
            settled &= signatures[:, 0] != 0  # a buffer has no signature
            if np.count_nonzero(settled) < len(keys):
                signatures, keys = signatures[settled], keys[settled]
            self._paths.remember(signatures, keys)

    def without_key(self, rows: Ints) -> Ints:
        return rows[~self.keys[rows].any(axis=1)]

    def hash_on_host(self, rows: Ints, largest: int | None = None) -> None:
        """Gives a key or an error to each row that has neither, but for files over `largest`."""
        rows = self.without_key(rows)
        if self.has_paths and len(rows):
            rows = self.stat(rows)
        while len(rows := self.without_key(rows)):
            self._hash(rows, largest)
            rows = self.stat_changed()

    def _hash(self, rows: Ints, largest: int | None) -> None:
        if largest is not None:
            rows = rows[np.array(self.files(rows).sizes) <= largest]
        files = self.files(rows)
        for places in split(files.sizes, *_HASHED_AT_ONCE):
            checkpoint()
            group = files.part(places)
            with ExitStack() as scope:
                digests = digests_of(group.in_memory(scope))
            failed = self.note_failures(rows[places], group.statuses)
            self.name(np.delete(rows[places], failed), np.delete(digests, failed, 0))

    def read(self, row: int) -> bytes:
        """One row's file. Raises a SourceError if it cannot be read, or has changed."""
        source, rows = self.sources[row], np.array([row])
        if isinstance(source, bytes | memoryview):
            return bytes(source)
        if (self._statuses is None or not self._statuses[row, 0]) and not len(self.stat(rows)):
            raise self.errors.pop(row)
        files = self.files(rows)
        data = files.bytes_of(0)
        if files.statuses is not None and (number := files.statuses[0, ERROR]):
            raise self._error_of(row, number)
        return data

    def check_key(self, row: int, key: Ints) -> None:
        """Raises a SourceError unless a path that was read again has the key that it had."""
        if (self.keys[row] != key).any():
            raise self._error_of(row, disk.CHANGED)
