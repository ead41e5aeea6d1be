"""What the cache knows about one image."""

from collections.abc import Sequence

from warmpix.device import Fence, Fences, Scratch
from warmpix.device.base import ALIGNMENT

NO_FENCES: Fences = {}


class Entry:
    """Its memory is not reused while `holds` is above zero, nor before `users` are done."""

    __slots__ = (
        "address",
        "decoder",
        "holds",
        "key",
        "listed",
        "nbytes",
        "overflow",
        "pinned",
        "reads",
        "ready",
        "resident",
        "shape",
        "size",
        "users",
    )

    key: str
    shape: tuple[int, int, int]
    nbytes: int
    size: int  # aligned
    decoder: str
    address: int
    overflow: Scratch | None  # its own memory, when the blob could not take it
    holds: int
    resident: bool  # found under its key
    listed: bool  # known to the policy
    pinned: bool  # a pin is one of the holds
    reads: int
    ready: Fence | None  # None once the write is known to have landed
    users: Fences


def new_entries(
    keys: Sequence[str], shapes: Sequence[tuple[int, int, int]], decoder: str
) -> list[Entry]:
    """Each with its writer's hold, and no memory yet. Quicker than an `__init__` for each."""
    entries = []
    for key, shape in zip(keys, shapes, strict=True):
        entry = Entry()
        height, width, channels = entry.shape = shape
        entry.nbytes = nbytes = height * width * channels
        entry.size = (nbytes + ALIGNMENT - 1) & -ALIGNMENT
        entry.key, entry.decoder = key, decoder
        entry.holds, entry.users = 1, NO_FENCES
        entry.address = entry.reads = 0
        entry.overflow = entry.ready = None
        entry.resident = entry.listed = entry.pinned = False
        entries.append(entry)
    return entries
