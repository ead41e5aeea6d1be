"""Runs Python's signal handlers only where no lock is taken and no refcount is half changed.

Python runs a handler between any two instructions of the main thread, and no arrangement of try
and finally survives one that raises. Notebooks, and programs with timeouts, go on with the same
engine afterwards. So within `Deferred` each handler has a proxy, which only notes the signal.

Other threads run no handlers, and for them all of this does nothing.
"""

import _signal  # type: ignore[import-not-found]  # signal's wrappers cost ten times as much
import ctypes
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable
from itertools import compress
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any, TypeAlias

from warmpix.native import has_native

Handler: TypeAlias = Callable[[int, FrameType | None], object]

CHECK_SECONDS = 0.1  # how often a call that waits looks for signals

_ACTION_BYTES = 512  # more than any system's struct sigaction
_NUMBERS = tuple(_signal.valid_signals())
_STOPPING = _signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP
_STUCK_SECONDS = 1.0
_OUTSIDE, _DEFERRING, _INTERRUPTIBLE = range(3)

_mode, _main_thread = _OUTSIDE, threading.main_thread().ident
_proxies: dict[int, "_Proxy"] = {}
_pending: dict[int, tuple[Handler, float]] = {}  # with the time of arrival
_raised: list[BaseException] = []  # by handlers, and not yet passed on


class Interrupted(BaseException):
    """Unwinds a call in place of what a handler has raised, which the outermost `Deferred` raises.

    That may be of any class. A TimeoutError, say, would pass for a file's or a socket's failure.
    """


class _Proxy:
    __slots__ = ("handler",)

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _mode == _OUTSIDE:
            self.handler(number, frame)
            return
        now = time.monotonic()
        _, since = _pending.setdefault(number, (self.handler, now))
        if _mode == _INTERRUPTIBLE and not _raised:
            deliver()
        elif number in _STOPPING and now - since > _STUCK_SECONDS:
            del _pending[number]  # the call may be waiting for a GPU that will never answer
            self.handler(number, frame)


def _on_main_thread() -> bool:
    return threading.get_ident() == _main_thread


@has_native
def keeping_native_handler(number: int, install: Callable[[int, Any], Any], handler: Any) -> None:
    """Sets Python's handler alone. `install` also puts Python's C function in the place of any
    native handler, such as faulthandler's."""
    sigaction, action = ctypes.PyDLL(None).sigaction, ctypes.create_string_buffer(_ACTION_BYTES)
    sigaction(number, None, action)
    try:
        install(number, handler)
    finally:
        sigaction(number, action, None)


@has_native
def handled_signals(get_handler: Callable[[int], Any], numbers: tuple[int, ...]) -> list[int]:
    """Those of the signals whose handlers are Python's. Every call of an engine asks."""
    return list(compress(numbers, map(callable, map(get_handler, numbers))))


def _install_proxies() -> None:
    for number in handled_signals(_signal.getsignal, _NUMBERS):
        handler = _signal.getsignal(number)
        if type(handler) is _Proxy:
            _proxies[number] = handler
        elif callable(handler):
            _proxies[number] = proxy = _Proxy(handler)
            keeping_native_handler(number, _signal.signal, proxy)


def _restore() -> None:
    """Puts the handlers back, also if one of them raises meanwhile."""
    try:
        for number, proxy in _proxies.copy().items():
            if _signal.getsignal(number) is proxy:  # unless another has been set since
                keeping_native_handler(number, _signal.signal, proxy.handler)
        _proxies.clear()
    except BaseException:
        _restore()
        raise


def _run_next() -> None:
    number = next(iter(_pending))
    _pending.pop(number)[0](number, sys._getframe())


def _pass_on() -> None:
    """Raises what has been raised, and runs the handlers that are still due."""
    try:
        if _raised:
            raise _raised.pop(0)
        if _pending:
            _run_next()
    finally:
        if _raised or _pending:
            _pass_on()


def _leave() -> None:
    try:
        _restore()
    finally:
        if _raised or _pending:
            _pass_on()


def deliver() -> None:
    """Runs the handlers that are due. Raises Interrupted if one has raised."""
    global _mode
    if not (_pending or _raised) or _mode == _OUTSIDE or not _on_main_thread():
        return
    former, _mode = _mode, _DEFERRING
    while _pending and not _raised:
        try:
            try:
                _run_next()
            finally:
                _install_proxies()  # a handler may have set another
        except Interrupted:  # of a call that the handler made
            pass
        except BaseException as error:
            error.__suppress_context__ = True
            _raised.append(error)
    _mode = former
    if _raised:
        raise Interrupted


def is_delivering() -> bool:
    """Whether this is a handler that `deliver` runs, and so must not wait for the call's end."""
    return any(frame.f_code is deliver.__code__ for frame, _ in walk_stack(sys._getframe()))


class Deferred:
    """Within this scope, signal handlers run only in `deliver`, in `Interruptible` or at the end.

    The exception is a SIGINT, SIGTERM or SIGHUP that is sent again after waiting for a second.
    """

    __slots__ = ("_former",)

    def __enter__(self) -> None:
        global _mode
        if not _on_main_thread():
            self._former = None
            return
        self._former, _mode = _mode, _DEFERRING  # first: a finalizer's scope may come in between
        if self._former == _OUTSIDE:
            try:
                _install_proxies()
            except BaseException:
                _mode = _OUTSIDE
                _leave()
                raise

    def __exit__(self, *error: object) -> None:
        global _mode
        if self._former is None:
            return
        _mode = self._former
        if _mode == _OUTSIDE:
            try:
                _leave()
            except BaseException:  # a handler may have raised before it had begun
                _leave()
                raise
        elif _mode == _INTERRUPTIBLE and not _raised:
            deliver()


class Interruptible:
    """Within `Deferred`, a scope for a call that may block and that can be cut short anywhere.

    Handlers run at once, and if one raises, the scope ends with Interrupted.
    """

    __slots__ = ("_entered",)

    def __enter__(self) -> None:
        global _mode
        self._entered = _mode == _DEFERRING and _on_main_thread()
        if self._entered:
            _mode = _INTERRUPTIBLE
            deliver()

    def __exit__(self, *error: object) -> None:
        global _mode
        if self._entered and _mode == _INTERRUPTIBLE:  # it is not in a forked child
            _mode = _DEFERRING


def _is_handlers(frame: FrameType) -> bool:
    """Whether this is a signal handler's frame, which is given the frame that called it. Asking
    `getsignal` would not do: it may have set another handler before it raised."""
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    arguments = [*map(values.get, names), *(more if isinstance(more, tuple) else ())]
    return frame.f_back is not None and any(one is frame.f_back for one in arguments)


def is_from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised `error`. For code outside `Deferred` that catches errors."""
    below = error.__traceback__ and error.__traceback__.tb_next  # the frame that caught it
    return any(_is_handlers(frame) for frame, _ in walk_tb(below))


def keep(error: BaseException) -> None:
    """Keeps a handler's exception for `raise_kept`, or else for the end of the next scope."""
    if not isinstance(error, Interrupted):
        _raised.append(error)


def raise_kept() -> None:
    """Raises what was kept, if this is a place for that."""
    if _mode == _OUTSIDE:
        _pass_on()
    elif _mode == _INTERRUPTIBLE:
        deliver()


def _leave_parents_scope() -> None:
    global _mode, _main_thread
    _mode, _main_thread = _OUTSIDE, threading.get_ident()
    _pending.clear()
    _raised.clear()
    _restore()


os.register_at_fork(after_in_child=_leave_parents_scope)
