"""What the cache knows about one image."""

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

    def __init__(self, key: str, shape: tuple[int, int, int], decoder: str) -> None:
        self.key = key
        self.shape = shape
        self.nbytes = shape[0] * shape[1] * shape[2]
        self.size = (self.nbytes + ALIGNMENT - 1) & -ALIGNMENT
        self.decoder = decoder
        self.address = 0
        self.overflow: Scratch | None = None  # its own memory, when the blob could not take it
        self.holds = 1  # the writer's
        self.resident = False  # found under its key
        self.listed = False  # known to the policy
        self.pinned = False  # a pin is one of the holds
        self.reads = 0
        self.ready: Fence | None = None  # None once the write is known to have landed
        self.users = NO_FENCES
