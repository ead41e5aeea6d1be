"""What became of each of a call's sources, kept as arrays until someone asks for Results."""

import numpy as np
from numpy.typing import NDArray

from warmpix.api.results import Result
from warmpix.cache.cache import CLAIMED, Cache
from warmpix.cache.columns import DECODER, DECODERS, LAYOUT_WORDS
from warmpix.core.images import shape_of
from warmpix.device.base import Ints
from warmpix.errors import SourceError, WarmpixError, without_traceback
from warmpix.native import has_native
from warmpix.sources.keys import Key, keys_of


@has_native
def make_results(
    result: type[Result],
    key: type[Key],
    decoders: tuple[str, ...],
    keys: Ints,
    layouts: Ints,
    cached: NDArray[np.bool_],
    stored: NDArray[np.bool_],
) -> list[Result]:
    rows = zip(keys_of(keys), layouts.tolist(), cached.tolist(), stored.tolist(), strict=True)
    return [
        result(key(name), shape_of(layout), hit, decoders[layout[DECODER]], kept)
        for name, layout, hit, kept in rows
    ]


def results_of(cache: Cache, keys: Ints, layouts: Ints, statuses: Ints | int) -> list[Result]:
    """Makes a Result for each key. `stored` is as of now."""
    cached = np.empty(len(keys), bool)
    cached[:] = statuses != CLAIMED
    return make_results(Result, Key, DECODERS, keys, layouts, cached, cache.contains(keys))


class Outcomes:
    def __init__(self, cache: Cache, keys: Ints) -> None:
        self._cache, self.keys = cache, keys
        self.failures: dict[int, Result] = {}
        self._successes: list[tuple[Ints, Ints, Ints | int]] = []

    def succeed(self, rows: Ints, layouts: Ints, statuses: Ints | int) -> None:
        self._successes.append((rows, layouts, statuses))

    def fail(self, row: int, error: BaseException, has_key: bool = True) -> None:
        """Records a source's failure, replacing any earlier success."""
        if not isinstance(error, WarmpixError):
            cause, error = error, WarmpixError(f"internal error: {error!r}")
            error.__cause__ = cause
        key = keys_of(self.keys[row : row + 1])[0] if has_key else None
        self.failures[row] = Result.failure(key, error)

    def check(self, skip: bool, name_index: bool = True) -> None:
        """Raises any error that is no source's fault, and unless `skip` the first bad source's."""
        if not self.failures:
            return
        errors = {row: failure.error for row, failure in self.failures.items() if failure.error}
        for error in errors.values():
            if not isinstance(error, SourceError):
                raise without_traceback(error) from error.__cause__
        first = errors[min(errors)]
        if not skip and isinstance(first, SourceError):
            raise first.at(min(errors)) if name_index else without_traceback(first)

    def decoded_by(self, decoder: str) -> bool:
        """Whether that decoder made any of the images, in this call or before they were cached."""
        code = DECODERS.index(decoder)
        return any(code in layouts[:, DECODER].tolist() for _, layouts, _ in self._successes)

    def results(self, part: slice = slice(None)) -> list[Result]:
        count = len(self.keys)
        if len(self._successes) == 1 and len(self._successes[0][0]) == count:
            _, layouts, statuses = self._successes[0]
        else:
            layouts, statuses = np.zeros((count, LAYOUT_WORDS), np.int64), np.zeros(count, np.int64)
            for rows, *theirs in self._successes:
                layouts[rows], statuses[rows] = theirs
        results = results_of(self._cache, self.keys, layouts, statuses)
        for row, failure in self.failures.items():
            results[row] = failure
        return results[part]
