"""This process's end of a Pillow worker. child.py has the other."""

import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from warmpix.api.keys import Options
from warmpix.decoder.limits import Limits
from warmpix.device.memory_files import memory_file
from warmpix.errors import (
    CorruptImageError,
    ResourceError,
    TooLargeError,
    WarmpixError,
    own_trouble,
)

_KEPT_BYTES = 32 << 20  # of an idle worker's memory file
_START_SECONDS = 120
# Not multiprocessing's start methods: they fork a process with CUDA, or import its main module.
_PROGRAM = """
import os, sys
sys.path[:] = sys.argv[2:]
from warmpix.decoder.pillow.child import launch
launch(0, int(sys.argv[1]))
"""


class _Launcher:
    """The process that forks all of this one's workers. It is started on first need."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def request_worker(self, descriptors: list[int]) -> None:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._socket, [b"w"], descriptors)

    def _start(self) -> None:
        # Where warmpix was found comes last: an entry of "" may since have come to mean elsewhere.
        paths = [*map(str, sys.path), __file__.rsplit(os.sep, 4)[0]]
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as undo:
            undo.enter_context(ours)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(os.getpid()), *paths],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # it forks
                start_new_session=True,
            )
            undo.pop_all()
        self._socket = ours


_launchers: dict[int, _Launcher] = {}  # by process id, so that a forked child makes its own


class Decoded(NamedTuple):
    shape: tuple[int, int, int]
    pixels: memoryview
    losses: tuple[str, ...]


def _cause_of_death(crashed: bool) -> WarmpixError:
    if crashed:
        return CorruptImageError("Pillow crashed on the file")
    return ResourceError(
        "a process of Pillow's was killed, most likely for want of memory; "
        "lower max_pixels_in_flight, or give it more memory"
    )


class Worker:
    """For one thread at a time. Its process starts on first use, and again after it was lost."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._connection: Connection | None = None
        self._mapped: memoryview | None = None
        self._cleanup = ExitStack()
        self.pid = 0

    def decode(
        self, data: bytes, options: Options, limits: Limits, admit: Callable[[int], None]
    ) -> Decoded:
        """The pixels are valid until `rest`. Blocks. Bad input raises a SourceError.

        `admit` is given the image's number of pixels before their memory is taken, and may block.
        """
        shape, start, losses = self._ask((options, limits), data, admit)
        end = start + shape[0] * shape[1] * 3
        if self._mapped is None or len(self._mapped) < end:
            self._mapped = memoryview(mmap.mmap(self._memory, 0, prot=mmap.PROT_READ))
        return Decoded(shape, self._mapped[start:end], losses)

    def jpeg_orientation(self, data: bytes) -> int:
        """1 to 8, or 0 if Pillow refuses the file. Blocks."""
        orientation: int = self._ask(None, data, lambda pixels: None)[0]
        return orientation

    def rest(self) -> None:
        """Gives back the memory of a large image."""
        if self._mapped is not None and len(self._mapped) > _KEPT_BYTES:
            self._mapped = None
            os.ftruncate(self._memory, 0)

    def _ask(self, job: object, data: bytes, admit: Callable[[int], None]) -> Any:
        if self._connection is None or self._connection.poll():  # it has died while idle
            self.close()
            self._start()
        connection = self._connection
        assert connection is not None
        try:
            connection.send(job)
            connection.send_bytes(data)
            while isinstance(answer := self._receive(connection), int):
                admit(answer)
                connection.send_bytes(b"")
        except (EOFError, ConnectionError):
            crashed = os.fstat(self._crash_log).st_size > 0
            self.close()
            raise _cause_of_death(crashed) from None
        except BaseException:
            self.close()
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _receive(self, connection: Connection) -> Any:
        if not connection.poll(self._timeout):
            raise TooLargeError(
                f"decoding takes longer than pillow_timeout, {self._timeout:g} seconds"
            )
        return connection.recv()

    def _start(self) -> None:
        try:
            with ExitStack() as cleanup:
                self._memory = memory_file("warmpix-pixels")
                cleanup.callback(os.close, self._memory)
                self._crash_log = memory_file("warmpix-crash")  # a killed worker leaves it empty
                cleanup.callback(os.close, self._crash_log)
                ours, theirs = socket.socketpair()
                with ours, theirs:
                    for end in (ours, theirs):
                        end.setblocking(True)  # whatever socket.setdefaulttimeout was given
                    launcher = _launchers.setdefault(os.getpid(), _Launcher())
                    launcher.request_worker([theirs.fileno(), self._memory, self._crash_log])
                    connection = cleanup.enter_context(Connection(ours.detach()))
                if not connection.poll(_START_SECONDS):
                    raise TimeoutError
                self.pid = connection.recv()
                self._connection, self._cleanup = connection, cleanup.pop_all()
        except (OSError, EOFError) as error:
            raise own_trouble(error) or ResourceError(
                f"no process could be started for Pillow with {sys.executable!r} ({error!r}); "
                "check the limits on processes and memory, and the standard error"
            ) from None

    def kill(self) -> None:
        """Ends the process, whatever it is doing. Any thread may call this."""
        if (connection := self._connection) is not None:
            with suppress(OSError):
                if not connection.poll():  # else it may have ended, and its id be another's
                    os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._connection = self._mapped = None
        self._cleanup.close()
