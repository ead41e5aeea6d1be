"""Tells a caller when its next call would no longer be in the way of this one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[], None] | None] = ContextVar("idle_listener", default=None)


@contextmanager
def when_idle(listener: Callable[[], None]) -> Iterator[None]:
    """Calls in this scope run `listener` once all that is left is to wait for progressive files,
    Pillow or a server, or to draw random steps."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def note_idle() -> None:
    if (listener := _listener.get()) is not None:
        listener()
