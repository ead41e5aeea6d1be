"""The process that forks all of this one's Pillow workers. child.py has its side."""

import os
import socket
import subprocess
import threading
import weakref
from contextlib import ExitStack

from warmpix.device.processes import python_command

_PROGRAM = "from warmpix.decoder.pillow.child import launch\nlaunch(0, {parent})"
# A worker keeps a usual image's memory for the next one. Fresh pages cost a fault each.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(48 << 20)}


def _end(process: subprocess.Popen[bytes], requests: socket.socket, owner: int) -> None:
    requests.close()
    if os.getpid() == owner:
        process.kill()
    process.wait()  # at once in a forked child, whose child it is not


class _Launcher:
    """It is started on first need, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def request_worker(self, descriptors: list[int]) -> None:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._socket, [b"w"], descriptors)

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as undo:
            undo.enter_context(ours)
            self._process = subprocess.Popen(
                python_command("pillow", _PROGRAM.format(parent=os.getpid())),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=_ALLOCATOR | os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # it forks
                start_new_session=True,
            )
            undo.pop_all()
        self._socket = ours
        weakref.finalize(self, _end, self._process, ours, os.getpid())


_launchers: dict[int, _Launcher] = {}  # by process id, so that a forked child makes its own


def request_worker(descriptors: list[int]) -> None:
    _launchers.setdefault(os.getpid(), _Launcher()).request_worker(descriptors)
