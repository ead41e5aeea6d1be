"""What calls report about an image."""

from collections.abc import Iterable
from typing import NamedTuple

from warmpix.errors import WarmpixError
from warmpix.sources.keys import Key


class Result(NamedTuple):
    """The outcome for one source. On failure, `error` is set and `shape` and `decoder` are None."""

    key: Key | None
    shape: tuple[int, int, int] | None
    cached: bool  # it was a hit: nothing was decoded for this source
    decoder: str | None
    stored: bool  # it was in the cache when the result was made
    error: WarmpixError | None = None

    @classmethod
    def failure(cls, key: Key | None, error: WarmpixError) -> "Result":
        return cls(key, None, False, None, False, error)


class EntryInfo(NamedTuple):
    key: Key
    shape: tuple[int, int, int]
    decoder: str
    reads: int  # hits since it was stored
    pinned: bool


class Encoded(list[bytes]):
    """The files that `encode` makes: one for each source that was not skipped, in order."""

    def __init__(self, files: Iterable[bytes] = (), results: Iterable[Result] = ()) -> None:
        super().__init__(files)
        self.results = list(results)  # for every source, what `add` would report

    @property
    def indices(self) -> list[int]:
        """For each file, the place of its source."""
        return [index for index, result in enumerate(self.results) if not result.error]

    @property
    def errors(self) -> dict[int, WarmpixError]:
        """Why sources were skipped, by their places."""
        return {index: result.error for index, result in enumerate(self.results) if result.error}
