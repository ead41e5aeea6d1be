"""A chunk's images as a service wants them: described, leased, or copied to the host."""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from warmpix.api.admit import Admit, admit_all
from warmpix.api.keys import Key
from warmpix.api.results import Result
from warmpix.api.tensors import Lease
from warmpix.cache.columns import ADDRESS, HEIGHT, WIDTH
from warmpix.device.base import aligned
from warmpix.engine.copies import lease_of
from warmpix.engine.outcomes import results_of
from warmpix.engine.resolve import Chunk, Resolution
from warmpix.engine.runtime import Runtime
from warmpix.errors import WarmpixError, detached

HEADROOM = 128  # bytes before downloaded pixels, for a header


class Payload(enum.Enum):
    NOTHING = enum.auto()
    LEASE = enum.auto()
    # In host memory, after HEADROOM. Many images share one wait for the device, which would
    # otherwise cost each a change of thread. A large one comes as a lease, not to hold them up.
    PIXELS = enum.auto()


class Want(NamedTuple):
    payload: Payload
    admit: Admit = admit_all


Outcome: TypeAlias = tuple[Result, Lease | memoryview | None]
Report: TypeAlias = Callable[[dict[int, Outcome]], None]  # by the sources' places


def answers_of(
    runtime: Runtime, resolution: Resolution, chunk: Chunk | None, wants: list[Want]
) -> dict[int, Outcome]:
    """By row: the chunk's, and the failures since the last call. Blocks until pixels are copied."""
    failures = resolution.outcomes.failures
    outcomes: dict[int, Outcome] = {row: (failures.pop(row), None) for row in list(failures)}
    if chunk is None:
        return outcomes
    cache, stream, rows = runtime.cache, runtime.answer_stream, chunk.rows.tolist()
    keys = resolution.outcomes.keys.take(chunk.rows, 0)
    results = results_of(cache, keys, chunk.layouts, chunk.statuses)
    downloads: dict[int, tuple[int, int]] = {}  # by place in the chunk
    for at, layout in enumerate(chunk.layouts.tolist()):
        row, result, size = rows[at], results[at], 3 * layout[HEIGHT] * layout[WIDTH]
        payload, admit = wants[row]
        outcomes[row] = result, None
        if payload is Payload.NOTHING:
            continue
        try:
            admit(size)
        except WarmpixError as error:
            outcomes[row] = Result.failure(result.key, detached(error)), None
            continue
        if (
            payload is Payload.PIXELS
            and HEADROOM + aligned(size) <= runtime.transfers.largest_piece
        ):
            downloads[at] = layout[ADDRESS], size
        else:
            slot, key = chunk.slots[at : at + 1], Key(result.key)
            home = runtime.device.stream(None)
            cache.share(slot)
            outcomes[row] = result, lease_of(runtime, slot, key, result.cached, home)
    if downloads:
        wanted = chunk.slots[np.array(list(downloads))]
        cache.order_reads(wanted, stream)  # guard: download-after-ready
        copies = runtime.transfers.download_many(list(downloads.values()), HEADROOM, stream)
        for at, pixels in zip(downloads, copies, strict=True):
            outcomes[rows[at]] = results[at], pixels
    chunk.release()  # with no fence: the copies are done
    return outcomes
