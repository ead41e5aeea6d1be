"""The store's arguments and answers as they cross a channel.

Plain tuples and strings pickle ten times as fast as objects, and the engine's process handles every
request.
"""

import functools
import logging
import pickle
import traceback
from collections.abc import Sequence
from typing import Any

from warmpix.api.results import Result
from warmpix.api.store import Answer, HostArray, Want
from warmpix.device.dtypes import name_of
from warmpix.errors import WarmpixError, as_resource_error, without_traceback
from warmpix.service.parse_cache import ParseCache
from warmpix.service.workers.arena import Arena, SegmentSlice
from warmpix.sources.keys import Key, Options
from warmpix.sources.kinds import Source

log = logging.getLogger("warmpix")

_unpacked = ParseCache[tuple[Options, Want]]()


def pack_sources(sources: Sequence[Source], arena: Arena) -> tuple[list[Any], SegmentSlice | None]:
    """Copies the files into one slice, and leaves their sizes in their places."""
    files = [source for source in sources if isinstance(source, bytes)]
    shared, end = arena.take(max(sum(map(len, files)), 1)) if files else None, 0
    for file in files:
        assert shared is not None
        shared.memory[end : (end := end + len(file))] = file
    return [
        len(s) if isinstance(s, bytes) else str(s) if isinstance(s, Key) else s for s in sources
    ], shared


def unpack_sources(packed: list[Any], memory: memoryview) -> list[Source]:
    end = 0
    return [
        memory[end : (end := end + s)] if type(s) is int else Key(s) if type(s) is str else s
        for s in packed
    ]


@functools.lru_cache(256)
def _pack_plain_steps(options: Options, want: Want) -> bytes:
    return pickle.dumps((options, want))


def pack_steps(options: Options, want: Want) -> bytes:
    """Pickles options and a Want, through a cache unless its transform has random steps."""
    if want.transform and want.transform.augment:
        return pickle.dumps((options, want))
    return _pack_plain_steps(options, want)


def unpack_steps(packed: bytes) -> tuple[Options, Want]:
    """Undoes `pack_steps`. Equal transforms from all workers become one object, unless large."""
    return _unpacked.get(packed, len(packed), lambda: pickle.loads(packed))


def pack_results(results: list[Result]) -> list[tuple[Any, ...]]:
    return [(result.key and str(result.key), *result[1:]) for result in results]


def unpack_results(packed: list[tuple[Any, ...]]) -> list[Result]:
    return [Result(key and Key(key), *rest) for key, *rest in packed]


def pack_answer(answer: Answer) -> tuple[Any, ...]:
    """Leaves only the shape and type of an array on the host, whose memory is lent."""
    results, array, table = answer
    described = (array.shape, name_of(array.dtype)) if isinstance(array, HostArray) else array
    return pack_results(results), described, table


def pack_error(error: Exception) -> Exception:
    """Readies an error for a pickle, which loses the cause and traceback that a bug's log needs."""
    error = as_resource_error(error) or error
    if isinstance(error, WarmpixError):
        if error.__cause__ is not None and error.status >= 500:
            log.error("the cause of %r", str(error), exc_info=error.__cause__)
        return without_traceback(error)
    return RuntimeError("in the engine's process:\n" + "".join(traceback.format_exception(error)))
