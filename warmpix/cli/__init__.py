"""The `warmpix` command."""

from warmpix.cli.commands import main

__all__ = ["main"]
