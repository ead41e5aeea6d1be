"""Starts Python processes that find the same warmpix as this one.

Not multiprocessing's start methods: they fork a process with CUDA, or import its main module.
"""

import os
import sys


def python_command(title: str, program: str) -> list[str]:
    """`title` is for those who look at a list of processes."""
    # Where warmpix was found comes last: an entry of "" may since have come to mean elsewhere.
    paths = [*map(str, sys.path), __file__.rsplit(os.sep, 3)[0]]
    return [
        sys.executable,
        "-c",
        f"# warmpix {title}\nimport sys\nsys.path[:] = sys.argv[1:]\n{program}",
        *paths,
    ]
