"""One module for each contender.

A module has `start(device, with_torch)`, which describes its version, and a class for each kind of
work. That is made from `(work, images, device, cleanup, **options)`, where `cleanup` is an
ExitStack, and warms up. Its `turn(seconds)` returns figures by name, and leaves nothing running.
Its `notes` go into the results.
"""

import os

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class CheckError(Exception):
    """The work was not what its row says: other pixels, say, or hits in place of misses."""


def check(condition, complaint):
    if not condition:
        raise CheckError(complaint)
