"""Standard streams that are closed or full, or that nobody reads any more."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from warmpix.core.processes import fill_standard_descriptors
from warmpix.errors import WarmpixError


def _discard(stream: TextIO) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def output(text: str | bytes) -> None:
    """Writes a command's results to standard output, at once. Raises if they are lost."""
    try:
        if isinstance(text, bytes):
            sys.stdout.buffer.write(text)
        else:
            sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout)
        raise WarmpixError(f"cannot write to standard output: {error.strerror}") from None


def remark(message: str) -> None:
    """Prints a message on standard error, if that can be done."""
    with suppress(OSError):
        print(message, file=sys.stderr)


@contextmanager
def forgiving_streams() -> Iterator[None]:
    """Puts /dev/null in the place of closed streams, and drops messages that could not be written.

    Python would try those again at exit, and turn a success into status 120.
    """
    fill_standard_descriptors()
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="backslashreplace"))  # noqa: SIM115
    try:
        yield
    finally:
        try:
            sys.stderr.flush()
        except OSError:
            _discard(sys.stderr)
