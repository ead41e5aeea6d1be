"""The scope in which a thread records, and the functions that are replaced meanwhile.

A replacement is seen by all threads, so it passes the calls of any other straight on.
"""

import functools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FrameType
from typing import Any

from torch.jit._builtins import _find_builtin, _register_builtin

# No report names a line of these.
_LIBRARIES = ("warmpix", "PIL", "torch", "numpy", "contextlib", "functools")
_LOADERS = ("torch.utils.data._utils.fetch", "warmpix.torch.")


@dataclass
class Counts:
    """Files that a program has loaded, and why some were decoded on the host."""

    images: int = 0
    reasons: Counter[str] = field(default_factory=Counter)

    @property
    def on_host(self) -> int:
        return self.reasons.total()

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.images + other.images, self.reasons + other.reasons)

    def as_dict(self) -> dict[str, Any]:
        reasons = dict(self.reasons.most_common())
        return {"images": self.images, "on_host": self.on_host, "reasons": reasons}


class Session:
    """What a loader's scopes in one process share."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.has_images = False  # until then, nothing that might be no picture is made lazy
        self.refusal = ""  # why images are only counted, and not made lazy

    def note_host_decode(self) -> None:
        self.counts.reasons[_reason(thread.cause)] += 1


class _Thread(threading.local):
    session: Session | None = None  # while it records
    cause = ""  # of the work that it is doing on the host
    scopes = 0  # that it has left, without those within others

    def __init__(self) -> None:
        self.outer: list[Session | None] = []
        self.lazy_images: list[weakref.ref[Any]] = []  # of the open scope


thread = _Thread()


@contextmanager
def on_host(cause: str = "") -> Iterator[None]:
    """Pauses recording, for work on real pixels. Without a `cause`, Pillow's call is named."""
    before = thread.session, thread.cause
    thread.session, thread.cause = None, thread.cause or cause
    try:
        with _patches.lock:  # a lazy image may have been given to several threads
            yield
    finally:
        thread.session, thread.cause = before


def _frames() -> Iterator[tuple[str, FrameType]]:
    """Lists the calls that lead here from the loader, the latest first, with their modules."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(_LOADERS):
        yield module, frame
        frame = frame.f_back


def _reason(cause: str) -> str:
    """Names the program's line that needs pixels, or else torchvision's, and what it calls."""
    pillows, step, line = "", "", None
    for module, frame in _frames():
        package, _, name = module.partition(".")
        if package == "PIL":
            pillows = name if name == "ImageDraw" else f"{name}.{frame.f_code.co_name}"
        elif package == "torchvision":
            line = line or frame
            if not step and name.startswith("transforms") and "self" in frame.f_locals:
                step = f" in {type(frame.f_locals['self']).__name__}"
        elif package not in _LIBRARIES:
            line = frame
            break
    place = f"{os.path.basename(line.f_code.co_filename)}:{line.f_lineno} " if line else ""
    return f"{place}{cause or pillows or 'the batch'}{step}"


class _Patches:
    """Keeps the replacements in place while any thread records."""

    def __init__(self) -> None:
        self.wanted: list[tuple[Any, Any, Callable[[Any], Any]]] = []
        self._made: list[tuple[Any, Any, Any, Any]] = []
        self._scopes, self.lock = 0, threading.RLock()
        os.register_at_fork(after_in_child=self._forget_other_threads)

    def _forget_other_threads(self) -> None:
        """A fork may catch one of them with only some of the replacements made."""
        self._scopes, self.lock = len(thread.outer) + 1, threading.RLock()
        self.remove_scope()

    def add_scope(self) -> None:
        with self.lock:
            self._scopes += 1
            if self._scopes == 1:
                for owner, name, make in self.wanted:
                    owner = _named(owner) if isinstance(owner, str) else owner
                    if real := _member(owner, name):
                        self._made.append((owner, name, real, replacement := make(real)))
                        _set_member(owner, name, replacement)

    def remove_scope(self) -> None:
        with self.lock:
            self._scopes -= 1
            while self._made and not self._scopes:
                owner, name, real, replacement = self._made.pop()
                if _member(owner, name) is replacement:
                    _set_member(owner, name, real)


def _named(path: str) -> Any:
    name, _, kind = path.partition(":")
    module: Any = sys.modules.get(name, {})
    return _member(module, kind) or {} if kind else module


def _member(owner: Any, name: Any) -> Any:
    return (owner if isinstance(owner, dict) else vars(owner)).get(name)


def _set_member(owner: Any, name: Any, value: Any) -> None:
    owner.__setitem__(name, value) if isinstance(owner, dict) else setattr(owner, name, value)


_patches = _Patches()


def enter(session: Session) -> None:
    thread.outer.append(thread.session)
    _patches.add_scope()
    thread.session = session


def leave() -> bool:
    """Tells whether this thread has stopped recording."""
    thread.session = thread.outer.pop()
    thread.scopes += not thread.outer
    _patches.remove_scope()
    return thread.session is None


def replace(owner: Any, name: Any, make: Callable[[Any], Any]) -> None:
    """Has `make(real)` stand for a member of a module, class or dict within scopes.

    A module's name, or `module:Class`, is left alone unless the program has imported it.
    """
    _patches.wanted.append((owner, name, functools.lru_cache(1)(make)))


class _Builtin:
    """Replaces a C function, and equals it. Numba and torch look such functions up in tables,
    which they may read, or fill for good, during a scope."""

    def __init__(self, real: Any, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real)
        self._real, self._function = real, function
        if op := _find_builtin(real):  # TorchScript goes by identity
            _register_builtin(self, op)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.session is None:
            return self._real(*args, **kwargs)
        return self._function(self._real, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)

    def __reduce__(self) -> Any:
        return self._real.__reduce__()


def replaces(owner: Any, *names: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Has a function stand for others on a thread that records. It is given the real one first."""

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        def make(real: Any) -> Any:
            if isinstance(real, BuiltinFunctionType):
                return _Builtin(real, function)

            @functools.wraps(real)
            def replacement(*args: Any, **kwargs: Any) -> Any:
                if thread.session is None:
                    return real(*args, **kwargs)
                return function(real, *args, **kwargs)

            vars(replacement)["__prepare_scriptable__"] = lambda: real
            return replacement

        for name in names:
            replace(owner, name, make)
        return function

    return declare


def caller() -> FrameType:
    """Finds the frame that called a replaced function, from the function that stands for it."""
    return sys._getframe(3)
