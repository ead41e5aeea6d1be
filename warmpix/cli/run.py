"""`warmpix run`: Python, with `warmpix.torch.install()` in it and in every Python that it starts.

This process becomes the program's, so its arguments, signals and exit status are Python's own.
"""

import os
import shutil
import signal
import sys
from typing import NoReturn

from warmpix.errors import InvalidArgumentError

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def _own_options() -> list[str]:
    """This Python's options, such as the `-u` that torchrun gives, unless they would hide us."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        return []
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    last = options[-1] if options else ""
    if last.startswith("-") and last[1:].isalpha() and last[-1] in "mc" and last[1] not in "WX":
        options[-1:] = [last[:-1]] * (len(last) > 2)
    return options


def run(words: list[str], is_module: bool, flags: list[str]) -> NoReturn:
    """Runs a script or module with its arguments. A name that is no file may be a command."""
    words = words[words[:1] == ["--"] :]
    if not words:
        raise InvalidArgumentError("run needs a script, or -m and a module")
    command = [sys.executable, *_own_options(), *["-m"] * is_module, *words]
    if not (is_module or os.path.exists(words[0])) and (found := shutil.which(words[0])):
        command = [found, *words[1:]]
        for number in signal.SIGPIPE, signal.SIGXFSZ:  # which this Python has set to be ignored
            signal.signal(number, signal.SIG_DFL)
    paths = [path for path in [os.environ.get("PYTHONPATH")] if path]
    flags = sorted({*flags, *os.environ.get("WARMPIX_RUN", "").split(",")} - {""})
    more = {"PYTHONPATH": os.pathsep.join([_STARTUP, *paths]), "WARMPIX_RUN": ",".join(flags)}
    try:
        os.execve(command[0], command, os.environ | more)
    except OSError as error:
        raise InvalidArgumentError(f"cannot run {command[0]}: {error.strerror}") from None
