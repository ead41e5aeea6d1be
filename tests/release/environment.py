"""Keeps the caller's own settings out of what is described and driven."""

import os
from unittest import mock


def only_settings(**variables):
    """A context in which these are the only `WARMPIX_*` variables."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("WARMPIX_")}
    return mock.patch.dict(os.environ, others | variables, clear=True)
