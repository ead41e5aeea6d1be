"""Shares scratch out among the slow decodes that run beside a group's rounds."""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from warmpix.core.semaphore import WeightedSemaphore

Context = TypeVar("Context")

FULL_DECODES = 4  # fill the budget, unless one is a single larger file
_SMALLEST_DECODES = 16  # fill it, however small; each has a stream, and a thread that waits


class DecodeBudget(Generic[Context]):
    """Keeps a codec's slow decodes within `budget` bytes of scratch, and lends them contexts."""

    def __init__(self, budget: int, new_context: Callable[[], Context]) -> None:
        self.share = budget // FULL_DECODES  # the most for one decode of several files
        self._least, self._new_context = budget // _SMALLEST_DECODES, new_context
        self._idle: list[Context] = []
        self._room = WeightedSemaphore(budget)

    def take(self, size: int, timeout: float) -> Context | None:
        """Waits for room in the budget: the same for any size, so large ones are not starved."""
        size = max(size, self._least)
        if not self._room.acquire(size, timeout, room=self.share):
            return None
        try:
            with suppress(IndexError):
                return self._idle.pop()
            return self._new_context()
        except BaseException:
            self._room.release(size)
            raise

    def give_back(self, size: int, context: Context) -> None:
        self._idle.append(context)
        self._room.release(max(size, self._least))

    def close(self) -> None:
        self._idle.clear()
