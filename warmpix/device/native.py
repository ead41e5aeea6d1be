"""The optional helper that is built from the folder `c`."""

import importlib
from types import ModuleType

helper: ModuleType | None
try:
    helper = importlib.import_module("warmpix.device._native")
except ImportError:  # installed without a C compiler
    helper = None
