"""A sharing session's memory for files, as its client's threads take turns with it."""

import os
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from warmpix.api.wire import INBOXES
from warmpix.device.base import Bytes
from warmpix.device.memory_files import mapped

_GROWTH = 1.25


class Inboxes:
    """`ask` gives the descriptor of a new inbox for a number and a size, or None."""

    def __init__(self) -> None:
        self._idle = [(number, np.empty(0, np.uint8)) for number in reversed(range(INBOXES))]

    def take(
        self, ask: Callable[[int, int], int | None], scope: ExitStack, size: int
    ) -> tuple[int, Bytes] | None:
        """A number and its memory, until `scope` ends. None if there is none to be had."""
        try:
            number, inbox = self._idle.pop()
        except IndexError:
            return None
        scope.callback(lambda: self._idle.append((number, inbox)))
        for wanted in (int(size * _GROWTH), size):
            if inbox.size < size:
                inbox = np.empty(0, np.uint8)  # asking drops the server's
                if (descriptor := ask(number, wanted)) is not None:
                    scope.callback(os.close, descriptor)
                    inbox = mapped(descriptor)
        return (number, inbox) if inbox.size >= size else None
