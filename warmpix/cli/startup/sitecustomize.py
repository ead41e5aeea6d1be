"""Calls `warmpix.torch.install()` just before this Python makes its first DataLoader iterator.

Every Python under `warmpix run` imports this as it starts, whatever its version and packages. So it
imports nothing of note before then: a program may still set variables that torch or NumPy reads.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


def _install() -> None:
    import importlib.util
    import warnings

    try:
        if "warmpix" not in sys.modules:  # the one that started this, wherever the program is
            path = os.path.join(_PACKAGE, "__init__.py")
            spec: Any = importlib.util.spec_from_file_location("warmpix", path)
            sys.modules["warmpix"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["warmpix"])
        from warmpix.torch import install
    except Exception as error:
        warnings.warn(f"warmpix cannot run in {sys.executable}: {error!r}", stacklevel=1)
    else:
        install()


def _wait_for_an_iterator(module: Any) -> None:
    base = getattr(module, "_BaseDataLoaderIter", None) or module.DataLoader
    initialize, is_done = base.__init__, False

    def first(*given: Any, **named: Any) -> None:
        nonlocal is_done
        if is_done:
            return initialize(*given, **named)  # type: ignore[no-any-return]
        _install()
        is_done = True
        return base.__init__(*given, **named)  # type: ignore[no-any-return]

    base.__init__ = first


class _Finder:
    """Notices the import of torch's DataLoader."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch.utils.data.dataloader":
            return None
        import importlib.util

        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            del spec.loader.exec_module
            execute(module)
            _wait_for_an_iterator(module)

        spec.loader.exec_module = exec_module
        return spec


def _give_way() -> None:
    """Leaves `sys.path`, and runs the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _give_way()
