"""Tells a caller when the host's share of its call is done, so that it can start the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[], None] | None] = ContextVar("idle_listener", default=None)


@contextmanager
def when_idle(listener: Callable[[], None]) -> Iterator[None]:
    """Calls in this scope run `listener` before they wait for progressive files or Pillow."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def note_idle() -> None:
    if (listener := _listener.get()) is not None:
        listener()
