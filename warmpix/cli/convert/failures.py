"""What could not be converted: on standard error, and in the file of `--failures`."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from tqdm import tqdm

from warmpix.core.drafts import Draft, make_folder_of
from warmpix.errors import InvalidArgumentError, WarmpixError


class Failure(NamedTuple):
    source: str  # a file, a folder or a shard
    member: str | None
    code: str
    detail: str

    @classmethod
    def of(cls, source: str, error: WarmpixError, member: str | None = None) -> "Failure":
        return cls(source, member, error.code, str(error))

    @classmethod
    def of_writing(cls, source: str, target: str, reason: OSError | str) -> "Failure":
        words = getattr(reason, "strerror", None) or reason
        return cls(source, None, "not_written", f"cannot write {target!r}: {words}")

    @property
    def line(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"

    def __str__(self) -> str:
        if self.detail.startswith(repr(self.source)):
            return self.detail
        member = "" if self.member is None else f", member {self.member!r}"
        return f"{self.source!r}{member}: {self.detail}"


def _read(path: str) -> Iterator[Failure]:
    """Reads an earlier run's list. Raises for any other file, which must not be overwritten."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(1 << 20), ""), 1):
            try:
                failure = Failure(**json.loads(line))
                os.fspath(failure.source)
            except (ValueError, TypeError):
                is_cut = not line.endswith("\n") and '{"source"'.startswith(line[:9])
                if line.isspace() or is_cut:
                    continue
                raise InvalidArgumentError(
                    f"--failures would overwrite {path!r}, whose line {number} is not from a list "
                    "of failures; remove that file, or name another"
                ) from None
            yield failure


class FailureLog:
    """Reports failures from any thread. The file gets a JSON object a line, without delay."""

    def __init__(self, path: str | None, still_holds: Callable[[Failure], bool]) -> None:
        """Starts the file anew, with those of its failures that still hold."""
        self.count = self.earlier = 0
        self._path, self._lock = path, threading.Lock()
        self._file: BinaryIO | None = None
        if path is None:
            return
        with self._translating():
            make_folder_of(path)
            is_stream = path in ("/dev/stdout", "/dev/stderr") or not os.path.isfile(path)
            if not is_stream and os.path.getsize(path):
                kept = list(filter(still_holds, _read(path)))
                with Draft(os.path.realpath(path)) as draft:
                    draft.file.writelines(failure.line for failure in kept)
                    draft.publish()
                self.earlier = len(kept)
            self._file = open(path, "ab")  # noqa: SIM115

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WarmpixError(f"cannot write {self._path!r}: {error.strerror}") from None

    def add(self, failures: Sequence[Failure]) -> None:
        if not failures:
            return
        with self._lock:
            self.count += len(failures)
            with suppress(OSError):
                tqdm.write("\n".join(f"failed: {failure}" for failure in failures), sys.stderr)
            if self._file:
                with self._translating():
                    self._file.write(b"".join(failure.line for failure in failures))
                    self._file.flush()

    def close(self) -> None:
        if self._file:
            with self._translating():
                self._file.close()
