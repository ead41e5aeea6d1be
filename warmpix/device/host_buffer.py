"""A reusable block of host memory that follows the sizes asked of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from warmpix.device.base import Bytes, address_of


@dataclass(frozen=True)
class Sizing:
    """Taken from the settings, which validate it."""

    growth_factor: float
    shrink_threshold: float


def _pageable(size: int) -> Bytes:
    return np.empty(size, np.uint8)


class HostBuffer:
    """Grows by at least the growth factor, so that creeping sizes seldom reallocate.

    A pageable buffer shrinks when asked for less than the threshold times its capacity. A pinned
    one, made with `pin`, never does: pinning is slow, and unpinning synchronises the device.
    """

    def __init__(
        self, sizing: Sizing, pin: Callable[[int], Bytes] | None = None, limit: float = math.inf
    ) -> None:
        self._sizing = sizing
        self._pin = pin
        self._limit = limit  # growth beyond what is asked for stops here
        self._memory = _pageable(0)
        self.address = 0

    @property
    def capacity(self) -> int:
        return self._memory.size

    def resize(self, size: int) -> Bytes:
        """The first `size` bytes. Their contents are undefined."""
        capacity = self._memory.size
        if size > capacity:
            capacity = max(size, int(min(capacity * self._sizing.growth_factor, self._limit)))
        elif self._pin is None and size < capacity * self._sizing.shrink_threshold:
            capacity = size
        if capacity != self._memory.size:
            self._memory = (self._pin or _pageable)(capacity)
            self.address = address_of(self._memory)
        return self._memory[:size]
