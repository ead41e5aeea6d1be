"""Random numbers that depend on an item's seed alone, whatever batch or chunk it is in."""

import operator
import secrets
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmpix.errors import InvalidArgumentError
from warmpix.native import has_native

Words: TypeAlias = NDArray[np.uint64]
Seeds: TypeAlias = Sequence[int] | NDArray[Any] | None


@has_native
def fill_words(words: Words, seeds: Words, skipped: int) -> None:
    numbers = np.arange(skipped + 1, skipped + len(words) + 1, dtype=np.uint64)
    x = numbers[:, None] * np.uint64(0x9E3779B97F4A7C15) + seeds
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    words[:] = x ^ x >> np.uint64(31)


def words_from(seeds: Words, count: int, skipped: int = 0) -> Words:
    """`count` outputs of SplitMix64 after the `skipped` ones, with a column for each seed."""
    words = np.empty((count, len(seeds)), np.uint64)
    fill_words(words, np.ascontiguousarray(seeds, np.uint64), skipped)
    return words


def uniform(seeds: Words, count: int) -> NDArray[np.float64]:
    """As `words_from`, but numbers in [0, 1)."""
    return np.asarray((words_from(seeds, count) >> np.uint64(11)).view(np.int64) * 2.0**-53, float)


def check_seeds(given: Any, count: int) -> Words:
    """Checks a call's seeds. With none given, draws new ones."""
    if given is None:
        return np.frombuffer(secrets.token_bytes(8 * count), np.uint64)
    if isinstance(given, np.ndarray) and given.dtype.kind in "iu" and given.ndim == 1:
        seeds = given.astype(np.uint64)
    else:
        try:
            listed = given.tolist() if hasattr(given, "tolist") else given
            seeds = np.array([operator.index(seed) % (1 << 64) for seed in listed], np.uint64)
        except TypeError:
            raise InvalidArgumentError(
                f"seeds takes a whole number for each source, not {given!r:.80}"
            ) from None
    if len(seeds) != count:
        raise InvalidArgumentError(f"seeds has {len(seeds)} entries for {count} sources")
    return seeds


def seeds_of_views(given: Seeds, count: int, views: int) -> Words:
    """A row of seeds for each view: those given, or else made from one for each source."""
    if isinstance(given, np.ndarray) and given.ndim == 2 and len(given) == views:
        return np.array([check_seeds(row, count) for row in given])
    return words_from(check_seeds(given, count), views)
