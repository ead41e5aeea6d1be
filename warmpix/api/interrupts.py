"""Stops calls only at points where no lock is taken and no hold is half made.

Python raises KeyboardInterrupt between any two instructions, and no arrangement of try and
finally survives that. Notebooks and debuggers go on with the same engine afterwards.
"""

import _signal  # type: ignore[import-not-found]  # signal's wrappers cost ten times as much
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from warmpix.device.native import leaf
from warmpix.errors import ClosedError

_ACTION_BYTES = 512  # more than any system's struct sigaction
_given_up: ContextVar[Callable[[], bool] | None] = ContextVar("given_up", default=None)
_STOPPING = _signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP  # whose handlers commonly raise
_former: dict[int, Any] = {}  # the handlers that are being stood in for
_pending: list[int] = []


def _note(number: int, frame: FrameType | None) -> None:
    if number in _pending:  # sent again: the call may be waiting for a GPU that will never answer
        _former[number](number, frame)
    else:
        _pending.append(number)


def _deliver() -> None:
    while _pending:
        number = _pending.pop(0)
        _former[number](number, None)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def checkpoint() -> None:
    """Delivers signals that are being held back, and raises if this thread's work is given up."""
    if _pending and _on_main_thread():
        _deliver()
    if (given_up := _given_up.get()) is not None and given_up():
        raise ClosedError("the call was given up")


@contextmanager
def stopping_when(given_up: Callable[[], bool]) -> Iterator[None]:
    """Calls in this scope raise ClosedError soon after `given_up` has become true."""
    token = _given_up.set(given_up)
    try:
        yield
    finally:
        _given_up.reset(token)


@leaf
def keeping_native_handler(number: int, install: Callable[[int, Any], Any], handler: Any) -> None:
    """Sets Python's handler alone. `install` also puts Python's C function in the place of any
    native handler, such as faulthandler's."""
    sigaction, action = ctypes.PyDLL(None).sigaction, ctypes.create_string_buffer(_ACTION_BYTES)
    sigaction(number, None, action)
    install(number, handler)
    sigaction(number, action, None)


class Deferred:
    """Within this scope, a first Ctrl-C takes effect only at a `checkpoint` or at the end.

    So does a Python handler of SIGTERM or SIGHUP.
    """

    __slots__ = ("_numbers",)

    def __enter__(self) -> None:
        self._numbers = []
        for number in _STOPPING:
            handler = _signal.getsignal(number)
            if callable(handler):
                if handler is _note or not _on_main_thread():
                    return
                _former[number] = handler
                keeping_native_handler(number, _signal.signal, _note)
                self._numbers.append(number)

    def __exit__(self, *error: object) -> None:
        for number in reversed(self._numbers):
            if _signal.getsignal(number) is _note:  # unless a handler has set another meanwhile
                keeping_native_handler(number, _signal.signal, _former[number])
        if _pending and self._numbers:
            _deliver()


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the scope as Ctrl-C does, and then exit with the shell's status."""
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not received:  # a second must not cut the clean-up short
            received.append(number)
            signal.raise_signal(signal.SIGINT)

    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    former = {number: signal.signal(number, interrupt) for number in numbers}
    # A background job ignores it.
    former[signal.SIGINT] = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        if received:
            raise SystemExit(128 + received[0]) from None
        raise
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
